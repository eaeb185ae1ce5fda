"""A run in progress: its model, optimiser, clock and checkpoints."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, Self

import torch

from ..settings.run import RunConfig
from ..util import distributed
from ..util.checkpoint import BEST, LAST
from ..util.console import Progress, duration, say
from ..util.errors import Interrupted
from ..util.interface import Trainable
from .metric_logger import MetricLogger
from .optimiser import Optimiser
from .profiling import StepProfiler
from .run_folder import RunFolder
from .schedule import Schedule
from .signals import StopRequest

ESTIMATE_AFTER_STEPS = 20
# In a timed run, epochs that end soon after a save share the next one: saving would eat the time to train.
LEAST_SECONDS_BETWEEN_SAVES, PARAMETERS_A_SECOND = 5.0, 1e6


class Training:
    """What `fit` works on. Inside `with`, the clock runs and signals are caught."""

    def __init__(
        self,
        model: Trainable,
        config: RunConfig,
        steps_per_epoch: int,
        run: RunFolder,
        device: torch.device,
        dtype: torch.dtype,
        saved: dict[str, Any] | None = None,
    ) -> None:
        """`saved` is a checkpoint's `training`, to continue from."""
        self.model, self.config, self.run, self.device, self.dtype = model, config, run, device, dtype
        self.parallel = distributed.in_parallel(model, device)
        self.optimiser = Optimiser(model, config, dtype)
        self.schedule = Schedule(config, steps_per_epoch)
        self.state = self.schedule.starting_state(saved and saved["state"])
        if saved:
            self.optimiser.load_state_dict(saved["optimizer"])
        if not distributed.from_main((run.path / BEST).exists()):  # Then the old best score has no weights here.
            self.state.best = None
        self.stop = StopRequest()
        self.stopping = self.save_due = False  # As all processes last agreed.
        self._first_step = self.state.step
        self._profiler = StepProfiler(run.path, device) if config.profile and distributed.is_main() else None

    def __enter__(self) -> Self:
        self._exits = ExitStack()
        self._exits.enter_context(self.stop)
        if self._profiler:
            self._exits.enter_context(self._profiler)
        self._saved_at = self.state.seconds
        self._clock_zero = time.monotonic() - self.state.seconds
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def agree(self, counts: list[float]) -> list[float]:
        """Sums the counts over the processes. The same message carries the main one's clock and anyone's signal."""
        seconds = time.monotonic() - self._clock_zero if distributed.is_main() else 0.0
        *totals, self.state.seconds, signals = distributed.add_up([*counts, seconds, self.stop.requested])
        self.stopping = signals > 0
        self.save_due = self.state.seconds - self._saved_at >= 60 * self.config.save_minutes
        return totals

    def after_step(self, progress: Progress, metric_logger: MetricLogger) -> None:
        if self._profiler:
            self._profiler.step()
        done = self.schedule.progress(self.state)
        loss = f"  loss {metric_logger.means()['loss']:.3f}" if self.state.good_steps else ""
        progress.show(done, f"epoch {self.state.epoch}{loss}")
        if self.state.step - self._first_step == ESTIMATE_AFTER_STEPS and not self.config.max_minutes:
            say(f"Estimated time to train: {duration(progress.seconds_left(done))}.")

    @contextmanager
    def timing_evaluation(self) -> Iterator[None]:
        state = self.state
        started, state.evaluated_at = state.seconds, self.schedule.progress(state)
        yield
        self.agree([])
        state.evaluation_seconds += state.seconds - started
        state.longest_evaluation = max(state.longest_evaluation, state.seconds - started)

    def close_epoch(self) -> None:
        snapshot = f"checkpoint{self.state.epoch:04}.pth" if self.schedule.snapshot_due(self.state) else None
        self.state.next_epoch()
        if snapshot:
            self.save(snapshot)
        finished = self.schedule.finished(self.state)
        pause = max(LEAST_SECONDS_BETWEEN_SAVES, sum(map(torch.numel, self.optimiser.parameters)) / PARAMETERS_A_SECOND)
        too_soon = self.config.max_minutes and self.state.seconds - self._saved_at < pause
        if finished or self.stopping or not too_soon:
            self.save(LAST)
        if self.stopping and not finished:
            raise Interrupted

    def save(self, name: str) -> None:
        self.run.save(
            name, self.model.weights(), {"state": asdict(self.state), "optimizer": self.optimiser.state_dict()}
        )
        if name == LAST:
            self._saved_at = self.state.seconds
