"""The training and evaluation loaders, and the worker processes behind them."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..util import distributed
from ..util.config import Config
from ..util.console import warn
from ..util.errors import UserError
from ..util.structures import Batch
from .augment import MAX_ZOOM, Augment, DetrAugment, Looks, MosaicAugment, Plan, Resize
from .batching import StepPlanner, evaluation_batches
from .render import Renderer
from .table import AnnotationTable

CACHE_BYTES = 1 << 30  # Small datasets are decoded once. Each worker has its own cache.
MAX_AUTO_WORKERS = 8


class Workers:
    """Renders plans in the background. Close it when done."""

    def __init__(self, renderer: Renderer, count: int | None, device: torch.device) -> None:
        if count is None:  # On a CPU, workers would only take cores from the model.
            processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            count = 0 if device.type == "cpu" else min(MAX_AUTO_WORKERS, (os.cpu_count() or 1) // processes)
        self._plans: Iterable[list[Plan]] = ()
        self._closed = multiprocessing.RawValue("b", False)
        self._loader = DataLoader(
            renderer,
            batch_size=None,
            sampler=self,
            collate_fn=_unchanged,
            num_workers=count,
            persistent_workers=count > 0,
            pin_memory=device.type == "cuda",
            worker_init_fn=partial(_outlive_signals, self._closed),
            generator=torch.Generator(),  # Or it would draw from the global one.
        )

    def __iter__(self) -> Iterator[list[Plan]]:
        return iter(self._plans)

    def render(self, plans: Iterable[list[Plan]]) -> Iterator[Batch]:
        self._plans = plans
        return iter(self._loader)

    def close(self) -> None:
        self._closed.value = True
        del self._loader


def _unchanged(batch: Any) -> Any:
    return batch


def _outlive_signals(closed: Any, _worker: int) -> None:
    """Launchers and terminals signal the whole process group, but the step must finish before the run can save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: closed.value and os._exit(0))


def _resize(table: AnnotationTable, config: Config) -> Resize:
    assert config.image_size and config.max_size, "auto settings are chosen before loaders are built"
    return Resize(table, config.image_size, config.max_size)


def build_augment(table: AnnotationTable, config: Config) -> Augment:
    base = _resize(table, config)
    looks = Looks(config.hflip, config.jitter, config.jitter_hue, config.jitter_chance)
    if config.augment == "mosaic":
        return MosaicAugment(base, looks, config.mosaic or 0.0, config.out_stride)
    return DetrAugment(base, looks) if config.augment == "detr" else base


def _cache_scales(table: AnnotationTable, config: Config) -> np.ndarray | None:
    """The largest scale at which training shows each image, if they all fit in memory at that."""
    base = _resize(table, config)
    fitted = np.minimum(base.image_size / table.sizes.min(1), base.max_size / table.sizes.max(1))
    scales = np.minimum(1, fitted * MAX_ZOOM)
    fits = 3 * (table.sizes.prod(1) * scales**2).sum() <= CACHE_BYTES
    return scales if fits and config.augment == "mosaic" else None


class TrainLoader:
    """An image that fails to decode is named once and skipped."""

    def __init__(self, table: AnnotationTable, config: Config, device: torch.device) -> None:
        rank, world_size = distributed.rank(), distributed.world_size()
        self.images = len(table)
        self.step_images = max(config.effective_batch, config.batch_size * world_size)
        augment = build_augment(table, config)
        self.planner = StepPlanner(
            augment, self.images, self.step_images, config.batch_size, config.seed, rank, world_size
        )
        self.steps_per_epoch = self.planner.steps_per_epoch
        self.workers = Workers(Renderer(table, _cache_scales(table, config)), config.num_workers, device)
        self._reported: set[str] = set()

    def steps(self, epoch: int, first: int, progress_at: Callable[[int], float]) -> Generator[list[Batch], None, None]:
        batches = self.workers.render(self.planner.batches(epoch, first, progress_at))
        for step in range(first, self.steps_per_epoch):
            own = list(islice(batches, self.planner.batches_in(step)))
            for problem in {problem for batch in own for problem in batch.problems} - self._reported:
                warn(f"{problem} It is skipped.", every_process=True)
                self._reported.add(problem)
            yield own


class EvalLoader:
    """An image that fails to decode is an error, because a score without it would be wrong."""

    def __init__(self, table: AnnotationTable, config: Config, device: torch.device) -> None:
        self.images = len(table)
        plans = list(map(_resize(table, config), range(len(table))))
        self.plans = evaluation_batches(plans, config.batch_size, distributed.rank(), distributed.world_size())
        self.workers = Workers(Renderer(table), config.num_workers, device)

    def __len__(self) -> int:
        return len(self.plans)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.workers.render(self.plans):
            if batch.problems:
                raise UserError(f"{batch.problems[0]} Evaluation needs every image.")
            yield batch
