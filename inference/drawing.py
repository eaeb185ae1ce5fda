"""The one drawing routine: boxes with captions, and sheets of such pictures."""

import colorsys
import importlib.util
import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
GOLDEN_TURN = 0.618034  # Steps of this much hue keep neighbouring classes far apart.
LONGEST_CAPTION = 60


def class_colour(number: int) -> Colour:
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(number * GOLDEN_TURN % 1, 0.65, 1))
    return red, green, blue


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu, which has the accents that Pillow's own font lacks. Found without the slow import."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


@lru_cache(maxsize=1024)
def _lettering(text: str, size: int) -> Image.Image:
    """A word as a mask. Rendering letters costs more than all other drawing, and names and scores repeat."""
    mask = Image.new("L", (math.ceil(_font(size).getlength(text)) + size // 3, round(1.25 * size)))
    ImageDraw.Draw(mask).text((size // 6, 0), text, 255, _font(size))
    return mask


def draw_boxes(
    picture: Image.Image, boxes: Sequence[Sequence[float]], captions: Sequence[str], colours: Sequence[Colour]
) -> Image.Image:
    """Draws xyxy boxes onto the RGB picture itself, the first on top."""
    pen, side = ImageDraw.Draw(picture), max(picture.size)
    # Smaller lettering where there are many boxes, or it would hide the picture.
    size = max(9, round(side / max(55, 8 * math.sqrt(len(boxes)))))
    for (x1, y1, x2, y2), caption, colour in reversed(list(zip(boxes, captions, colours, strict=True))):
        pen.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=colour, width=max(1, round(size / 7)))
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
