"""A frozen ViT's tokens, computed once for a few views of each image, then cut and placed just as the pixels are.

Tokens are never mirrored: a token that saw an object's left edge would then stand on its right one. A mirrored image is
a view of its own.
"""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...util.console import Progress
from ...util.errors import UserError
from ...util.structures import ImageBatch, ImagesWithFeatures, Size
from .augment import FlipAndJitter, Mixing, MosaicAugment, Placement, Plan, Resize
from .cache import DecodedImages
from .render import Renderer
from .samples import Sample


class View(NamedTuple):
    """A whole image, at a multiple of the size that evaluation gives it."""

    zoom: float
    flip: bool

    def size(self, base: Resize, image: int) -> Size:
        height, width = (max(1, round(side * self.zoom)) for side in base(image).size)
        return height, width


VIEWS = [View(zoom, flip) for zoom in (1.0, 0.8, 1.25) for flip in (False, True)]


class Stored(NamedTuple):
    """One view's tokens as bytes: `low + step * levels`."""

    levels: Tensor  # [h, w, channels]
    low: Tensor  # [channels]
    step: Tensor

    def write(self, features: Tensor) -> None:
        low, high = features.float().flatten(0, 1).aminmax(dim=0)
        self.low.copy_(low)
        self.step.copy_((high - low).clamp(min=1e-6) / 255)
        self.levels.copy_(((features - low) / self.step).round())


class FeatureRenderer(Renderer):
    """Samples with their tokens. Call `fill` before the first."""

    def __init__(
        self,
        base: Resize,
        cache: DecodedImages | None,
        views: Sequence[View],
        patch: int,
        channels: int,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(base.table, cache)
        self.base, self.views, self.patch, self.channels, self.dtype = base, views, patch, channels, dtype
        self._stored: dict[tuple[int, View], Stored] = {}

    def too_large_to_copy(self) -> bool:
        return True

    def fill(self, extract: Callable[[Tensor], Tensor]) -> None:
        """`extract` takes [h, w, 3] bytes to tokens. One view at a time, so that a resumed run gets the same ones."""
        sizes = {(image, view): view.size(self.base, image) for image in range(len(self.table)) for view in self.views}
        grids = [self._grid(size) for size in sizes.values()]
        # One block for all: small blocks that outlive the ViT's large ones would scatter the heap to many times this.
        counts = [math.prod(grid) for grid in grids]
        levels = torch.empty(sum(counts), self.channels, dtype=torch.uint8).split(counts)
        ranges = torch.empty(len(sizes), 2, self.channels)
        with Progress("Caching the ViT's tokens") as progress:
            for number, ((image, view), (height, width)) in enumerate(sizes.items()):
                whole = self.base(image).placements[0]._replace(place=(0, 0, width, height), flip=view.flip)
                try:
                    pixels, _ = self.render(Plan((height, width), [whole]))
                except UserError:  # The loader names it when its turn comes.
                    continue
                self._stored[image, view] = Stored(levels[number].unflatten(0, grids[number]), *ranges[number])
                self._stored[image, view].write(extract(pixels))
                progress.show(number / len(sizes))

    def _grid(self, size: Size) -> Size:
        return math.ceil(size[0] / self.patch), math.ceil(size[1] / self.patch)

    def sample(self, plan: Plan) -> Sample:
        sample, features = super().sample(plan), self._features(plan.size, plan.placements)
        if plan.mixup:
            placement, weight = plan.mixup
            features.lerp_(self._features(plan.size, [placement]), weight)
        return sample._replace(inputs=(sample.inputs, features))

    def blank(self) -> Sample:
        sample = super().blank()
        return sample._replace(inputs=(sample.inputs, self._features(sample.inputs.shape[:2], [])))

    def collate(self, inputs: Sequence[tuple[Tensor, Tensor]]) -> ImagesWithFeatures:
        pixels, features = zip(*inputs, strict=True)
        return ImagesWithFeatures(**vars(ImageBatch.of(pixels)), features=ImageBatch.of(features).pixels)

    def _features(self, size: Size, placements: Sequence[Placement]) -> Tensor:
        """[h, w, channels] for a canvas of this size. Where no image lies it is zero, the ViT's mean."""
        canvas = torch.zeros(*self._grid(size), self.channels, dtype=self.dtype)
        for placement in placements:
            self._place(placement, canvas)
        return canvas

    def _place(self, placement: Placement, canvas: Tensor) -> None:
        (left, top, right, bottom), (x1, y1, x2, y2) = placement.source, placement.place
        height, width = self.table.size(placement.image)
        zoom = math.sqrt((x2 - x1) / (right - left) * (y2 - y1) / (bottom - top)) * width
        zoom /= self.base(placement.image).size[1]
        view = min((each for each in self.views if each.flip == placement.flip), key=lambda each: abs(each.zoom - zoom))
        if (stored := self._stored.get((placement.image, view))) is None:
            raise UserError(f"{self.table.paths[placement.image]} could not be read when the run began.")
        if view.flip:
            left, right = width - right, width - left
        view_height, view_width = view.size(self.base, placement.image)
        rows, from_rows, along_y = self._resampling(
            top * view_height / height, bottom * view_height / height, y1, y2, len(stored.levels)
        )
        columns, from_columns, along_x = self._resampling(
            left * view_width / width, right * view_width / width, x1, x2, stored.levels.shape[1]
        )
        tokens = stored.levels[from_rows, from_columns].to(self.dtype)
        if along_y is not None:
            tokens = (along_y @ tokens.flatten(1)).unflatten(1, tokens.shape[1:])
        if along_x is not None:
            tokens = along_x @ tokens
        canvas[rows, columns] = torch.addcmul(stored.low.to(self.dtype), tokens, stored.step.to(self.dtype))

    def _resampling(
        self, first: float, last: float, start: int, end: int, count: int
    ) -> tuple[slice, slice, Tensor | None]:
        """Along one axis, a view's pixels `first` to `last` go to the canvas's `start` to `end`.

        Gives the canvas's cells, those of the view's `count` cells that they read, and the bilinear weights between
        them, or None if they coincide.
        """
        cells = np.arange(round(start / self.patch), math.ceil(end / self.patch))
        cells = cells if len(cells) else np.array([start // self.patch])
        places = (first + ((cells + 0.5) * self.patch - start) * (last - first) / (end - start)) / self.patch - 0.5
        places = places.round(3).clip(0, count - 1)
        sources = np.arange(math.floor(places[0]), math.ceil(places[-1]) + 1)
        spans = slice(cells[0], cells[-1] + 1), slice(sources[0], sources[-1] + 1)
        if np.array_equal(places, sources):
            return *spans, None
        return *spans, torch.from_numpy((1 - np.abs(places[:, None] - sources)).clip(min=0)).to(self.dtype)


class AlignedMosaic(MosaicAugment):
    """Some placements show a cached view as it is, moved by whole tokens. Those get the very tokens of evaluation."""

    def __init__(
        self,
        base: Resize,
        flip_and_jitter: FlipAndJitter,
        mixing: Mixing,
        views: Sequence[View],
        patch: int,
        share: float,
    ) -> None:
        """`share` of the placements are aligned, until the calm part of a run, in which all are."""
        super().__init__(base, flip_and_jitter, mixing, patch)
        self.views, self.patch, self.share = views, patch, share

    def seam(self, side: int, random: Random) -> int:
        seam = super().seam(side, random)
        return round(seam / self.patch) * self.patch if side > 2 * self.patch else seam

    def fill(self, cell: tuple[int, int, int, int], image: int, calm: bool, random: Random) -> Placement:
        if not calm and random.random() >= self.share:
            return super().fill(cell, image, calm, random)
        flip, colour = self.flip_and_jitter.draw(random)
        view = random.choice([each for each in self.views if each.flip == flip])
        sources, places = [], []
        axes = zip(
            self.base.table.size(image)[::-1], view.size(self.base, image)[::-1], cell[:2], cell[2:], strict=True
        )
        for side, zoomed, start, end in axes:
            shown = min(zoomed, end - start)
            skipped = random.randrange(0, zoomed - shown + 1, self.patch)
            start += random.randrange(0, end - start - shown + 1, self.patch)
            sources.append((skipped * side / zoomed, (skipped + shown) * side / zoomed))
            places.append((start, start + shown))
        (left, right), (top, bottom) = sources
        if flip:  # The view is cut after it is mirrored.
            left, right = (self.base.table.size(image)[1] - x for x in (right, left))
        (x1, x2), (y1, y2) = places
        return Placement(image, (left, top, right, bottom), (x1, y1, x2, y2), flip, colour)
