"""The one drawing routine: boxes, points and polygons with captions and a legend, masks, and sheets of pictures."""

import colorsys
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from .captions import place_captions
from .lettering import lettering, line_height

Colour = tuple[int, int, int]
Boxes = Sequence[Sequence[float]]  # xyxy
Points = Sequence[Sequence[Sequence[float]]]  # For each object, x and y of each of its points.
Words = tuple[str, ...]
GOLDEN_TURN = 0.618034  # Steps of this much hue keep neighbouring classes far apart.
SHADES = ((0.55, 1.0), (0.9, 1.0), (0.85, 0.9), (1.0, 0.75))  # Saturation and value, for classes whose hues are near.
SPARE_COLOURS = 24
TOLD_APART = 80.0  # The distance between two RGB colours.
LONGEST_CAPTION = 60
SMALLEST_SIDE, SMALLEST_FONT = 640, 11
TINT = 150  # of 255


def class_colour(number: int) -> Colour:
    shade = SHADES[number % len(SHADES)]
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(number * GOLDEN_TURN % 1, *shade))
    return red, green, blue


def distinct_colours(labels: Sequence[int]) -> list[Colour]:
    """Each label's `class_colour`, or another where a lower label in the same picture has one too like it."""
    chosen: dict[int, Colour] = {}
    for label in sorted(set(labels)):
        options = [class_colour(label + step) for step in range(SPARE_COLOURS)]
        nearest = [
            min((math.dist(option, other) for other in chosen.values()), default=TOLD_APART) for option in options
        ]
        chosen[label] = options[int(np.minimum(nearest, TOLD_APART).argmax())]
    return [chosen[label] for label in labels]


def draw_objects(
    picture: Image.Image, boxes: Boxes, captions: Sequence[str], colours: Sequence[Colour], points: Points | None = None
) -> Image.Image:
    """Draws boxes onto the RGB picture itself, the first on top, and each caption that has room.

    An object with `points` is drawn as their outline in place of its box, with a dot on the first.
    """
    scene = _Scene(picture, boxes, colours, points)
    scene.paint(scene.place([((caption,), (caption,)) if caption.strip() else None for caption in captions]))
    return picture


def draw_labelled(
    picture: Image.Image,
    boxes: Boxes,
    names: Sequence[str],
    colours: Sequence[Colour],
    points: Points | None = None,
    notes: Sequence[str] | None = None,
    captions: bool = True,
    tags: Sequence[str] | None = None,
    keep_size: bool = False,
) -> Image.Image:
    """As `draw_objects`, on a copy that is enlarged if it is small, above a legend if any object goes unnamed.

    A caption is the object's tag, name and note or, where room is short, its tag or name alone. Tags are drawn even
    without `captions`. To `keep_size`, as a video's frames must, the legend lies in the picture, under the boxes.
    """
    zoom = 1 if keep_size else math.ceil(SMALLEST_SIDE / max(picture.size))
    picture = picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.BICUBIC)
    scene = _Scene(
        picture,
        np.multiply(boxes, zoom).tolist(),
        colours,
        points and [np.multiply(each, zoom).tolist() for each in points],
    )
    forms: list[tuple[Words, Words] | None] = []
    for tag, name, note in zip(tags or [""] * len(names), names, notes or [""] * len(names), strict=True):
        full = tuple(filter(None, (tag, name, note) if captions else (tag,)))
        forms.append((full, full[:1]) if full else None)
    placed = scene.place(forms)
    if all(number in placed and name in placed[number][1] for number, name in enumerate(names)):
        scene.paint(placed)
        return picture
    legend = _legend(Counter(zip(names, colours, strict=True)), picture.width, scene.font_size)
    if keep_size:
        area = (0, picture.height - legend.height, legend.width, picture.height)
        picture.paste(legend, area, Image.new("L", legend.size, TINT))
        scene.paint(scene.place(forms, reserved=area))
        return picture
    scene.paint(placed)
    page = Image.new("RGB", (picture.width, picture.height + legend.height), "white")
    page.paste(picture)
    page.paste(legend, (0, picture.height))
    return page


class _Scene:
    def __init__(self, picture: Image.Image, boxes: Boxes, colours: Sequence[Colour], points: Points | None) -> None:
        self._picture, self._colours, self._points = picture, colours, points or [()] * len(boxes)
        side = min(max(picture.size), 2 * min(picture.size))  # A panorama is looked at piece by piece.
        self.font_size = max(SMALLEST_FONT, round(side / min(110, max(55, 10 * math.sqrt(len(boxes))))))
        self._line = max(1, round(self.font_size / 7))
        self._dot = 2 * self._line + 1
        self._boxes = np.array(boxes, dtype=float).reshape(-1, 4)
        for box, corners in zip(self._boxes, self._points, strict=True):
            if corners:
                box[:] = [*np.min(corners, axis=0) - self._dot, *np.max(corners, axis=0) + self._dot]

    def place(
        self, forms: Sequence[tuple[Words, Words] | None], reserved: Sequence[int] = (0, 0, 0, 0)
    ) -> dict[int, tuple[tuple[int, int], Words]]:
        """From each caption in full and in brief to the corner and words of those that have room, by object."""
        extents = [each and (self._extent(each[0]), self._extent(each[1])) for each in forms]
        places = place_captions(self._boxes, extents, self._picture.size, reserved)
        return {
            n: ((places[n].x, places[n].y), each[places[n].brief])
            for n, each in enumerate(forms)
            if each and n in places
        }

    def paint(self, captions: dict[int, tuple[tuple[int, int], Words]]) -> None:
        """The captions come last, so that no line crosses one."""
        pen = ImageDraw.Draw(self._picture)
        objects = zip(self._boxes.tolist(), self._colours, self._points, strict=True)
        for (x1, y1, x2, y2), colour, corners in reversed(list(objects)):
            if corners:
                pen.line([(x, y) for x, y in (*corners, corners[0])], colour, self._line, joint="curve")
                pen.circle(tuple(corners[0]), self._dot, colour, outline="black")
            else:  # A thick line would fill a small box.
                line = max(1, min(self._line, int(min(x2 - x1, y2 - y1) / 10)))
                pen.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=colour, width=line)
        for number, ((x, y), words) in captions.items():
            for mask in self._masks(words):
                _paste_label(self._picture, mask, (x, y), self._colours[number])
                x += mask.width

    def _masks(self, words: Words) -> list[Image.Image]:
        return [_fitted_lettering(word, self.font_size, self._picture.width) for word in words]

    def _extent(self, words: Words) -> tuple[int, int]:
        return sum(mask.width for mask in self._masks(words)), line_height(self.font_size)


def _fitted_lettering(text: str, size: int, room: int) -> Image.Image:
    """Cut short, with an ellipsis, if it is too long for a caption or for the room."""
    for length in range(min(len(text), LONGEST_CAPTION), 1, -1):
        if (mask := lettering(text if length == len(text) else text[:length] + "…", size)).width <= room:
            return mask
    return lettering(text[:1], size)


def _paste_label(picture: Image.Image, mask: Image.Image, corner: tuple[int, int], colour: Colour) -> None:
    is_light = 0.3 * colour[0] + 0.6 * colour[1] + 0.1 * colour[2] > 110
    picture.paste(colour, (*corner, corner[0] + mask.width, corner[1] + mask.height))
    picture.paste("black" if is_light else "white", corner, mask)


def _legend(counts: Counter[tuple[str, Colour]], width: int, font_size: int) -> Image.Image:
    """Each class's name and count on its colour, the commonest first, in rows no wider than `width`."""
    gap = font_size // 3
    labels: list[tuple[Image.Image, tuple[int, int], Colour]] = []
    x, y, right = gap, gap, 0
    for (name, colour), count in counts.most_common():
        masks = [lettering(f"{count} ×", font_size), _fitted_lettering(name, font_size, width - 5 * font_size)]
        if labels and x + sum(mask.width for mask in masks) > width:
            x, y = gap, y + line_height(font_size) + gap
        for mask in masks:
            labels.append((mask, (x, y), colour))
            x += mask.width
        x += gap
        right = max(right, x)
    legend = Image.new("RGB", (min(width, right), y + line_height(font_size) + gap), "white")
    for label in labels:
        _paste_label(legend, *label)
    return legend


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
