"""For a run whose ViT sees every step's images: the size, crop and rate that suit its time. Costs are `budget.py`'s."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from .budget import GPU_SPEEDUP, LONG_SIDE_RANGE, MOST_ENLARGEMENT, PATCH, step_seconds, vit_seconds
from .table import AnnotationTable

FEWEST_STEPS, FEWEST_IMAGES, FEWEST_OBJECTS = 150, 100, 300  # With less, a frozen ViT does as well as a tuned one.
BACKWARD_COST, UPDATE_SECONDS = 2, 0.3  # The ViT's: as a multiple of its forward pass, and for each step.
SMALL_OBJECT_PIXELS = 48
LONG_SIDE_BY_STEPS = {150: 480, 2400: 736}  # At most.
CROP_BY_STEPS = {200: 256, 400: 320, 2400: 384}  # At least.
CROP_IN_LARGE_OBJECTS = 1.75
RATE_FOR_ONE_STEP, HIGHEST_RATE = 3.5e-3, 2.5e-4


def interpolate(count: float, values: Mapping[int, float]) -> float:
    """Between the counts that `values` names, on a log scale. Level beyond them."""
    return float(np.interp(np.log(count), np.log(list(values)), list(values.values())))


@dataclass(frozen=True)
class CropPlan:
    """It trains on crops, so a larger input costs it no more."""

    table: AnnotationTable
    epochs: float  # Either may be infinite.
    minutes: float
    step_images: int
    on_gpu: bool
    tunes_vit: bool
    long_side: int = LONG_SIDE_RANGE[0]
    crop: int = min(CROP_BY_STEPS.values())  # 0 for whole images.

    def _tokens(self, crop: int) -> float:
        """Of a usual image's crop."""
        sides = self.long_side * (self.table.sizes / self.table.sizes.max(1, keepdims=True)).mean(0)
        return float((sides.clip(max=crop or None) / PATCH).prod())

    def steps(self) -> float:
        tokens = np.full(self.step_images, self._tokens(self.crop))
        seconds = step_seconds(tokens) + vit_seconds(tokens)
        if self.tunes_vit:
            seconds += BACKWARD_COST * vit_seconds(tokens) + UPDATE_SECONDS
        by_clock = 60 * self.minutes / seconds * (GPU_SPEEDUP if self.on_gpu else 1)
        return min(by_clock, self.epochs * len(self.table) / self.step_images)

    def passes(self) -> float:
        """How often it sees each pixel."""
        return self.steps() * self.step_images / len(self.table) * self._tokens(self.crop) / self._tokens(0)

    def tuning_pays(self) -> bool:
        return (
            self.steps() >= FEWEST_STEPS
            and len(self.table) >= FEWEST_IMAGES
            and self.table.counts().sum() >= FEWEST_OBJECTS
        )

    def vit_rate(self) -> float:
        """The weights wander as the root of the steps, and forget if they go far."""
        return float(f"{min(RATE_FOR_ONE_STEP / math.sqrt(self.steps()), HIGHEST_RATE):.2g}")

    def sized(self, long_side: int | None, crop: int | None) -> "CropPlan":
        """With these, or for None with what suits the objects and the time."""
        steps, labels = self.steps(), self.table.labels[~self.table.crowd]
        weights = 1 / np.bincount(labels)[labels]  # AP is a mean over classes, so a rare one counts as much as any.
        small, large = np.quantile(self.table.relative_sides(), [0.25, 0.9], weights=weights, method="inverted_cdf")
        if long_side is None:
            native = MOST_ENLARGEMENT * np.median(self.table.sizes.max(1))
            wanted = max(SMALL_OBJECT_PIXELS / small, LONG_SIDE_RANGE[0])
            long_side = 32 * math.ceil(min(wanted, native, interpolate(steps, LONG_SIDE_BY_STEPS)) / 32)
        if crop is None:
            room = CROP_IN_LARGE_OBJECTS * large * long_side
            crop = 32 * round(max(room, interpolate(steps, CROP_BY_STEPS)) / 32)
        return replace(self, long_side=long_side, crop=crop if crop < long_side else 0)
