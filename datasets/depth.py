"""Images of more than 8 bits: getting their values out of Pillow, and the one rule that turns them into bytes."""

import math
import re
import sys

import numpy as np
from PIL import Image

USUAL_WHITES = (1, 255, 65535)
SLACK = 0.05  # Filters and sharpening overshoot a range by about this share of it.
LEAST_SPAN = 1 / 3  # Above a quarter, which is what a 14-bit camera fills of a 16-bit file.
OUTLIER_SHARE = 0.001  # At each end: hot and dead pixels.
MOST_SAMPLED = 1_000_000
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's raw modes, which end in the byte order.


def to_bytes(values: np.ndarray) -> np.ndarray:
    """[h, w] or [h, w, c] of any type, as bytes. A fourth channel is alpha, and NaN is black.

    Values that fill a third of a usual range (0 to 1, 255 or 65,535) are scaled from that range. Any others are
    stretched from their own darkest to their brightest, outliers aside.
    """
    if values.dtype == np.uint8:
        return values
    if values.shape[2:] == (4,):
        alpha = values[..., 3:]
        return np.concatenate([to_bytes(values[..., :3]), _scaled(alpha, 0, _usual_white(np.nanmax(alpha)))], axis=2)
    return _scaled(values, *_black_and_white(values))


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    step = math.ceil(math.sqrt(values.size / MOST_SAMPLED))
    sample = values[::step, ::step].astype(np.float64)
    if not (sample := sample[np.isfinite(sample)]).size:
        return 0, 1
    channels = math.prod(values.shape[2:])
    outliers = min(channels * math.ceil(OUTLIER_SHARE * sample.size / channels), (sample.size - 1) // 2)
    low, high = np.partition(sample, [outliers, -1 - outliers])[[outliers, -1 - outliers]]
    if low == high:  # The outliers are all that there is to see.
        low, high = sample.min(), sample.max()
    white = _usual_white(high)
    usual = -SLACK * white <= low and high <= (1 + SLACK) * white and high - low >= LEAST_SPAN * white
    return (0, white) if usual or low == high else (low, high)


def _usual_white(brightest: float) -> float:
    return next((white for white in USUAL_WHITES if brightest <= (1 + SLACK) * white), USUAL_WHITES[-1])


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    levels = values.astype(np.result_type(values.dtype, np.float32))
    np.nan_to_num(levels, copy=False, nan=black).clip(black, white, out=levels)
    levels -= black
    levels *= 255 / (white - black)
    return levels.round(out=levels).astype(np.uint8)


def deep_values(image: Image.Image) -> np.ndarray | None:
    """[h, w] or [h, w, c] with all their bits, or None if the image has no more than 8."""
    if image.mode.startswith("I") or image.mode == "F":
        return np.asarray(image)
    tiles, file = getattr(image, "tile", None), getattr(image, "fp", None)
    if not tiles or not file:
        return None
    if tiles[0].codec_name == "ppm" and tiles[0].args[-1] > 255:  # Its largest value.
        file.seek(tiles[0].offset)
        return np.frombuffer(file.read(), ">u2", 3 * image.width * image.height).reshape(image.height, image.width, 3)
    if not DEEP_COLOUR.fullmatch(_raw_mode(tiles[0].args)):
        return None
    # Pillow keeps only the high byte of 16-bit colour. Read again in the other byte order, it gives the low one.
    again = Image.open(file)
    again.seek(image.tell())
    again.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in again.tile]
    low = np.asarray(again)
    return np.asarray(image).astype(np.uint16) << 8 | low


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _other_byte_order(arguments: object) -> str | tuple[object, ...]:
    mode = _raw_mode(arguments)
    is_big = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
    other = mode[:-1] + ("L" if is_big else "B")
    return (other, *arguments[1:]) if isinstance(arguments, tuple) else other
