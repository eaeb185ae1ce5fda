"""What follows from a run's state: its rate, and when to evaluate, save and stop."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ..settings.run import RunConfig
from .state import TrainState

EVALUATION_SHARE = 0.1  # of a timed run, at most
AUTO_EVALUATIONS = 10
SNAPSHOT_EPOCHS = 100
LEAST_SAVE_PAUSE, PARAMETERS_A_SECOND = 5.0, 1e6


@dataclass(frozen=True)
class Schedule:
    """A run ends at `epochs` or at `max_minutes`, whichever comes first; its progress follows the nearer."""

    config: RunConfig
    steps_per_epoch: int

    def starting_state(self, saved: dict[str, Any] | None) -> TrainState:
        """If steps have changed size since the save, the run keeps its place in the epoch."""
        state = TrainState(**saved) if saved else TrainState(epoch=self.config.start_epoch)
        epoch_step = math.ceil(state.epoch_step * self.steps_per_epoch / state.steps_per_epoch)
        return replace(state, epoch_step=epoch_step, steps_per_epoch=self.steps_per_epoch)

    def progress(self, state: TrainState, epoch_step: int | None = None) -> float:
        """From 0 to 1: now, or at another step of this epoch."""
        epoch = state.epoch + (state.epoch_step if epoch_step is None else epoch_step) / self.steps_per_epoch
        by_epochs = epoch / (self.config.epochs or math.inf)
        time_to_train = 60 * (self.config.max_minutes or math.inf) - state.preparation_seconds
        by_clock = (state.seconds - state.preparation_seconds) / time_to_train if time_to_train > 0 else 1.0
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
        seconds = state.seconds - state.preparation_seconds
        cost = state.longest_evaluation or relative_size * seconds * self.steps_per_epoch / state.step
        return due and state.evaluation_seconds + cost <= EVALUATION_SHARE * seconds

    def save_pause(self, n_parameters: int) -> float:
        """The least seconds from one save to an epoch's. Short epochs would spend a timed run on saving."""
        return max(LEAST_SAVE_PAUSE, n_parameters / PARAMETERS_A_SECOND) if self.config.max_minutes else 0.0

    def snapshot_due(self, state: TrainState) -> bool:
        """Asked when an epoch's steps are done. As in DETR: before the rate drops, and every 100 epochs."""
        epochs = state.epoch + 1
        before_drop = self.config.schedule == "step" and epochs % self.config.lr_drop == 0
        return before_drop or epochs % SNAPSHOT_EPOCHS == 0
