"""A run in progress, and the one owner of its state."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from ..util import distributed
from ..util.checkpoint import BEST, LAST
from ..util.console import Progress, duration, say
from ..util.errors import Interrupted, UserError
from ..util.interface import Trainable
from .averaging import WeightAverage, holding
from .clock import Clock
from .metric_logger import MetricLogger, StepMetrics
from .optimiser import Optimiser
from .profiling import StepProfiler
from .run_folder import RunFolder, snapshot_name
from .schedule import Schedule
from .signals import StopRequest
from .state import STARTING_WEIGHTS, TrainState

ESTIMATE_AFTER_STEPS = 20
MOST_BAD_STEPS_IN_A_ROW = 5
PREPARATION_SHARE = 2 / 3  # of the time that is left, at most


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
        validation: str = "",
    ) -> None:
        """`saved` is the `training` of the checkpoint that `state` comes from. `validation` is as in `Job`."""
        self.model, self.schedule, self.folder, self.device, self.dtype = model, schedule, folder, device, dtype
        self.config = config = schedule.config
        self.average = WeightAverage(model, config.ema_decay) if config.ema else None
        self.optimiser = Optimiser(model, config, dtype)
        if saved:
            self.optimiser.load_state_dict(saved["optimizer"])
            model.load_state_dict(saved.get("unaveraged", {}), strict=False)  # So far it held the averaged weights.
        self.parallel = distributed.in_parallel(model, device)
        self.stop = StopRequest()
        self.data_wait = self.save_seconds = 0.0  # What the last wait and the last save took.
        self._state, self._first_step, self._validation = state, state.step, validation
        self._uncounted: tuple[StepMetrics, float] | None = None  # The last step's, and its wait for data.
        self._metric_logger = MetricLogger()
        if not distributed.from_main((folder.path / BEST).exists()):  # Then the old best score has no weights here.
            self._change(best=None, best_epoch=None)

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
        # A slow machine, or a run that is resumed near its end, would otherwise have no time left to train.
        counted = min(spent, PREPARATION_SHARE * (60 * (self.config.max_minutes or math.inf) - state.seconds))
        if counted < spent:
            excess = duration(spent - counted)
            say(f"Preparing took {duration(spent)}. To have time to train, the run goes {excess} over.")
        self._change(seconds=state.seconds + counted, preparation_seconds=state.preparation_seconds + counted)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the clock runs, progress shows, and a signal is a request to save and stop."""
        profiled = self.config.profile and distributed.is_main()
        with self.stop, Progress("Training", self.progress()) as self._bar, ExitStack() as stack:
            self._profiler = stack.enter_context(StepProfiler(self.folder.path, self.device)) if profiled else None
            self._clock, self._saved_at = Clock(self.state.seconds), self.state.seconds
            yield

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.perf_counter()
        with record_function("data"):
            yield
        self.data_wait = time.perf_counter() - started

    def end_step(self, losses: dict[str, Tensor], gradient_norm: Tensor, image_ids: list[Any]) -> None:
        """Counts the step that has just updated the weights. Saves if it is time, and stops if that was asked."""
        if self.average:
            self.average.update(self.state.step)
        lr = self.schedule.rate_factor(self.state) * self.config.peak_rate("other")
        self._count_metrics()
        self._uncounted = StepMetrics(losses, gradient_norm, lr, image_ids), self.data_wait
        self._change(step=self.state.step + 1, epoch_step=self.state.epoch_step + 1, seconds=self._clock.read())
        self._show_progress()
        stopping = self.stop.requested_anywhere()
        if stopping or self.state.seconds - self._saved_at >= 60 * self.config.save_minutes:
            self.save()
        if stopping:
            raise Interrupted

    def _count_metrics(self) -> None:
        """Adds the last step's numbers to the epoch's sums and the log of steps, unless that is done."""
        if self._uncounted is None:
            return
        (metrics, data_wait), state, self._uncounted = self._uncounted, self.state, None
        values = metrics.read(state.step - 1)
        self._metric_logger.add(values, data_wait)
        if state.step % self.config.log_every == 0:
            self.folder.log_steps(self._metric_logger.take_means(), state)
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
        if state.step - self._first_step == ESTIMATE_AFTER_STEPS and not (
            self.config.max_minutes or self.config.preflight
        ):
            say(f"Estimated time to train: {duration(self._bar.seconds_left(done))}.")

    def skip_to_epoch_end(self) -> None:
        """For a loader whose epoch has fewer steps than the schedule's."""
        self._change(epoch_step=self.schedule.steps_per_epoch)

    def epoch_means(self) -> dict[str, float]:
        self._count_metrics()
        return self.state.epoch_means()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model holds the weights to score. Saves first, so that a failure there costs no training."""
        self.save()
        with holding(self.model, self.average.averaged if self.average else {}):
            distributed.share_buffers(self.model)
            yield

    def end_evaluation(self, metrics: dict[str, Any], headline: str) -> None:
        """Keeps the weights if they are the best so far, and counts the time since the epoch's last step."""
        before, score = self.state, metrics[headline]
        improved = before.best is None or score > before.best
        self.folder.note_metrics(metrics)
        if improved or score == before.best:  # Of equals, the one that trained longer.
            self._change(best=score, best_epoch=before.epoch, best_scored_on=self._validation)
            self.folder.save(BEST, self.weights())
        spent = self._clock.read() - before.seconds
        self._change(
            evaluations_since_best=0 if improved else before.evaluations_since_best + 1,
            evaluated_at=self.progress(),
            seconds=before.seconds + spent,
            evaluation_seconds=before.evaluation_seconds + spent,
            longest_evaluation=max(before.longest_evaluation, spent),
        )
        loss, best = self.epoch_means().get("loss", 0), self.state.best or 0
        scores = f"{headline} {100 * score:.1f}  best {100 * best:.1f}"
        say(f"Epoch {before.epoch}  {duration(self.state.seconds)}  loss {loss:.3f}  {scores}")

    def best_is_stale(self) -> bool:
        """Whether the best score may be from other validation data or settings than this launch's."""
        return self.state.best is not None and not (self._validation and self._validation == self.state.best_scored_on)

    def begin_with_best(self, weights: dict[str, Tensor], metrics: dict[str, Any], headline: str) -> None:
        """Sets the score to beat: that of the old best weights on this launch's data, or of the starting weights."""
        old, score = self.state.best, metrics[headline]
        self._change(best=score, best_scored_on=self._validation)
        if old is None:
            self._change(best_epoch=STARTING_WEIGHTS)
            self.save()  # A folder with best.pth alone could be neither resumed nor started again.
            say(f"The starting weights score {headline} {100 * score:.1f}.")
        elif score != old:
            self._change(evaluations_since_best=0)
            say(f"The best weights so far now score {headline} {100 * score:.1f}, where they had {100 * old:.1f}.")
        self.folder.save(BEST, weights, metrics=metrics)

    def end_epoch(self, entry: dict[str, Any]) -> None:
        """Logs the entry, moves on to the next epoch and saves."""
        ended, schedule = self.state, self.schedule
        size = sum(parameter.numel() for parameter in self.optimiser.parameters)
        entry = entry | {"epoch": ended.epoch, "n_parameters": size, "seconds": round(ended.seconds, 2)}
        self.folder.log_epoch(entry, ended.step)
        self._change(epoch=ended.epoch + 1, epoch_step=0, sums={}, good_steps=0)
        if schedule.snapshot_due(ended):
            self.save(snapshot_name(ended.epoch))
        elif schedule.keep_due(ended):
            self._change(kept_epochs=schedule.epochs_to_keep(ended), kept_at=ended.seconds)
            self.save(snapshot_name(ended.epoch))
            for epoch in set(ended.kept_epochs) - set(self.state.kept_epochs):
                self.folder.remove(snapshot_name(epoch))
        finished, stopping = schedule.finished(self.state), self.stop.requested_anywhere()
        due = ended.seconds - self._saved_at >= schedule.save_pause(self.save_seconds)
        if finished or stopping or due or self.state.kept_epochs != ended.kept_epochs:
            self.save()
        if stopping and not finished:
            raise Interrupted

    def weights(self) -> dict[str, Tensor]:
        """Those that are scored, and that a checkpoint gives as its model."""
        return self.model.weights() | (self.average.averaged if self.average else {})

    def save(self, name: str = LAST) -> None:
        """Writes a checkpoint from which the run can resume. Every process must call it."""
        self._count_metrics()
        training: dict[str, Any] = {
            "state": asdict(self.state),
            "optimizer": self.optimiser.state_dict(),
            "typed": list(self.config.typed),
        }
        if self.average:
            training["unaveraged"] = self.average.live
        clock = Clock(0.0)
        self.folder.save(name, self.weights(), training=training)
        self.save_seconds = clock.read()
        if name == LAST:
            self._saved_at = self.state.seconds
