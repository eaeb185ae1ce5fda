"""Who gets which images when. A step's images depend on the seed and the epoch, never on the number of processes."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

Plan = Any  # What a task needs to make one sample. Here only its `size` matters.
CANDIDATES = 64  # For each place in a batch. It keeps the planning of a very large step linear.
LEAST_DRAWS = 2000  # Enough for a small dataset's augmentation to show its extremes.


@dataclass(frozen=True)
class StepPlanner:
    augment: Callable[[int, Random, float], Plan]  # From the image and the run's progress.
    images: int
    step_images: int
    batch_size: int
    seed: int
    rank: int = 0
    world_size: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.images / self.step_images)

    def batches_in(self, step: int) -> int:
        """How many batches this process runs in the step. With no images it still runs one, a filler."""
        images = min(self.step_images, self.images - step * self.step_images)
        return max(1, len(self._batch_sizes(images, self.rank)))

    def batches(self, epoch: int, first: int, progress_at: Callable[[int], float]) -> Iterator[list[Plan]]:
        """This process's batches, from step `first` to the epoch's end. Each step is a fair sample of the data."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self.images)
        for step in range(first, self.steps_per_epoch):
            random, progress = Random(f"{self.seed} {epoch} {step}"), progress_at(step)
            images = order[step * self.step_images :][: self.step_images].tolist()
            yield from self._own_batches([self.augment(image, random, progress) for image in images]) or [[]]

    def largest_batch(self) -> list[Plan]:
        """The worst that padding can do: the tallest and the widest of many plans, in one batch with the largest."""
        random = Random(self.seed)
        draws = range(max(self.images, LEAST_DRAWS))
        # At both ends of the run, because crops grow towards its end.
        plans = [self.augment(draw % self.images, random, progress) for progress in (0.0, 1.0) for draw in draws]
        room = self._batch_sizes(min(self.step_images, self.images), rank=0)[0]
        extremes = [max(plans, key=lambda plan: plan.size[axis]) for axis in (0, 1) if room > 1]
        return extremes + heapq.nlargest(room - len(extremes), plans, key=lambda plan: math.prod(plan.size))

    def _batch_sizes(self, images: int, rank: int) -> list[int]:
        share = len(range(rank, images, self.world_size))
        return [min(self.batch_size, share - start) for start in range(0, share, self.batch_size)]

    def _own_batches(self, plans: list[Plan]) -> list[list[Plan]]:
        """Deals the step's batches, largest first, forth and back over the processes, which evens out their work."""
        sizes = [self._batch_sizes(len(plans), rank) for rank in range(self.world_size)]
        turns = [
            (rank, sizes[rank][turn])
            for turn in range(len(sizes[0]))
            for rank in range(self.world_size)[:: -1 if turn % 2 else 1]
            if turn < len(sizes[rank])
        ]
        groups = group_by_shape(plans, [size for _, size in turns])
        return [group for (rank, _), group in zip(turns, groups, strict=True) if rank == self.rank]


def group_by_shape(plans: list[Plan], group_sizes: list[int]) -> Iterator[list[Plan]]:
    """Cuts padding. Each group starts from the largest image that is left, and adds those that waste the least."""
    left = sorted(plans, key=lambda plan: -math.prod(plan.size))
    for size in group_sizes:
        group = [left.pop(0)]
        height, width = group[0].size
        while len(group) < size:
            nearby = (plan.size for plan in left[:CANDIDATES])
            waste = [max(height, h) * max(width, w) * (len(group) + 1) - h * w for h, w in nearby]
            group.append(left.pop(waste.index(min(waste))))
            height, width = map(max, (height, width), group[-1].size)
        yield group


def evaluation_batches(plans: list[Plan], batch_size: int, rank: int, world_size: int) -> list[list[Plan]]:
    """This process's share of the batches, which hold like shapes and are the same for any number of processes."""
    plans = sorted(plans, key=lambda plan: plan.size)
    return [plans[start : start + batch_size] for start in range(0, len(plans), batch_size)][rank::world_size]
