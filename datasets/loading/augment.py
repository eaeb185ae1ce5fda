"""Augmentation as plans: which part of which image goes where. `render.py` carries a plan out.

Planning needs no pixels, so the loader knows every sample's shape before it forms batches, and a chain of resizes and
crops costs a single resampling.
"""

import math
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, Protocol

import numpy as np

from ...util.structures import Size
from ..images import fitted_size
from ..table import AnnotationTable

# DETR's sizes at its image_size of 800. They scale with image_size.
DETR_SIZE = 800
DETR_SHORT_SIDES = range(480, 801, 32)
DETR_SHORT_SIDES_BEFORE_CROP = (400, 500, 600)
DETR_CROP_SIDES = (384, 600)
DETR_MAX_ZOOM = DETR_SHORT_SIDES_BEFORE_CROP[-1] / DETR_CROP_SIDES[0]

MAX_ZOOM = 1.5
CALM_ZOOM = 1.2  # Training ends on whole scenes: no mosaics or stretches, and less zoom.
CALM_CROP = 1.5  # And on crops with this many times the side.
AIM_CHOICES = 3  # A crop is one of these many, drawn by the worth of its objects.
RARITY = 0.7  # An object is worth its class's count ** -RARITY.


class Colour(NamedTuple):
    brightness: float
    contrast: float
    saturation: float
    hue: float  # in turns


class Placement(NamedTuple):
    image: int
    source: tuple[float, float, float, float]  # xyxy in the upright image's pixels
    place: tuple[int, int, int, int]  # xyxy on the canvas
    flip: bool = False
    colour: Colour | None = None


class Plan(NamedTuple):
    """One sample. It goes by the id of its first placement's image."""

    size: Size
    placements: list[Placement]
    least_visible: float = 0.0  # An object is dropped unless more than this share of it remains.
    mixup: tuple[Placement, float] | None = None  # A second image, without its objects, and its weight.


class Augment(Protocol):
    def __call__(self, image: int, random: Random, progress: float) -> Plan: ...


@dataclass(frozen=True)
class FlipAndJitter:
    """The changes that leave an image's shape alone."""

    hflip: float
    jitter: float
    jitter_hue: float
    jitter_chance: float

    def draw(self, random: Random) -> tuple[bool, Colour | None]:
        flip = random.random() < self.hflip
        if random.random() >= self.jitter_chance:
            return flip, None
        brightness, contrast, saturation = (1 + random.uniform(-self.jitter, self.jitter) for _ in range(3))
        return flip, Colour(brightness, contrast, saturation, random.uniform(-self.jitter_hue, self.jitter_hue))


@dataclass(frozen=True)
class Resize:
    """No augmentation: the whole image, as evaluation sees it."""

    table: AnnotationTable
    image_size: int
    max_size: int

    def __call__(self, image: int, random: Random | None = None, progress: float = 0.0) -> Plan:
        height, width = self.table.size(image)
        size = fitted_size((height, width), self.image_size, self.max_size)
        return Plan(size, [Placement(image, (0, 0, width, height), (0, 0, size[1], size[0]))])


@dataclass(frozen=True)
class DetrAugment:
    """A flip, half the time a resize and a crop, then a resize to a random short side."""

    base: Resize
    flip_and_jitter: FlipAndJitter

    def __call__(self, image: int, random: Random, progress: float) -> Plan:
        height, width = self.base.table.size(image)
        left, top, crop_width, crop_height = 0.0, 0.0, float(width), float(height)
        if random.random() < 0.5:
            scale = random.choice(DETR_SHORT_SIDES_BEFORE_CROP) / min(height, width)
            least, most = (side / scale for side in DETR_CROP_SIDES)
            crop_width, crop_height = (random.uniform(least, min(most, side)) for side in (width, height))
            left, top = random.uniform(0, width - crop_width), random.uniform(0, height - crop_height)
        short_side = round(random.choice(DETR_SHORT_SIDES) * self.base.image_size / DETR_SIZE)
        size = fitted_size((math.ceil(crop_height), math.ceil(crop_width)), short_side, self.base.max_size)
        source = (left, top, left + crop_width, top + crop_height)
        return Plan(size, [Placement(image, source, (0, 0, size[1], size[0]), *self.flip_and_jitter.draw(random))])


@dataclass(frozen=True)
class Sometimes:
    """Augments a share of the images."""

    augment: Augment
    base: Resize
    chance: float

    def __call__(self, image: int, random: Random, progress: float) -> Plan:
        return (self.augment if random.random() < self.chance else self.base)(image, random, progress)


class Mixing(NamedTuple):
    """The settings of these names."""

    mosaic: float
    stretch: float
    blend: float
    calm_from: float
    crop: int = 0


class MosaicAugment:
    """Zoomed and shifted images, one or four to a canvas. A step's canvases have one size, so nothing is padding."""

    def __init__(self, base: Resize, flip_and_jitter: FlipAndJitter, mixing: Mixing, grid: int) -> None:
        """The canvas has the images' mean height and width, or a crop's, in whole cells of `grid` pixels."""
        self.base, self.flip_and_jitter = base, flip_and_jitter
        self.mosaic, self.stretch, self.blend, self.calm_from, crop = mixing
        sample = range(0, len(base.table), math.ceil(len(base.table) / 1000))
        mean = np.mean([base(image).size for image in sample], axis=0)
        self.size, self.calm_size = (
            [max(1, round(min(side, limit or side) / grid)) * grid for side in mean.tolist()]
            for limit in (crop, CALM_CROP * crop)
        )
        self.aims = 0 < crop < mean.max()
        self.worth = np.bincount(base.table.labels).clip(min=1) ** -RARITY  # [classes]

    def __call__(self, image: int, random: Random, progress: float) -> Plan:
        calm = progress >= self.calm_from
        height, width = self.calm_size if calm else self.size
        cells = [(0, 0, width, height)]
        if not calm and random.random() < self.mosaic:
            x, y = (self.seam(side, random) for side in (width, height))
            cells = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
            random.shuffle(cells)
        images = [image, *(random.randrange(len(self.base.table)) for _ in cells[1:])]
        placements = [self.fill(*choice, calm, random) for choice in zip(cells, images, strict=True)]
        if self.aims and not calm:  # The calm part shows classes and background as often as they really occur.
            placements = [
                self.aim(each, cell, each is placements[0], random)
                for each, cell in zip(placements, cells, strict=True)
            ]
        mixup = None
        if self.blend:  # To the end, or the calm part would be learned by heart.
            other = random.randrange(len(self.base.table))
            whole = self.base(other).placements[0]._replace(place=(0, 0, width, height))
            mixup = whole, random.uniform(0, self.blend)
        return Plan((height, width), placements, least_visible=0.25, mixup=mixup)

    def aim(self, drawn: Placement, cell: tuple[int, int, int, int], same_image: bool, random: Random) -> Placement:
        """Of a few ways to fill the cell, favours those with many or rare objects. Most would be background."""
        table = self.base.table
        images = [drawn.image if same_image else random.randrange(len(table)) for _ in range(AIM_CHOICES - 1)]
        choices, worths = [drawn, *(self.fill(cell, image, False, random) for image in images)], []
        for choice in choices:
            boxes, labels = table.objects(choice.image)
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            shown = ((centres > choice.source[:2]) & (centres < choice.source[2:])).all(1)
            worths.append(self.worth[labels[shown]].sum())
        return random.choices(choices, worths)[0] if any(worths) else drawn

    def seam(self, side: int, random: Random) -> int:
        """Where a mosaic's cells meet along one axis."""
        return round(side * random.uniform(0.25, 0.75))

    def fill(self, cell: tuple[int, int, int, int], image: int, calm: bool, random: Random) -> Placement:
        """Along each axis, a random part of the image fills the cell, or all of it lies somewhere inside."""
        sources, places = [], []
        zoom, stretch = (CALM_ZOOM if calm else MAX_ZOOM) ** random.uniform(-1, 1), 1 if calm else self.stretch
        axes = zip(self.base.table.size(image)[::-1], self.base(image).size[::-1], cell[:2], cell[2:], strict=True)
        for side, fitted, start, end in axes:
            zoomed = max(1, round(fitted * zoom * stretch ** random.uniform(-1, 1)))
            shown = min(zoomed, end - start)
            skipped, start = random.uniform(0, zoomed - shown), random.randint(start, end - shown)
            sources.append((skipped * side / zoomed, (skipped + shown) * side / zoomed))
            places.append((start, start + shown))
        (left, right), (top, bottom) = sources
        (x1, x2), (y1, y2) = places
        return Placement(image, (left, top, right, bottom), (x1, y1, x2, y2), *self.flip_and_jitter.draw(random))
