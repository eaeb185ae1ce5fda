"""The things that a user may hand over as an image."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..datasets.images import opened, to_pixels, upright_rgb, upright_size
from ..util.errors import UserError
from ..util.structures import Size

Source = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
ScaleFor = Callable[[Size], float]  # From an image's size to the share of it that is needed.
CHANNELS = (1, 3, 4)


@dataclass(frozen=True, kw_only=True)
class Original(ABC):
    """One picture as it was when it was handed over."""

    source: str | None = None  # The file, camera or stream, by the name that the user gave it.
    frame: int | None = None
    seconds: float | None = None

    @abstractmethod
    def read(self, scale_for: ScaleFor) -> tuple[Tensor, Size]:
        """As `read_source`."""

    def picture(self) -> Image.Image:
        """An upright RGB copy, to draw on."""
        return Image.fromarray(self.read(lambda _: 1.0)[0].numpy())

    def __str__(self) -> str:
        return (self.source or "an image") + ("" if self.frame is None else f", frame {self.frame}")


@dataclass(frozen=True)
class Pixels(Original):
    pixels: Tensor  # [h, w, 3] bytes that no one else holds

    def read(self, scale_for: ScaleFor) -> tuple[Tensor, Size]:
        return self.pixels, (self.pixels.shape[0], self.pixels.shape[1])


@dataclass(frozen=True)
class File(Original):
    path: str

    def read(self, scale_for: ScaleFor) -> tuple[Tensor, Size]:
        return read_source(self.path, scale_for)


def take(source: Source) -> Original:
    """Copies pixels at once, because their owner may refill them."""
    if isinstance(source, str | os.PathLike):
        return File(os.path.abspath(os.path.expanduser(source)), source=os.fspath(source))
    return Pixels(read_source(source)[0])


def read_source(source: Source, scale_for: ScaleFor = lambda _: 1.0) -> tuple[Tensor, Size]:
    """Upright RGB bytes [h, w, 3], and the full size. A file may be decoded at as little as `scale_for(size)`."""
    if isinstance(source, str | os.PathLike):
        with opened(os.path.expanduser(source)) as image:
            size = upright_size(image)
            return to_pixels(image, scale_for(size)), size
    pixels = to_pixels(source) if isinstance(source, Image.Image) else _array_pixels(source)
    return pixels, (pixels.shape[0], pixels.shape[1])


def source_picture(source: Source) -> Image.Image:
    """An upright RGB copy, to draw on."""
    if isinstance(source, str | os.PathLike):
        with opened(os.path.expanduser(source)) as image:
            return upright_rgb(image).copy()
    return Image.fromarray(read_source(source)[0].numpy())


def _array_pixels(source: object) -> Tensor:
    if isinstance(source, Tensor):
        values = source.detach().cpu()
        array = (values.float() if values.is_floating_point() else values).numpy()
    elif isinstance(source, np.ndarray):
        array = source
    else:
        raise UserError(f"An image must be a path, a PIL image, an array or a tensor, not {type(source).__name__}.")
    if array.ndim == 3:
        first, last = array.shape[0] in CHANNELS, array.shape[2] in CHANNELS
        if first and (not last or isinstance(source, Tensor)):
            array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNELS)):
        raise UserError(
            f"An image array must be [h, w], [h, w, c] or [c, h, w] with 1, 3 or 4 channels, not {array.shape}."
        )
    if array.dtype != np.uint8:
        white = 65535 if array.dtype == np.uint16 else 1 if array.dtype.kind in "fb" and array.max() <= 1.001 else 255
        if not (array.min() >= 0 and array.max() <= 1.001 * white):
            raise UserError("An image's values must run from 0 to 1, or from 0 to 255. Do not normalise it first.")
        array = (array * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    if array.shape[2:] == (3,):
        return torch.from_numpy(array.copy())
    return to_pixels(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
