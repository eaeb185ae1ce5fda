import math
from typing import NamedTuple

import numpy as np
import pytest

from wbdetr.datasets.loading.batching import StepPlanner


class Plan(NamedTuple):
    size: tuple[int, int]
    cropped: bool


def augment(image, random, progress):
    """As in DETR: half are crops, which are nearly square, and the others are upright or wide."""
    side, cropped = random.randrange(480, 801, 32), random.random() < 0.5
    size = side, round(side * (random.uniform(1, 1.2) if cropped else random.uniform(1.3, 1.6)))
    return Plan(size[:: random.choice([1, 1, -1])], cropped)


def padded_area(batch):
    return len(batch) * math.prod(np.max([plan.size for plan in batch], axis=0))


def batches_of(planner):
    return list(planner.batches(0, 0, lambda step: 0.0))


def test_each_step_is_a_fair_sample_and_its_batches_hold_like_shapes():
    batches = batches_of(StepPlanner(augment, 6400, 32, 4, seed=0))
    shares = np.reshape([plan.cropped for batch in batches for plan in batch], (-1, 32)).mean(1)
    assert shares.std() == pytest.approx(math.sqrt(0.25 / 32), rel=0.2)  # That of 32 tosses of a coin.
    assert sum(math.prod(plan.size) for batch in batches for plan in batch) > 0.83 * sum(map(padded_area, batches))


def test_processes_that_accumulate_get_equal_work():
    work = [sum(map(padded_area, batches_of(StepPlanner(augment, 3200, 32, 4, 0, rank, 2)))) for rank in (0, 1)]
    assert work[0] == pytest.approx(work[1], rel=0.04)


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_no_batch_outgrows_the_largest(batch_size):
    planner = StepPlanner(augment, 200, 8, batch_size, seed=0)
    assert len(planner.largest_batch()) == batch_size
    assert padded_area(planner.largest_batch()) >= 0.99 * max(map(padded_area, batches_of(planner)))
