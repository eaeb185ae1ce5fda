"""Where a run stands, and what follows from that: its rate, when to evaluate and when to stop."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..settings.run import RunConfig

EVALUATION_SHARE = 0.1  # of a timed run, at most
AUTO_EVALUATIONS = 10
SNAPSHOT_EPOCHS = 100


@dataclass
class TrainState:
    """Plain values, the same on every process, saved in each checkpoint."""

    epoch: int = 0  # The one under way, or the next.
    epoch_step: int = 0  # Steps done in it. Above zero until the epoch is evaluated and logged.
    step: int = 0
    seconds: float = 0.0  # On the main process's clock, over all launches.
    sums: dict[str, float] = field(default_factory=dict)  # Of what is logged, over the epoch's good steps.
    good_steps: int = 0
    bad_steps_in_a_row: int = 0
    best: float | None = None
    evaluations_since_best: int = 0
    evaluated_at: float = 0.0  # Progress at the last evaluation.
    evaluation_seconds: float = 0.0
    longest_evaluation: float = 0.0
    steps_per_epoch: int = 1  # When the state was saved.

    def next_epoch(self) -> None:
        self.epoch, self.epoch_step, self.sums, self.good_steps = self.epoch + 1, 0, {}, 0


@dataclass(frozen=True)
class Schedule:
    """A run ends at `epochs` or at `max_minutes`, whichever comes first; its progress follows the nearer."""

    config: RunConfig
    steps_per_epoch: int

    def starting_state(self, saved: dict[str, Any] | None) -> TrainState:
        """If steps have changed size since the save, the run keeps its place in the epoch."""
        state = TrainState(**saved) if saved else TrainState(epoch=self.config.start_epoch)
        state.epoch_step = math.ceil(state.epoch_step * self.steps_per_epoch / state.steps_per_epoch)
        state.steps_per_epoch = self.steps_per_epoch
        return state

    def progress(self, state: TrainState, epoch_step: int | None = None) -> float:
        """From 0 to 1: now, or at another step of this epoch."""
        epoch = state.epoch + (state.epoch_step if epoch_step is None else epoch_step) / self.steps_per_epoch
        by_epochs = epoch / (self.config.epochs or math.inf)
        by_clock = state.seconds / (60 * (self.config.max_minutes or math.inf))
        return min(1.0, max(by_epochs, by_clock))

    def drops(self, state: TrainState) -> int:
        """How often the step schedule has cut the rate. The clock squeezes the epochs but keeps their proportions."""
        if self.config.schedule != "step":
            return 0
        if self.config.epochs is None:  # No epochs to count, so cut where the default recipe does.
            return int(self.progress(state) >= RunConfig.lr_drop / (RunConfig.epochs or 1))
        return int(self.progress(state) * self.config.epochs + 1e-9) // self.config.lr_drop

    def rate_factor(self, state: TrainState) -> float:
        """The learning rate of the coming step, as a share of the peak."""
        progress = self.progress(state)
        decay = {
            "step": 0.1 ** self.drops(state),
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
        }
        floor = min(1.0, self.config.min_lr / self.config.lr) if self.config.lr else 0.0
        return max(floor, decay[self.config.schedule]) * min(1.0, (state.step + 1) / max(1, self.config.warmup_steps))

    def out_of_patience(self, state: TrainState) -> bool:
        return 0 < self.config.patience <= state.evaluations_since_best

    def epoch_over(self, state: TrainState) -> bool:
        return state.epoch_step >= self.steps_per_epoch or self.progress(state) >= 1

    def finished(self, state: TrainState) -> bool:
        return state.epoch_step == 0 and (self.progress(state) >= 1 or self.out_of_patience(state))

    def evaluation_due(self, state: TrainState, relative_size: float) -> bool:
        """Asked when an epoch's steps are done. `relative_size` is validation images over training images."""
        progress = self.progress(state)
        if progress >= 1:
            return True
        if self.config.eval_every is None:
            due = int(progress * AUTO_EVALUATIONS) > int(state.evaluated_at * AUTO_EVALUATIONS)
        else:
            due = (state.epoch + 1) % self.config.eval_every == 0
        if self.config.max_minutes is None:
            return due
        # Until one has been timed, assume that evaluating an image costs as much as training on it.
        cost = state.longest_evaluation or relative_size * state.seconds * self.steps_per_epoch / state.step
        return due and state.evaluation_seconds + cost <= EVALUATION_SHARE * state.seconds

    def snapshot_due(self, state: TrainState) -> bool:
        """Asked when an epoch's steps are done. As in DETR: before the rate drops, and every 100 epochs."""
        epochs = state.epoch + 1
        before_drop = self.config.schedule == "step" and epochs % self.config.lr_drop == 0
        return before_drop or epochs % SNAPSHOT_EPOCHS == 0
