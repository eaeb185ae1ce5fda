"""What surrounds the engine in every training command: what to resume, the processes and the run folder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from . import engine
from .datasets.loading.loaders import EvalLoader
from .settings.resolve import read_settings, refuse_contradictions
from .settings.resume import continuing, describe_changes, earlier_flags, is_longer
from .settings.run import RunConfig
from .settings.schema import architecture_names, settings_of
from .training.averaging import holding
from .training.preflight import preflight
from .training.run_folder import latest_of_branch, open_run
from .training.schedule import Schedule
from .training.state import STARTING_WEIGHTS
from .training.trainer import Trainer
from .util import distributed
from .util.checkpoint import BEST, LAST, Checkpoint, load_checkpoint, locate
from .util.console import say, warn
from .util.device import explaining_memory, pick_device, pick_dtype
from .util.errors import Interrupted, UserError
from .util.interface import Evaluator, Trainable, TrainLoader
from .util.launch import placement
from .util.structures import Category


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
    split: dict[str, list[str]] | None = None  # As in `Checkpoint`.
    # A fingerprint of the validation data and of how it is scored. Without one, each resume scores the best again.
    validation: str = ""
    starts_trained: bool = False  # A new run whose starting weights know the task, and so are the first best.


@dataclass(frozen=True)
class Resumed:
    path: Path
    checkpoint: Checkpoint
    open_checkpoint: Callable[[Path], Checkpoint]  # For the run's other files.
    from_file: Mapping[str, Any]  # What this launch's YAML asks for, where no flag says otherwise.


def find_resumed(
    from_file: Mapping[str, Any], flags: Mapping[str, Any], open_checkpoint: Callable[[Path], Checkpoint]
) -> Resumed | None:
    """The run that the settings ask to continue, if any."""
    given = {**from_file, **flags}
    if given.get("resume") == "auto":
        if not given.get("output_dir"):
            raise UserError("--resume auto needs --output_dir, where it looks for the run.")
        path = Path(given["output_dir"]).expanduser() / LAST
        if not path.is_file():
            return None
    elif not given.get("resume"):
        return None
    elif flags.get("start_epoch"):
        raise UserError("--start_epoch is for a new run. A resumed one goes on from its checkpoint's epoch.")
    else:
        path = locate(given["resume"], prefer=LAST)
        if given.get("output_dir"):
            path = latest_of_branch(path, Path(given["output_dir"]).expanduser())
    checkpoint = open_checkpoint(path)
    optimizer = (flags if "optimizer" in earlier_flags(checkpoint) else given).get("optimizer")
    if checkpoint.training is None or optimizer not in (None, checkpoint.config["optimizer"]):
        advice = "Start from it with --weights" if checkpoint.kind == "detector" else f"Resume the run's {LAST}"
        raise UserError(f"{path} holds no {optimizer or 'optimiser'} state to resume. {advice}.")
    return Resumed(
        path, checkpoint, open_checkpoint, {name: from_file[name] for name in from_file if name not in flags}
    )


def task_settings[C: RunConfig](schema: type[C], settings: Mapping[str, Any]) -> tuple[C, Resumed | None]:
    """A project's flags, over the YAML file that their `cfg` names, over the settings of the run that they resume."""
    flags = {name: value for name, value in settings.items() if name != "cfg"}
    from_file = read_settings(settings["cfg"], schema) if settings.get("cfg") else {}
    resumed = find_resumed(from_file, flags, lambda path: load_checkpoint(path, schema.KIND))
    saved = {}
    if resumed:
        saved = schema.restored(resumed.checkpoint.config).stored()
        from_file, flags = continuing(from_file, flags, resumed.checkpoint)
    refuse_contradictions(architecture_names(settings_of(schema).values()), from_file | flags, saved)
    config = schema(**saved | from_file | flags)
    for name in flags:
        config.require_read(name, "--")
    if not (config.epochs or config.max_minutes):
        raise UserError("--epochs auto needs --max_minutes, or the run would never end.")
    return for_this_launch(config, flags, resumed), resumed


def for_this_launch[C: RunConfig](config: C, flags: Mapping[str, Any], resumed: Resumed | None) -> C:
    """The settings, knowing which of them were typed, with the batch sizes that the launched processes will use."""
    typed = (earlier_flags(resumed.checkpoint) if resumed else set()) | flags.keys()
    stated, place = replace(config, typed=tuple(sorted(typed & config.stored().keys()))), placement()
    used = stated.for_processes(place.size)
    if used.effective_batch > max(stated.effective_batch, stated.batch_size) and place.rank == 0:
        cause = f"--batch_size {used.batch_size} on" if "batch_size" in typed else "One image for each of"
        warn(f"{cause} {place.size} processes makes a step of {used.effective_batch}, not {stated.effective_batch}.")
    return used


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
    extended = bool(resumed and is_longer(config, resumed.checkpoint))
    state = schedule.starting_state(saved and saved["state"], extended)
    if schedule.finished(state):
        if resumed is None:
            raise UserError(f"--start_epoch {config.start_epoch} leaves none of the {config.epochs} epochs to run.")
        say(f"{resumed.path} is from a finished run. To train on, set {schedule.why_finished(state)}.")
        return resumed.path.parent

    _announce(job, config, device, dtype, resumed)
    metrics = resumed.checkpoint.metrics if resumed else {}
    description = Checkpoint({}, config.portable(), job.classes, job.chosen, metrics, kind=config.KIND, split=job.split)
    with (
        open_run(config, description, resumed.path if resumed else None, state) as folder,
        closing(job.train_loader),
        closing(job.val_loader.workers),
    ):
        if not config.preflight:
            say(f"Resuming {folder.path} at step {state.step}." if resumed else f"Saving to {folder.path}")
        trainer = Trainer(job.model.to(device), schedule, state, folder, device, dtype, saved, job.validation)
        if job.prepare:
            trainer.prepare(job.prepare)
        if config.preflight:
            preflight(trainer, job.train_loader, job.val_loader, engine.train_step)
            return folder.path
        _set_score_to_beat(job, trainer, resumed)
        try:
            engine.fit(trainer, job.train_loader, job.val_loader, job.evaluator)
        except Interrupted:
            say(f"Stopped and saved. Continue with --resume {folder.path / LAST}")
            raise
    _conclude(job, trainer)
    return folder.path


def _set_score_to_beat(job: Job, trainer: Trainer, resumed: Resumed | None) -> None:
    """Scores the weights that are the best before this launch's first step, unless their score is known."""
    if resumed and trainer.best_is_stale():
        best = resumed.open_checkpoint(trainer.folder.path / BEST).model if distributed.is_main() else {}
        weights = distributed.from_main(best)
    elif job.starts_trained:
        weights = job.model.weights()
    else:
        return
    with holding(job.model, weights):
        result = engine.evaluate(job.model, job.val_loader, job.evaluator, trainer.device, trainer.dtype)
    trainer.begin_with_best(weights, result.metrics, job.evaluator.headline)


def _conclude(job: Job, trainer: Trainer) -> None:
    state, path, headline = trainer.state, trainer.folder.path, job.evaluator.headline
    if trainer.schedule.out_of_patience(state):
        say(f"Stopped early: no better {headline} in {state.evaluations_since_best} evaluations.")
    say(job.evaluator.describe(trainer.folder.description.metrics))
    say(f"Those are the scores of {path / LAST}. The best weights are {path / BEST}")
    if state.best_epoch == STARTING_WEIGHTS:
        warn(
            f"No evaluation reached the starting weights' {headline} of {100 * (state.best or 0):.1f}, so {BEST} "
            "holds those. Try a lower --lr or a longer run."
        )


def _announce(job: Job, config: RunConfig, device: torch.device, dtype: torch.dtype, resumed: Resumed | None) -> None:
    size = sum(parameter.numel() for parameter in job.model.parameters())
    place = f"{distributed.world_size()} x {device.type} in {'bf16' if dtype == torch.bfloat16 else 'fp32'}"
    say(f"Model: {job.title}, {size / 1e6:.1f}M parameters, on {place}.")
    limits, loader = {"epochs": config.epochs, "minutes": config.max_minutes}, job.train_loader
    length = " or ".join(f"{limit:g} {unit}" for unit, limit in limits.items() if limit)
    say(f"Schedule: {length}. An epoch is {loader.steps_per_epoch:,} x {loader.step_images} images.")
    for line in describe_changes(config, resumed.checkpoint, resumed.from_file) if resumed else ():
        say(line)
    if job.warning:
        warn(job.warning)
