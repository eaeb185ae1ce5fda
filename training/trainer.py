"""A run in progress, and the one owner of its state."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ..util import distributed
from ..util.checkpoint import BEST, LAST
from ..util.console import Progress, duration, say
from ..util.errors import Interrupted, UserError
from ..util.interface import Trainable
from .clock import Clock
from .metric_logger import StepMetrics
from .optimiser import Optimiser
from .profiling import StepProfiler
from .run_folder import RunFolder
from .schedule import Schedule
from .signals import StopRequest
from .state import TrainState

ESTIMATE_AFTER_STEPS = 20
MOST_BAD_STEPS_IN_A_ROW = 5


class Trainer:
    """Holds the model, optimiser and state. The engine tells it what has happened, and it counts, logs and saves."""

    def __init__(
        self,
        model: Trainable,
        schedule: Schedule,
        state: TrainState,
        folder: RunFolder,
        device: torch.device,
        dtype: torch.dtype,
        saved: dict[str, Any] | None = None,
    ) -> None:
        """`saved` is the `training` of the checkpoint that `state` comes from."""
        self.model, self.schedule, self.folder, self.device, self.dtype = model, schedule, folder, device, dtype
        self.config = schedule.config
        self.parallel = distributed.in_parallel(model, device)
        self.optimiser = Optimiser(model, self.config, dtype)
        self.n_parameters = sum(parameter.numel() for parameter in self.optimiser.parameters)
        if saved:
            self.optimiser.load_state_dict(saved["optimizer"])
        self.stop = StopRequest()
        self._state, self._first_step = state, state.step
        self._uncounted: StepMetrics | None = None
        if not distributed.from_main((folder.path / BEST).exists()):  # Then the old best score has no weights here.
            self._change(best=None)

    @property
    def state(self) -> TrainState:
        return self._state

    def _change(self, **values: Any) -> None:
        self._state = replace(self._state, **values)

    def progress(self, epoch_step: int | None = None) -> float:
        """From 0 to 1: now, or at another step of this epoch."""
        return self.schedule.progress(self.state, epoch_step)

    def prepare(self, work: Callable[[], None]) -> None:
        """Does work that counts towards `max_minutes`. The schedule runs its course in the time that is left."""
        clock = Clock(0.0)
        work()
        spent, state = clock.read(), self.state
        self._change(seconds=state.seconds + spent, preparation_seconds=state.preparation_seconds + spent)
        if self.schedule.finished(self.state):
            raise UserError(f"Preparing took {duration(spent)}, which leaves no time to train. Raise --max_minutes.")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the clock runs, progress shows, and a signal is a request to save and stop."""
        profiled = self.config.profile and distributed.is_main()
        with self.stop, Progress("Training", self.progress()) as self._bar, ExitStack() as stack:
            self._profiler = stack.enter_context(StepProfiler(self.folder.path, self.device)) if profiled else None
            self._clock, self._saved_at = Clock(self.state.seconds), self.state.seconds
            yield

    def end_step(self, losses: dict[str, Tensor], gradient_norm: Tensor, image_ids: list[Any]) -> None:
        """Counts the step that has just updated the weights. Saves if it is time, and stops if that was asked."""
        lr = self.schedule.rate_factor(self.state) * self.config.lr
        self._count_metrics()
        self._uncounted = StepMetrics(self.state.step, losses, gradient_norm, lr, image_ids)
        self._change(step=self.state.step + 1, epoch_step=self.state.epoch_step + 1, seconds=self._clock.read())
        self._show_progress()
        stopping = self.stop.requested_anywhere()
        if stopping or self.state.seconds - self._saved_at >= 60 * self.config.save_minutes:
            self.save()
        if stopping:
            raise Interrupted

    def _count_metrics(self) -> None:
        """Adds the last step's numbers to the epoch's sums, unless that is done."""
        if self._uncounted is None:
            return
        values, state, self._uncounted = self._uncounted.read(), self.state, None
        if values:
            sums = {name: state.sums.get(name, 0.0) + value for name, value in values.items()}
            self._change(sums=sums, good_steps=state.good_steps + 1, bad_steps_in_a_row=0)
            return
        self._change(bad_steps_in_a_row=state.bad_steps_in_a_row + 1)
        if self.state.bad_steps_in_a_row >= MOST_BAD_STEPS_IN_A_ROW:
            raise UserError(
                f"The loss or gradient was not finite in {self.state.bad_steps_in_a_row} steps in a row, so training "
                "stopped. Try a lower --lr, more --warmup_steps, or --precision fp32."
            )

    def _show_progress(self) -> None:
        if self._profiler:
            self._profiler.step()
        state, done = self.state, self.progress()
        loss = f"  loss {state.sums['loss'] / state.good_steps:.3f}" if state.good_steps else ""
        self._bar.show(done, f"epoch {state.epoch}{loss}")
        if state.step - self._first_step == ESTIMATE_AFTER_STEPS and not self.config.max_minutes:
            say(f"Estimated time to train: {duration(self._bar.seconds_left(done))}.")

    def skip_to_epoch_end(self) -> None:
        """For a loader whose epoch has fewer steps than the schedule's."""
        self._change(epoch_step=self.schedule.steps_per_epoch)

    def epoch_means(self) -> dict[str, float]:
        self._count_metrics()
        return self.state.epoch_means()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Times the evaluation inside. Saves first, so that one that fails or is stopped costs no training."""
        self.save()
        before = self.state
        distributed.share_buffers(self.model)
        yield
        spent = self._clock.read() - before.seconds
        self._change(
            evaluated_at=self.progress(),
            seconds=before.seconds + spent,
            evaluation_seconds=before.evaluation_seconds + spent,
            longest_evaluation=max(before.longest_evaluation, spent),
        )

    def end_evaluation(self, metrics: dict[str, Any], headline: str) -> None:
        """Keeps the weights if they are the best so far."""
        state, score = self.state, metrics[headline]
        improved = state.best is None or score > state.best
        self._change(evaluations_since_best=0 if improved else state.evaluations_since_best + 1)
        self.folder.note_metrics(metrics)
        if improved or score == state.best:  # Of equals, the one that trained longer.
            self._change(best=score)
            self.folder.save(BEST, self.model.weights())
        scores = f"{headline} {100 * score:.1f}  best {100 * (self.state.best or 0):.1f}"
        say(f"Epoch {state.epoch}  {duration(state.seconds)}  loss {self.epoch_means().get('loss', 0):.3f}  {scores}")

    def end_epoch(self, entry: dict[str, Any]) -> None:
        """Logs the entry, moves on to the next epoch and saves."""
        ended = self.state
        self.folder.log(
            entry | {"epoch": ended.epoch, "n_parameters": self.n_parameters, "seconds": round(ended.seconds, 2)}
        )
        self._change(epoch=ended.epoch + 1, epoch_step=0, sums={}, good_steps=0)
        if self.schedule.snapshot_due(ended):
            self.save(f"checkpoint{ended.epoch:04}.pth")
        finished, stopping = self.schedule.finished(self.state), self.stop.requested_anywhere()
        if finished or stopping or ended.seconds - self._saved_at >= self.schedule.save_pause(self.n_parameters):
            self.save()
        if stopping and not finished:
            raise Interrupted

    def save(self, name: str = LAST) -> None:
        """Writes a checkpoint from which the run can resume."""
        self._count_metrics()
        training = {"state": asdict(self.state), "optimizer": self.optimiser.state_dict()}
        self.folder.save(name, self.model.weights(), training)
        if name == LAST:
            self._saved_at = self.state.seconds
