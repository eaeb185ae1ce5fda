"""The one image loader. Training, evaluation and prediction all see the picture that a person sees."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ..util.errors import UserError
from ..util.structures import Size

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif", ".ppm", ".pgm"}
SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations that swap height and width


@contextmanager
def opened(path: Path | str) -> Iterator[Image.Image]:
    """Opens an image without decoding it yet. Whatever goes wrong inside names the file."""
    try:
        with Image.open(path) as image:
            if Image.MAX_IMAGE_PIXELS and image.width * image.height > Image.MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UserError(f"{path} has over {Image.MAX_IMAGE_PIXELS:,} pixels, Pillow's limit. Cut it up.") from None
    except UnidentifiedImageError:
        raise UserError(f"{path} is not an image that Pillow can read.") from None
    except (OSError, ValueError, SyntaxError, struct.error) as error:
        raise UserError(f"Cannot read the image {path}: {getattr(error, 'strerror', None) or error}.") from None


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, from the header alone: a PNG's own `getexif` would decode the pixels."""
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def upright_size(image: Image.Image) -> Size:
    # Pillow turns a TIFF by itself.
    sideways = image.format != "TIFF" and orientation(image) in SIDEWAYS
    return (image.width, image.height) if sideways else (image.height, image.width)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Applies the EXIF rotation, scales deep grey to bytes, and lays transparency over white."""
    if orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(255, values.max())
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_pixels(image: Image.Image, scale: float = 1.0) -> Tensor:
    """[h, w, 3] bytes, upright. If only `scale` of the size is needed, a JPEG may be decoded smaller."""
    if scale <= 0.5:
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    return torch.from_numpy(np.array(upright_rgb(image)))


def load_pixels(path: Path | str, scale: float = 1.0) -> Tensor:
    with opened(path) as image:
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
