"""What surrounds the engine in every training command: what to resume, the processes and the run folder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from . import engine
from .datasets.loading.loaders import EvalLoader
from .settings.resolve import read_settings, refuse_contradictions
from .settings.run import RunConfig
from .settings.schema import architecture_names, settings_of
from .training.run_folder import open_run
from .training.schedule import Schedule
from .training.trainer import Trainer
from .util import distributed
from .util.checkpoint import BEST, LAST, Checkpoint, load_checkpoint, locate
from .util.console import say, warn
from .util.device import explaining_memory, pick_device, pick_dtype
from .util.errors import Interrupted, UserError
from .util.interface import Evaluator, Trainable, TrainLoader
from .util.structures import Category

C = TypeVar("C", bound=RunConfig)


@dataclass(frozen=True)
class Job:
    """A model that is ready to train, and what its checkpoints say of it."""

    title: str
    model: Trainable
    train_loader: TrainLoader
    val_loader: EvalLoader
    evaluator: Evaluator
    classes: list[Category] = field(default_factory=list)
    chosen: list[str] = field(default_factory=list)
    warning: str = ""
    # Work that each launch does first, on every process, such as filling a cache. It counts towards `max_minutes`.
    prepare: Callable[[], None] | None = None


@dataclass(frozen=True)
class Resumed:
    path: Path
    checkpoint: Checkpoint


def find_resumed(given: Mapping[str, Any], open_checkpoint: Callable[[Path], Checkpoint]) -> Resumed | None:
    """The run that the settings ask to continue, if any."""
    if given.get("resume") == "auto":
        if not given.get("output_dir"):
            raise UserError("--resume auto needs --output_dir, where it looks for the run.")
        path = Path(given["output_dir"]).expanduser() / LAST
        if not path.is_file():
            return None
    elif given.get("resume"):
        path = locate(given["resume"], prefer=LAST)
    else:
        return None
    checkpoint = open_checkpoint(path)
    optimizer = given.get("optimizer", checkpoint.config["optimizer"])
    if checkpoint.training is None or optimizer != checkpoint.config["optimizer"]:
        advice = "Start from it with --weights" if checkpoint.kind == "detector" else f"Resume the run's {LAST}"
        raise UserError(f"{path} holds no {optimizer} state to resume. {advice}.")
    return Resumed(path, checkpoint)


def task_settings(schema: type[C], settings: Mapping[str, Any]) -> tuple[C, Resumed | None]:
    """A project's flags, over the YAML file that their `cfg` names, over the settings of the run that they resume."""
    flags = {name: value for name, value in settings.items() if name != "cfg"}
    given = (read_settings(settings["cfg"], schema) if settings.get("cfg") else {}) | flags
    resumed = find_resumed(given, lambda path: load_checkpoint(path, schema.KIND))
    saved = schema.restored(resumed.checkpoint.config).stored() if resumed else {}
    refuse_contradictions(architecture_names(settings_of(schema).values()), given, saved)
    config = schema(**{**saved, **given})
    if not (config.epochs or config.max_minutes):
        raise UserError("--epochs auto needs --max_minutes, or the run would never end.")
    return config, resumed


@contextmanager
def launched(config: RunConfig) -> Iterator[tuple[torch.device, torch.dtype]]:
    """Gives this process's device and precision, and seeds it. The caller's random state is as it was afterwards."""
    device = pick_device(config.device, config.trains_grid_sample())
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        distributed.process_group(device, config.dist_url, config.world_size),
        explaining_memory(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        torch.default_generator.manual_seed(config.seed)
        yield device, pick_dtype(config.precision, device)


def run_job(job: Job, config: RunConfig, device: torch.device, dtype: torch.dtype, resumed: Resumed | None) -> Path:
    """Trains to the end of the schedule, and returns the run's folder. A resumed model has its weights already."""
    schedule = Schedule(config, job.train_loader.steps_per_epoch)
    saved = resumed.checkpoint.training if resumed else None
    state = schedule.starting_state(saved and saved["state"])
    if schedule.finished(state):
        if resumed is None:
            raise UserError(f"--start_epoch {config.start_epoch} leaves none of the {config.epochs} epochs to run.")
        say(f"{resumed.path} is from a finished run. To train on, raise --epochs, --max_minutes or --patience.")
        return resumed.path.parent
    _announce(job, config, device, dtype)
    metrics = resumed.checkpoint.metrics if resumed else {}
    description = Checkpoint({}, config.portable(), job.classes, job.chosen, metrics, kind=config.KIND)
    with open_run(config, description, resumed.path if resumed else None, state.epoch) as run:
        say(f"Resuming {run.path} at step {state.step}." if resumed else f"Saving to {run.path}")
        trainer = Trainer(job.model.to(device), schedule, state, run, device, dtype, saved)
        try:
            with closing(job.train_loader), closing(job.val_loader.workers):
                if job.prepare:
                    trainer.prepare(job.prepare)
                engine.fit(trainer, job.train_loader, job.val_loader, job.evaluator)
        except Interrupted:
            say(f"Stopped and saved. Continue with --resume {run.path / LAST}")
            raise
    if schedule.out_of_patience(trainer.state):
        say(f"Stopped early: no better {job.evaluator.headline} in {config.patience} evaluations.")
    say(job.evaluator.describe(run.description.metrics))
    say(f"Those are the scores of {run.path / LAST}. The best weights are {run.path / BEST}")
    return run.path


def _announce(job: Job, config: RunConfig, device: torch.device, dtype: torch.dtype) -> None:
    size = sum(parameter.numel() for parameter in job.model.parameters())
    place = f"{distributed.world_size()} x {device.type} in {'bf16' if dtype == torch.bfloat16 else 'fp32'}"
    say(f"Model: {job.title}, {size / 1e6:.1f}M parameters, on {place}.")
    limits, loader = {"epochs": config.epochs, "minutes": config.max_minutes}, job.train_loader
    length = " or ".join(f"{limit:g} {unit}" for unit, limit in limits.items() if limit)
    say(f"Schedule: {length}. An epoch is {loader.steps_per_epoch:,} x {loader.step_images} images.")
    if job.warning:
        warn(job.warning)
