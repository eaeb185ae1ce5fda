"""The settings that the engine reads, whatever it trains. A detector's `Config` and each project's extend them."""

import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from ..util.errors import UserError, some
from .schema import Condition, Section, chosen, conditions_of, names_in, setting, settings_of

AVERAGED = Condition("a run with --ema", lambda config: config.ema)


@dataclass(frozen=True)
class Recipe(Section):
    """Schedule and optimiser."""

    epochs: int | None = setting(500, "passes over the data; auto suits the data's size or fills max_minutes", low=1)
    max_minutes: float | None = setting(None, "fit the whole schedule into this many minutes", low=0.001)
    batch_size: int = setting(4, "images that a process holds at once", low=1)
    effective_batch: int = setting(32, "accumulate gradients up to this many images, over all processes", low=1)
    optimizer: Literal["adamw", "muon", "sgd"] = setting(
        "adamw", "muon updates the hidden matrices, and AdamW the rest; sgd has momentum 0.9"
    )
    lr: float = setting(1e-4, "peak learning rate")
    min_lr: float = setting(0.0, "the schedule never takes the rate below this")
    weight_decay: float = setting(1e-3, "decoupled, except with sgd; with muon, on its matrices only")
    clip_max_norm: float = setting(0.1, "limit on the gradient's norm; 0 for none")
    schedule: Literal["step", "cosine", "linear"] = setting("step", "how the rate falls")
    lr_drop: int = setting(400, "cut the rate tenfold every this many epochs", low=1, only=chosen("schedule", "step"))
    warmup_steps: int = setting(0, "steps over which the rate rises from zero")
    ema: bool = setting(False, "score and save a moving average of the weights")
    ema_decay: float = setting(0.9998, "share of the average that a step keeps", high=1, only=AVERAGED)
    eval_every: int | None = setting(1, "epochs between evaluations; auto is ten times in a run", low=1)
    patience: int = setting(0, "stop after this many evaluations without a new best; 0 for never")
    save_minutes: float = setting(10.0, "minutes between checkpoints inside an epoch")
    keep_checkpoints: int = setting(3, "how many earlier checkpoints to keep, at least save_minutes apart")
    log_every: int = setting(50, "steps between entries in steps.jsonl and the trackers", low=1)
    precision: Literal["auto", "fp32", "bf16"] = setting("auto", "auto is bf16 where the hardware has it natively")
    seed: int = setting(42, "seeds the weights, the order of the data, augmentation and dropout", high=2**32 - 1)


@dataclass(frozen=True)
class Launch(Section):
    """This launch only. Never stored in a checkpoint."""

    output_dir: str = setting("", "where to save; by default a new folder under runs/")
    resume: str = setting("", "checkpoint to continue or evaluate; auto continues the run in output_dir, if any")
    start_epoch: int = setting(0, "epoch of the schedule at which a new run starts")
    device: str = setting("auto", "cuda, cuda:N, mps or cpu; auto takes the first of them that can run the model")
    num_workers: int | None = setting(
        None, "loader processes; auto is none on a CPU, and up to 8 of the job's CPUs on a GPU"
    )
    preflight: bool = setting(False, "train for a minute, print memory, speed and the time to finish, and keep nothing")
    profile: bool = setting(False, "print where a step's time goes, and write trace.json")
    tensorboard: bool = setting(False, "also log to TensorBoard, in the run's folder")
    wandb: bool = setting(False, "also log to Weights & Biases, as its WANDB_ variables say")
    mlflow: bool = setting(False, "also log to MLflow, as its MLFLOW_ variables say")
    world_size: int | None = setting(None, "number of processes; the launcher sets it", low=1)
    dist_url: str = setting("env://", "where the processes meet")


def with_default[T](name: str, default: T) -> T:
    """Declares a setting of `Recipe` again, with the default that suits a task."""
    return field(default=default, metadata=settings_of(Recipe)[name].metadata)


@dataclass(frozen=True)
class RunConfig(Launch, Recipe):
    """All the settings of one run."""

    KIND: ClassVar[str]  # What such a run trains, as its checkpoints say.
    UNSTORED: ClassVar[type] = Launch
    PATHS: ClassVar[tuple[str, ...]] = ()  # The settings that say where the data lies.

    typed: tuple[str, ...] = field(default=(), compare=False)  # The settings that this launch or an earlier one typed.

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Self:
        """From what a checkpoint stores."""
        if unknown := sorted(saved.keys() - names_in(cls)):
            raise UserError(f"The checkpoint has the settings {some(unknown)}, of a newer release. Upgrade wbdetr.")
        return cls(**saved)

    def peak_rate(self, role: str) -> float:
        """For "classes", 0 means that they learn as the rest does."""
        return 0.0 if role == "classes" else self.lr

    def trains_grid_sample(self) -> bool:
        """Whether gradients pass through `grid_sample`, which not every device allows."""
        return False

    def specs(self) -> dict[str, Field[Any]]:
        """The declaration of each setting that such a run has."""
        return settings_of(type(self))

    def reads(self, name: str) -> bool:
        return all(each.holds(self) for each in conditions_of(type(self), name))

    def require_read(self, name: str, prefix: str = "") -> None:
        """A setting that would change nothing is a mistake. `prefix` is how the user wrote it: `--` for a flag."""
        if not self.reads(name):
            raise UserError(f"{prefix}{name} does not apply to this run. It is for {self._needed_by(name)}.")

    def _needed_by(self, name: str) -> str:
        return next(each.text for each in conditions_of(type(self), name) if not each.holds(self))

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.specs() if self.reads(name)}

    def for_processes(self, count: int) -> Self:
        """With the batch sizes that so many processes will use. A `batch_size` that was not typed gives way."""
        if "batch_size" in self.typed:
            return replace(self, effective_batch=max(self.effective_batch, self.batch_size * count))
        stated = self.effective_batch if "effective_batch" in self.typed else max(self.effective_batch, self.batch_size)
        share = max(1, stated // count)
        return replace(self, batch_size=min(self.batch_size, share), effective_batch=max(stated, count))

    def stored(self) -> dict[str, Any]:
        """The settings that describe a run wherever it is launched, as plain values."""
        left_out = names_in(self.UNSTORED)
        return {name: value for name, value in self.values().items() if name not in left_out}

    def portable(self) -> dict[str, Any]:
        """The same, with paths that hold from any working folder."""
        paths = {name: getattr(self, name) for name in self.PATHS}
        return self.stored() | {name: os.path.abspath(os.path.expanduser(path)) for name, path in paths.items() if path}
