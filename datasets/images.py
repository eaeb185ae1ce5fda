"""The one image loader. Training, evaluation and prediction all see the picture that a person sees."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError
from torch import Tensor

from ..util.errors import UserError, import_extra
from ..util.structures import Size
from .depth import deep_values, to_bytes

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif"}
SUFFIXES |= {".ppm", ".pgm", ".pnm", ".jp2", ".j2k", ".jpf", ".jpx", *HEIC_SUFFIXES}
MOST_PIXELS = 250_000_000
PILLOWS_LIMIT = 89_478_485
TURNS = {  # What makes a picture upright, by its EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # The orientations that swap height and width.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)  # What decoders raise.


@contextmanager
def opened(path: Path | str, page: int = 0, file: IO[bytes] | None = None) -> Iterator[Image.Image]:
    """Opens an image, or the `file` that is open on it, without decoding. Whatever goes wrong inside names the file."""
    if Image.MAX_IMAGE_PIXELS == PILLOWS_LIMIT:  # Below a phone's largest photos. A program's own choice is kept.
        Image.MAX_IMAGE_PIXELS = MOST_PIXELS
    try:
        if str(path).lower().endswith(HEIC_SUFFIXES):
            _register_heic(path)
        with Image.open(file or path) as image:
            if page:
                image.seek(page)
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        most = min(MOST_PIXELS, Image.MAX_IMAGE_PIXELS or MOST_PIXELS)
        raise UserError(f"{path} has over {most:,} pixels, the most that can be read. Cut it up.") from None
    except UnidentifiedImageError:
        raise UserError(f"{path} is not an image that Pillow can read.") from None
    except DAMAGE as error:
        raise UserError(f"Cannot read the image {path}: {getattr(error, 'strerror', None) or error}.") from None


def _register_heic(path: Path | str) -> None:
    try:
        _heic_plugin()
    except UserError as error:
        raise UserError(f"Cannot read the image {path}. {error}") from None


@cache
def _heic_plugin() -> None:
    import_extra("pillow_heif", "heic").register_heif_opener()


def page_numbers(path: Path | str) -> list[int]:
    """A TIFF's pages, without its thumbnails and masks. Any other image has page 0 alone."""
    if not str(path).lower().endswith((".tif", ".tiff")):
        return [0]
    with opened(path) as image:
        kinds = [page.getexif().get(ExifTags.Base.NewSubfileType, 0) for page in ImageSequence.Iterator(image)]
    return [number for number, kind in enumerate(kinds) if not kind & 0b101] or [0]


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, from the header alone: a PNG's own `getexif` would decode the pixels."""
    try:
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except DAMAGE:  # Viewers show such a photo as it is stored.
        return 1
    return int(value) if value in TURNS else 1


def _pending_orientation(image: Image.Image) -> int:
    return 1 if image.format == "TIFF" else orientation(image)  # Pillow turns a TIFF by itself.


def upright_size(image: Image.Image) -> Size:
    return (image.width, image.height) if _pending_orientation(image) in SIDEWAYS else (image.height, image.width)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Brings deep values to bytes, applies the EXIF rotation, and lays transparency over white."""
    turn = TURNS.get(_pending_orientation(image))
    if (values := deep_values(image)) is not None:
        image = Image.fromarray(to_bytes(values))
    image.load()
    if turn is not None:
        image = image.transpose(turn)
        # The copy inherits the metadata, and would be turned a second time.
        image.info = {key: value for key, value in image.info.items() if key in ("transparency", "icc_profile")}
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_pixels(image: Image.Image, scale: float = 1.0) -> Tensor:
    """[h, w, 3] bytes, upright. If only `scale` of the size is needed, a JPEG may be decoded smaller."""
    if scale <= 0.5:
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    return torch.from_numpy(np.array(upright_rgb(image)))


def load_pixels(path: Path | str, scale: float = 1.0, page: int = 0) -> Tensor:
    with opened(path, page) as image:
        return to_pixels(image, scale)


def load_square(path: Path | str, side: int, share: float = 1.0, place: tuple[float, float] = (0.5, 0.5)) -> Tensor:
    """[side, side, 3] bytes: a square of this `share` of the short side, at a `place` from 0 to 1 down and across."""
    with opened(path) as image:
        pixels = to_pixels(image, side / (share * min(image.size)))
    span = max(1, round(share * min(pixels.shape[:2])))
    top, left = (round(fraction * (length - span)) for fraction, length in zip(place, pixels.shape, strict=False))
    return resize(pixels[top : top + span, left : left + span], (side, side))


def fitted_size(size: Size, short_side: int, max_size: float = math.inf) -> Size:
    """DETR's rule: scale to this short side, or to less if the long side would pass `max_size`."""
    short, long = sorted(size)
    if long / short * short_side > max_size:
        short_side = max(1, round(max_size * short / long))
    long_side = int(min(short_side * long / short, max_size))
    return (short_side, long_side) if size[0] <= size[1] else (long_side, short_side)


def resize(pixels: Tensor, size: Size) -> Tensor:
    """[h, w, 3] bytes. Pillow's bilinear filter, through torch's vectorised kernel."""
    if pixels.shape[:2] == size:
        return pixels
    planes = pixels.contiguous()[None].permute(0, 3, 1, 2)
    return F.interpolate(planes, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0)
