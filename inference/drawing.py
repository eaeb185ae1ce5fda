"""The one drawing routine: boxes, points and polygons with captions, masks, and sheets of such pictures."""

import colorsys
import importlib.util
import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
GOLDEN_TURN = 0.618034  # Steps of this much hue keep neighbouring classes far apart.
LONGEST_CAPTION = 60
TINT = 150  # of 255


def class_colour(number: int) -> Colour:
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(number * GOLDEN_TURN % 1, 0.65, 1))
    return red, green, blue


def bundled_font(name: str) -> Path:
    """One of matplotlib's fonts, found without its slow import."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    return Path(spec.origin).parent / f"mpl-data/fonts/ttf/{name}.ttf"


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(bundled_font("DejaVuSans"), size)  # It has the accents that Pillow's own font lacks.


@lru_cache(maxsize=1024)
def _lettering(text: str, size: int) -> Image.Image:
    """A word as a mask. Rendering letters costs more than all other drawing, and names and scores repeat."""
    mask = Image.new("L", (math.ceil(_font(size).getlength(text)) + size // 3, round(1.25 * size)))
    ImageDraw.Draw(mask).text((size // 6, 0), text, 255, _font(size))
    return mask


def draw_objects(
    picture: Image.Image,
    boxes: Sequence[Sequence[float]],
    captions: Sequence[str],
    colours: Sequence[Colour],
    points: Sequence[Sequence[Sequence[float]]] | None = None,
) -> Image.Image:
    """Draws xyxy boxes onto the RGB picture itself, the first on top.

    An object with `points` is drawn as their outline in place of its box, with a dot on the first.
    """
    pen, side = ImageDraw.Draw(picture), max(picture.size)
    # Smaller lettering where there are many boxes, or it would hide the picture.
    size = max(9, round(side / max(55, 8 * math.sqrt(len(boxes)))))
    line = max(1, round(size / 7))
    objects = zip(boxes, captions, colours, points or [()] * len(boxes), strict=True)
    for (x1, y1, x2, y2), caption, colour, corners in reversed(list(objects)):
        if corners:
            pen.line([(x, y) for x, y in (*corners, corners[0])], colour, line, joint="curve")
            pen.circle(tuple(corners[0]), 2 * line + 1, colour, outline="black")
            x1, y1 = min(x for x, _ in corners), min(y for _, y in corners) - 2 * line - 1
        else:
            pen.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=colour, width=line)
        words = [_lettering(word, size) for word in caption[:LONGEST_CAPTION].split()]
        if not words:
            continue
        width, height = sum(word.width for word in words), words[0].height
        x, y = max(0, min(round(x1), picture.width - width)), max(0, round(y1) - height)
        pen.rectangle((x, y, x + width - 1, y + height - 1), fill=colour)
        for word in words:
            picture.paste((0, 0, 0), (x, y), word)
            x += word.width
    return picture


def tint(picture: Image.Image, mask: np.ndarray, colour: Colour) -> Image.Image:
    """Washes the RGB picture itself with a colour, where the mask [h, w] is true."""
    picture.paste(colour, mask=Image.fromarray(mask.astype(np.uint8) * TINT))
    return picture


def sheet(pictures: Iterable[Image.Image], columns: int, gap: int = 6) -> Image.Image:
    """Lays pictures out in rows, each centred in a cell that fits the largest."""
    cells = list(pictures)
    columns = min(columns, len(cells))
    width, height = (max(picture.size[axis] for picture in cells) + gap for axis in (0, 1))
    page = Image.new("RGB", (columns * width, math.ceil(len(cells) / columns) * height), "white")
    for number, picture in enumerate(cells):
        row, column = divmod(number, columns)
        page.paste(
            picture, (column * width + (width - picture.width) // 2, row * height + (height - picture.height) // 2)
        )
    return page
