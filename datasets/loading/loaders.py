"""The training and evaluation loaders, and the worker processes behind them."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...settings.run import RunConfig
from ...util import distributed, launch
from ...util.console import warn
from ...util.errors import UserError
from ...util.structures import Batch
from .batching import Plan, StepPlanner, evaluation_batches
from .samples import Draw, Samples

MAX_AUTO_WORKERS = 8
OUR_MAIN = Path(__file__).resolve().parents[2] / "main.py"


def auto_workers(device: torch.device) -> int:
    """This process's CPUs, less one to drive the GPU. On a CPU, workers would only take cores from the model."""
    return 0 if device.type == "cpu" else min(MAX_AUTO_WORKERS, max(1, launch.own_cpus() - 1))


class Workers:
    """Renders plans in the background. Close it when done."""

    def __init__(self, samples: Samples, count: int | None, device: torch.device) -> None:
        count = auto_workers(device) if count is None else count
        if count and not _forks() and samples.too_large_to_copy():
            count = 0
        self._plans: Iterable[list[Plan]] = ()
        self._closed = multiprocessing.RawValue("b", False)
        self._loader = DataLoader(
            samples,
            batch_size=None,
            sampler=self,
            collate_fn=_unchanged,
            num_workers=count,
            multiprocessing_context="fork" if count and _forks() else None,
            persistent_workers=count > 0,
            pin_memory=device.type == "cuda",
            worker_init_fn=partial(_outlive_signals, self._closed),
            generator=torch.Generator(),  # Or it would draw from the global one.
        )

    def __iter__(self) -> Iterator[list[Plan]]:
        return iter(self._plans)

    def render(self, plans: Iterable[list[Plan]]) -> Iterator[Batch]:
        self._plans = plans
        with _without_the_users_script(self._loader):
            return iter(self._loader)

    def close(self) -> None:
        self._closed.value = True
        del self._loader


def _forks() -> bool:
    """False on macOS and Windows. On Linux we fork in place of Python's fork server, so that workers share caches."""
    return multiprocessing.get_start_method() != "spawn"


@contextmanager
def _without_the_users_script(loader: DataLoader[Batch]) -> Iterator[None]:
    """A worker that is not forked first runs the main script again, so one with no `__main__` guard would train again.

    Workers that start in here run our main.py instead, which only imports the package. Samples that the script itself
    defines need it, and its guard.
    """
    script = sys.modules["__main__"]
    if loader.num_workers and not _forks() and type(loader.dataset).__module__ != "__main__":
        sys.modules["__main__"] = stand_in = ModuleType("__main__")
        stand_in.__file__ = str(OUR_MAIN)
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _unchanged(batch: Any) -> Any:
    return batch


def _outlive_signals(closed: Any, _worker: int) -> None:
    """Launchers and terminals signal the whole process group, but the step must finish before the run can save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: closed.value and os._exit(0))


class TrainLoader:
    """An image that fails to decode is named once and skipped."""

    def __init__(
        self,
        samples: Samples,
        config: RunConfig,
        device: torch.device,
        plan: Callable[[int, Random, float], Plan] = Draw.augmented,
    ) -> None:
        rank, world_size = distributed.rank(), distributed.world_size()
        self.images = len(samples)
        self.step_images = max(config.effective_batch, config.batch_size * world_size)
        self.planner = StepPlanner(
            plan, self.images, self.step_images, config.batch_size, config.seed, rank, world_size
        )
        self.steps_per_epoch = self.planner.steps_per_epoch
        self.workers = Workers(samples, config.num_workers, device)
        self._reported: set[str] = set()

    def steps(self, epoch: int, first: int, progress_at: Callable[[int], float]) -> Generator[list[Batch], None, None]:
        batches = self.workers.render(self.planner.batches(epoch, first, progress_at))
        for step in range(first, self.planner.steps_per_epoch):
            own = list(islice(batches, self.planner.batches_in(step)))
            for problem in {problem for batch in own for problem in batch.problems} - self._reported:
                warn(f"{problem} It is skipped.", every_process=True)
                self._reported.add(problem)
            yield own

    def largest_step(self) -> list[Batch]:
        """A step that takes as much memory as any. A second batch, where steps have one, runs beside held gradients."""
        return list(self.workers.render([self.planner.largest_batch()] * min(2, self.planner.batches_in(0))))

    def close(self) -> None:
        self.workers.close()


class EvalLoader:
    """An image that fails to decode is an error, because a score without it would be wrong."""

    def __init__(
        self, samples: Samples, config: RunConfig, device: torch.device, plan: Callable[[int], Plan] = Draw
    ) -> None:
        self.images = len(samples)
        plans = list(map(plan, range(len(samples))))
        self.plans = evaluation_batches(plans, config.batch_size, distributed.rank(), distributed.world_size())
        self.workers = Workers(samples, config.num_workers, device)

    def __len__(self) -> int:
        return len(self.plans)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.workers.render(self.plans):
            if batch.problems:
                raise UserError(f"{batch.problems[0]} Evaluation needs every image.")
            yield batch
