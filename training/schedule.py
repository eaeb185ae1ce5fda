"""What follows from a run's state: its rate, and when to evaluate, save and stop."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ..settings.run import RunConfig
from .state import TrainState

EVALUATION_SHARE = 0.1  # of a timed run, at most
AUTO_EVALUATIONS = 10
SNAPSHOT_EPOCHS = 100
SAVING_SHARE = 0.05  # of a run, at most, for the saves at epochs' ends


@dataclass(frozen=True)
class Schedule:
    """A run ends at `epochs` or at `max_minutes`, whichever comes first; its progress follows the nearer."""

    config: RunConfig
    steps_per_epoch: int

    def starting_state(self, saved: dict[str, Any] | None, extended: bool = False) -> TrainState:
        """If steps have changed size, the run keeps its place in the epoch. One `extended` gets its patience back."""
        state = TrainState(**saved) if saved else TrainState(epoch=self.config.start_epoch)
        if extended and self.out_of_patience(state):
            state = replace(state, evaluations_since_best=0)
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
        peak = self.config.peak_rate("other")
        floor = min(1.0, self.config.min_lr / peak) if peak else 0.0
        return max(floor, decay[self.config.schedule]) * self.warmup(state)

    def warmup(self, state: TrainState) -> float:
        """The part of `rate_factor` that rises from 0 to 1."""
        return min(1.0, (state.step + 1) / max(1, self.config.warmup_steps))

    def out_of_patience(self, state: TrainState) -> bool:
        return 0 < self.config.patience <= state.evaluations_since_best

    def epoch_over(self, state: TrainState) -> bool:
        return state.epoch_step >= self.steps_per_epoch or self.progress(state) >= 1

    def finished(self, state: TrainState) -> bool:
        return state.epoch_step == 0 and (self.progress(state) >= 1 or self.out_of_patience(state))

    def why_finished(self, state: TrainState) -> str:
        """Names each limit that the run has reached."""
        config, minutes = self.config, state.seconds / 60
        reached = {
            f"--epochs above {state.epoch}": state.epoch >= (config.epochs or math.inf),
            f"--max_minutes above the {minutes:.3g} used so far": minutes >= (config.max_minutes or math.inf),
            f"--patience above {state.evaluations_since_best}": self.out_of_patience(state),
        }
        return " and ".join(limit for limit, holds in reached.items() if holds)

    def steps_left(self, state: TrainState) -> float:
        """Infinite where only the clock ends the run."""
        return ((self.config.epochs or math.inf) - state.epoch) * self.steps_per_epoch - state.epoch_step

    def seconds_left(self, state: TrainState, step_seconds: float, evaluation_seconds: float) -> float:
        steps, every = self.steps_left(state), self.config.eval_every
        evaluations = steps / self.steps_per_epoch / every if every else AUTO_EVALUATIONS * (1 - self.progress(state))
        by_clock = 60 * (self.config.max_minutes or math.inf) - state.seconds + evaluation_seconds
        return min(by_clock, steps * step_seconds + max(1, evaluations) * evaluation_seconds)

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

    def save_pause(self, save_seconds: float) -> float:
        """The least seconds from one save to that at an epoch's end. Short epochs would spend the run on saving."""
        return min(save_seconds / SAVING_SHARE, 60 * self.config.save_minutes)

    def snapshot_due(self, state: TrainState) -> bool:
        """Asked when an epoch's steps are done. As in DETR: before the rate drops, and every 100 epochs."""
        epochs = state.epoch + 1
        before_drop = self.config.schedule == "step" and epochs % self.config.lr_drop == 0
        return before_drop or epochs % SNAPSHOT_EPOCHS == 0

    def keep_due(self, state: TrainState) -> bool:
        """Asked when an epoch's steps are done: whether its checkpoint joins the last few."""
        apart = state.seconds - state.kept_at >= 60 * self.config.save_minutes
        return bool(self.config.keep_checkpoints) and apart and self.progress(state) < 1

    def epochs_to_keep(self, state: TrainState) -> list[int]:
        """With this one, the last few. Also the last one up to the best, as a divergence may go unseen for longer."""
        epochs = [*state.kept_epochs, state.epoch]
        healthy = [epoch for epoch in epochs if state.best_epoch is not None and epoch <= state.best_epoch]
        return sorted({*healthy[-1:], *epochs[-self.config.keep_checkpoints :]})
