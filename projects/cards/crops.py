"""What the reader sees: the crop around a card's box."""

import re
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...datasets.dataset import Dataset
from ...datasets.formats.discover import read_dataset
from ...datasets.images import load_pixels, resize
from ...datasets.loading.augment import FlipAndJitter
from ...datasets.loading.render import recolour
from ...datasets.loading.samples import Draw, Sample, ScoredSamples
from ...datasets.table import AnnotationTable
from ...util.errors import UserError
from ...util.structures import Size
from .reader import Label, Reading
from .stn import CARD_SPAN

CROP = (192, 320)
BOX_JITTER = 0.06  # More than a detector errs by, as a share of the box.
AUGMENTATION = FlipAndJitter(hflip=0, jitter=0.3, jitter_hue=0.5, jitter_chance=0.8)
MAX_DIGITS = 24
NUMBER = "number"  # The annotations' field, and the tables' extra column.


def needed_scale(box: np.ndarray) -> float:
    """The share of its size at which a photo still fills the crop around this xyxy box."""
    return float((CARD_SPAN * np.array(CROP[::-1]) / (box[2:] - box[:2]).clip(min=1)).max())


def cut(pixels: Tensor, size: Size, box: np.ndarray, turns: int = 0) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """The crop [*CROP, 3], turned anticlockwise by quarters; its centre and half its sides, as x and y in the photo.

    `pixels` is a photo of this `size`, which may have been decoded smaller.
    """
    decoded = np.array(pixels.shape[1::-1])
    reduction, centre, half = decoded / size[::-1], (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2 / CARD_SPAN
    first = np.minimum(((centre - half) * reduction).round(), decoded - 1).astype(int)
    last = np.maximum(((centre + half) * reduction).round(), first.clip(min=0) + 1).astype(int)
    # Negative padding crops, and what lies beyond the photo is black.
    (left, top), (right, bottom) = (-first).tolist(), (last - decoded).tolist()
    window = F.pad(pixels.flatten(1), (3 * left, 3 * right, top, bottom)).unflatten(1, (-1, 3))
    return resize(window.rot90(turns), CROP), (first + last) / 2 / reduction, (last - first) / 2 / reduction


def open_cards(data: str, images: str = "") -> Dataset:
    """With the splits that the data states. Each card has corners (NaN if not labelled) and a number (or "")."""
    dataset = read_dataset(data, images, keypoints=4, extras=(NUMBER,))
    return replace(dataset, splits={name: _with_digits(table) for name, table in dataset.splits.items()})


def _with_digits(table: AnnotationTable) -> AnnotationTable:
    numbers = [re.sub(r"[\s-]", "", str(number or "")) for number in table.extra(NUMBER)]
    for image, number in zip(table.owners(), numbers, strict=True):
        if not re.fullmatch(f"[0-9]{{0,{MAX_DIGITS}}}", number):  # The message must not repeat it.
            raise UserError(f"A card in {table.paths[image]} has a number that is not up to {MAX_DIGITS} plain digits.")
    return table.with_extra(NUMBER, numbers)


class Crops(ScoredSamples):
    """A sample for each card that has a number or corners."""

    headline = "exact"

    def __init__(self, table: AnnotationTable, numbered_only: bool = False) -> None:
        assert table.points is not None
        self.table, self.corners, self.owners = table, table.points, table.owners()
        self.numbers = table.extra(NUMBER).astype(str)
        has_corners = np.isfinite(self.corners).any((1, 2)) & (not numbered_only)
        self.rows = np.flatnonzero(~table.crowd & ((self.numbers != "") | has_corners))
        if not (self.numbers[self.rows] != "").any():
            raise UserError(f'No card beside {table.paths[0]} has a number. Give each annotation one, as "number".')

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, row: int | np.integer) -> str:
        image = self.owners[row]
        return f"{self.table.ids[image]} card {row - self.table.offsets[image] + 1}"

    def sample(self, plan: Draw) -> Sample:
        row, random = self.rows[plan.item], Random(plan.seed)
        box, size, colour = self.table.boxes[row], self.table.size(self.owners[row]), None
        if plan.seed is not None:
            box = box + np.tile(box[2:] - box[:2], 2) * [random.uniform(-BOX_JITTER, BOX_JITTER) for _ in range(4)]
            colour = AUGMENTATION.draw(random)[1]
        crop, centre, half = cut(load_pixels(str(self.table.paths[self.owners[row]]), needed_scale(box)), size, box)
        label = Label(str(self.numbers[row]), torch.from_numpy((self.corners[row] - centre) / half).float())
        return Sample(recolour(crop, colour) if colour else crop, label, self.name(row), size)

    def blank(self) -> Sample:
        return Sample(torch.zeros(*CROP, 3, dtype=torch.uint8), Label("", torch.full((4, 2), torch.nan)), None, CROP)

    def score(self, predictions: dict[str, Reading]) -> dict[str, Any]:
        return {"exact": float(np.mean([predictions[self.name(row)].number == self.numbers[row] for row in self.rows]))}

    def describe(self, metrics: dict[str, Any]) -> str:
        return f"{100 * metrics['exact']:.1f}% of {len(self):,} numbers are read exactly, given their labelled boxes."
