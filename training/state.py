"""Where a run stands."""

from dataclasses import dataclass, field

STARTING_WEIGHTS = -1


@dataclass(frozen=True)
class TrainState:
    """Plain values, the same on every process, saved in each checkpoint. Only `Trainer` moves a run to a new state.

    A field that an older checkpoint lacks takes its default.
    """

    epoch: int = 0  # The one under way, or the next.
    epoch_step: int = 0  # Steps done in it. Above zero until the epoch is evaluated and logged.
    step: int = 0
    steps_per_epoch: int = 1  # When the state was saved.

    seconds: float = 0.0  # On the main process's clock, over all launches.
    preparation_seconds: float = 0.0  # The part of them that was spent before each launch's first step.
    evaluation_seconds: float = 0.0
    longest_evaluation: float = 0.0
    evaluated_at: float = 0.0  # Progress at the last evaluation.

    sums: dict[str, float] = field(default_factory=dict)  # Of what is logged, over the epoch's good steps.
    good_steps: int = 0  # Those whose loss and gradient were finite.
    bad_steps_in_a_row: int = 0

    best: float | None = None
    best_epoch: int | None = None  # STARTING_WEIGHTS until an epoch beats those that the run was given.
    best_scored_on: str = ""  # A fingerprint of the validation data and settings, where that is known.
    evaluations_since_best: int = 0

    kept_epochs: list[int] = field(default_factory=list)  # Those whose checkpoints `keep_checkpoints` holds on to.
    kept_at: float = 0.0  # Seconds at the last of them.

    def epoch_means(self) -> dict[str, float]:
        return {name: total / self.good_steps for name, total in self.sums.items()}
