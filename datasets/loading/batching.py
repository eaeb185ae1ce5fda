"""Who gets which images when. A step's images depend on the seed and the epoch, never on the number of processes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

Plan = Any  # What a task needs to make one sample. Here only its `size` matters.
STEPS_GROUPED_TOGETHER = 4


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
        return max(1, math.ceil(len(range(self.rank, images, self.world_size)) / self.batch_size))

    def batches(self, epoch: int, first: int, progress_at: Callable[[int], float]) -> Iterator[list[Plan]]:
        """This process's batches, from step `first` to the epoch's end."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self.images)
        for start in range(first - first % STEPS_GROUPED_TOGETHER, self.steps_per_epoch, STEPS_GROUPED_TOGETHER):
            images = order[start * self.step_images :][: STEPS_GROUPED_TOGETHER * self.step_images].tolist()
            steps = self._group(images, Random(f"{self.seed} {epoch} {start}"), progress_at(start))
            for step, plans in enumerate(steps, start):
                if step >= first:
                    own = plans[self.rank :: self.world_size]
                    yield from (own[i * self.batch_size :][: self.batch_size] for i in range(self.batches_in(step)))

    def _group(self, images: list[int], random: Random, progress: float) -> list[list[Plan]]:
        """Cuts padding: a step holds similar proportions, and its batches similar areas. Scales still mix in a step."""
        plans = [self.augment(image, random, progress) for image in images]
        whole = len(plans) - len(plans) % self.step_images
        by_shape = sorted(plans[:whole], key=lambda plan: plan.size[0] / plan.size[1])
        steps = [by_shape[start : start + self.step_images] for start in range(0, whole, self.step_images)]
        random.shuffle(steps)
        return [sorted(step, key=lambda plan: -math.prod(plan.size)) for step in (*steps, plans[whole:]) if step]


def evaluation_batches(plans: list[Plan], batch_size: int, rank: int, world_size: int) -> list[list[Plan]]:
    """This process's share of the batches, which hold like shapes and are the same for any number of processes."""
    plans = sorted(plans, key=lambda plan: plan.size)
    return [plans[start : start + batch_size] for start in range(0, len(plans), batch_size)][rank::world_size]
