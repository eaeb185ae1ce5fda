"""The things that a user may hand over as one image, and how each is kept as it was at that moment."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..datasets.images import opened, to_bytes, to_pixels, upright_size
from ..util.errors import UserError
from ..util.structures import Size

Source = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
ScaleFor = Callable[[Size], float]  # From an image's size to the share of it that is needed.
CHANNELS = (1, 3, 4)
RINGING = 0.25  # Resampling may leave colours this far below 0, as a share of the brightest.


def full_size(_: Size) -> float:
    return 1.0


class Stamp(NamedTuple):
    """A file, and what shows that it has changed since."""

    path: str  # Absolute, so that it outlasts a change of folder.
    state: tuple[int, int]

    @classmethod
    def of(cls, path: str) -> Self:
        try:
            status = os.stat(os.path.expanduser(path))
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        return cls(os.path.abspath(os.path.expanduser(path)), (status.st_size, status.st_mtime_ns))

    def unchanged_path(self) -> str:
        if Stamp.of(self.path) != self:
            raise UserError(f"{self.path} has changed since it was handed over. Predict on it again.")
        return self.path


@dataclass(frozen=True, kw_only=True)
class Original(ABC):
    """One picture as it was when it was handed over."""

    source: str | None = None  # The file, camera or stream, by the name that the user gave it.
    page: int | None = None  # In a file of several images.
    frame: int | None = None
    seconds: float | None = None
    live: bool = False  # The next picture may not exist yet, so this one's result must not wait for it.

    @abstractmethod
    def read(self, scale_for: ScaleFor = full_size) -> tuple[Tensor, Size]:
        """As `read_source`."""

    def picture(self) -> Image.Image:
        """An upright RGB copy, to draw on."""
        return Image.fromarray(self.read()[0].numpy())

    def lightened(self) -> "Original":
        """Without what can be read again, for a long list of results."""
        return self

    def __str__(self) -> str:
        places = [f"{name} {getattr(self, name)}" for name in ("page", "frame") if getattr(self, name) is not None]
        return ", ".join([self.source or "an image", *places])


@dataclass(frozen=True)
class Pixels(Original):
    pixels: Tensor  # [h, w, 3] bytes that no one else holds

    def read(self, scale_for: ScaleFor = full_size) -> tuple[Tensor, Size]:
        return self.pixels, (self.pixels.shape[0], self.pixels.shape[1])


@dataclass(frozen=True)
class File(Original):
    stamp: Stamp
    held: bytes | Tensor | None = None  # The file's contents or its page's pixels, if they are read already.

    def read(self, scale_for: ScaleFor = full_size) -> tuple[Tensor, Size]:
        if isinstance(self.held, Tensor):
            return Pixels(self.held).read()
        path = self.stamp.unchanged_path() if not self.held else self.stamp.path
        with opened(path, self.page or 0, io.BytesIO(self.held) if self.held else None) as image:
            size = upright_size(image)
            return to_pixels(image, scale_for(size)), size

    def lightened(self) -> Original:
        return replace(self, held=None)


def take(source: Source) -> Original:
    """Copies pixels at once, because their owner may refill them. Of a file with several pages, it takes the first."""
    if isinstance(source, str | os.PathLike):
        return File(Stamp.of(os.fspath(source)), source=os.fspath(source))
    return Pixels(to_pixels(source) if isinstance(source, Image.Image) else _array_pixels(source))


def read_source(source: Source, scale_for: ScaleFor = full_size) -> tuple[Tensor, Size]:
    """Upright RGB bytes [h, w, 3], and the full size. A file may be decoded at as little as `scale_for(size)`."""
    return take(source).read(scale_for)


def source_picture(source: Source) -> Image.Image:
    """An upright RGB copy, to draw on."""
    return take(source).picture()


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
    if array.dtype.kind not in "buif":
        raise UserError(f"An image array must hold real numbers, not {array.dtype}.")
    is_colour = array.shape[2:] == (3,)
    if array.dtype != np.uint8:
        if is_colour and array.dtype.kind == "f" and array.min() < min(0, -RINGING * array.max()):
            raise UserError("A colour image's values must start from 0. Do not normalise it first.")
        array = to_bytes(array)
    if is_colour:  # A view with its channels reversed or apart is copied much faster a channel at a time.
        return torch.from_numpy(array.copy() if array.strides[2] == 1 else _interleaved(array))
    return to_pixels(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def _interleaved(array: np.ndarray) -> np.ndarray:
    pixels = np.empty(array.shape, np.uint8)
    for channel in range(3):
        pixels[..., channel] = array[..., channel]
    return pixels
