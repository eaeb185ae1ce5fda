"""Training, from settings to a finished run folder."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import engine
from ..datasets.loaders import EvalLoader, TrainLoader
from ..datasets.scoring import describe_metrics
from ..datasets.statistics import choose_settings
from ..datasets.table import AnnotationTable
from ..datasets.tiles import build_evaluator, cut_into_tiles
from ..models.build import build_model
from ..models.detector import Detector
from ..models.weights import locate, open_checkpoint, restore_model, transfer_weights
from ..util import distributed
from ..util.checkpoint import Checkpoint
from ..util.config import Config, Data, InputSize, names_in
from ..util.console import say, warn
from ..util.errors import Interrupted, UserError, some
from ..util.run_folder import BEST, LAST, open_run
from ..util.schedule import Schedule
from ..util.settings import combine
from ..util.training import Training
from .setup import launched, load_data

STEPS_FOR_DETR_DECODER = 50_000  # From scratch. The paper's recipe takes 1.8 million.
GENEROUS_STEPS_A_MINUTE = {"cuda": 600, "mps": 120, "cpu": 120}


def train(from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> Path:
    """Takes checked settings from a YAML file and from flags, and returns the run's folder."""
    given = {**from_file, **flags}
    resume_path = _resume_path(given)
    resumed = open_checkpoint(resume_path) if resume_path else None
    donor = open_checkpoint(given["weights"]) if given.get("weights") and not resumed else None
    config = _from_donor(from_file, flags, donor) if donor else combine(from_file, flags, resumed)
    if resumed and (resumed.training is None or config.optimizer != resumed.config["optimizer"]):
        raise UserError(f"{resume_path} holds no {config.optimizer} state to resume. Start from it with --weights.")

    with launched(config) as (device, dtype):
        dataset = load_data(config)
        train_table, val_table = dataset.split("train", every_image=False), dataset.split("val")
        classes = resumed.classes if resumed else dataset.classes
        if unknown := train_table.names_missing_from(classes):
            raise UserError(f"{resume_path} does not know the classes {some(unknown)}. Start a new run with --weights.")
        evaluator = build_evaluator(val_table, classes, config)
        train_table, val_table = cut_into_tiles(train_table, config.tile), cut_into_tiles(val_table, config.tile)
        config, chosen = _fit_to_data(config, train_table, val_table, resumed)
        model = (restore_model(config, resumed) if resumed else _new_model(config, train_table, donor)).to(device)
        if config.compile:
            model.compile_encoder()

        train_loader = TrainLoader(train_table.relabelled(classes), config, device)
        val_loader = EvalLoader(val_table.relabelled(classes), config, device)
        schedule = Schedule(config, train_loader.steps_per_epoch)
        saved = resumed.training if resumed else None
        state = schedule.starting_state(saved and saved["state"])
        if schedule.finished(state):
            if resume_path is None:
                raise UserError(f"--start_epoch {config.start_epoch} leaves none of the {config.epochs} epochs to run.")
            say(f"{resume_path} is from a finished run. To train on, raise --epochs, --max_minutes or --patience.")
            return resume_path.parent
        _announce(config, model, train_loader, device, dtype, from_scratch=not (resumed or donor))

        description = Checkpoint({}, _portable(config), classes, chosen, resumed.metrics if resumed else {})
        with open_run(config, description, resume_path, state.epoch) as run:
            say(f"Resuming {run.path} at step {state.step}." if resumed else f"Saving to {run.path}")
            training = Training(model, config, train_loader.steps_per_epoch, run, device, dtype, saved)
            try:
                with closing(train_loader.workers), closing(val_loader.workers):
                    engine.fit(training, train_loader, val_loader, evaluator)
            except Interrupted:
                say(f"Stopped and saved. Continue with --resume {run.path / LAST}")
                raise
        say(describe_metrics(run.description.metrics))
        say(f"Those are the scores of {run.path / LAST}. The best weights are {run.path / BEST}")
    return run.path


def _resume_path(given: Mapping[str, Any]) -> Path | None:
    if given.get("resume") != "auto":
        if given.get("resume") and given.get("weights"):
            raise UserError("--resume continues a run and --weights starts a new one: give one, or --resume auto.")
        return locate(given["resume"], prefer=LAST) if given.get("resume") else None
    if not given.get("output_dir"):
        raise UserError("--resume auto needs --output_dir, where it looks for the run.")
    path = Path(given["output_dir"]).expanduser() / LAST
    return path if path.is_file() else None


def _portable(config: Config) -> dict[str, Any]:
    """The settings to store, with paths that hold from any working folder."""
    paths = {name: getattr(config, name) for name in ("coco_path", "images")}
    return config.stored() | {name: os.path.abspath(os.path.expanduser(path)) for name, path in paths.items() if path}


def _from_donor(from_file: Mapping[str, Any], flags: Mapping[str, Any], donor: Checkpoint) -> Config:
    """`--weights` passes on its model and recipe, but nothing that belongs to its data."""
    for name in ("backbone", "decoder"):
        if from_file.get(name, donor.config[name]) != donor.config[name]:
            warn(f"--weights keeps its own model, with {name} {donor.config[name]}. Only the recipe comes from --cfg.")
    left_behind = {*names_in(Data), "max_minutes", "tile"}
    learned_with = "anchor_size" if donor.config["decoder"] == "box_aware" else "num_queries"
    settings = {name: value for name, value in donor.config.items() if name not in left_behind}
    settings |= {name: None for name in donor.chosen if name != learned_with}
    settings |= {name: from_file[name] for name in names_in(InputSize) & from_file.keys()}
    return combine(from_file, flags, replace(donor, config=settings, chosen=[]), free=["num_queries"])


def _fit_to_data(
    config: Config, train: AnnotationTable, val: AnnotationTable, resumed: Checkpoint | None
) -> tuple[Config, list[str]]:
    """Settles the `auto` settings and the number of queries. Also returns the names of those that the data set."""
    if not train.counts().any():
        raise UserError(f"The training images of {config.coco_path} have no boxes to learn from.")
    chosen = choose_settings(config, train)
    if chosen:
        say("Chosen from the data: " + ", ".join(f"{name} {value}" for name, value in chosen.items()) + ".")
    config = replace(config, **chosen)
    crowded = max(train, val, key=lambda table: table.counts().max())
    most, example = int(crowded.counts().max()), crowded.paths[crowded.counts().argmax()]
    if most > (config.num_queries or 0):
        problem = f"{example} holds {most} objects, more than the model's {config.num_queries} queries"
        if resumed:
            raise UserError(f"{problem}. A resumed model cannot grow: start a new run from it with --weights.")
        chosen["num_queries"] = most + most // 4
        config = replace(config, **chosen)
        say(f"{problem}, so it gets {config.num_queries}.")
    return config, sorted({*chosen, *(resumed.chosen if resumed else ())})


def _new_model(config: Config, table: AnnotationTable, donor: Checkpoint | None) -> Detector:
    torch.default_generator.manual_seed(config.seed)
    model = build_model(config, len(table.classes))
    if donor:
        known = table.labels_in(donor.classes).tolist()
        transfer_weights(model, donor, known)
        if new := [category.name for category, label in zip(table.classes, known, strict=True) if label < 0]:
            say(f"The class head starts afresh for {some(new)}.")
    elif config.backbone == "resnet50":
        warn("This ResNet-50 starts from random weights. To fine-tune, add --weights facebook/detr-resnet-50.")
    return model


def _announce(
    config: Config, model: Detector, loader: TrainLoader, device: torch.device, dtype: torch.dtype, from_scratch: bool
) -> None:
    name = "DETR-R50" if config.backbone == "resnet50" else f"WB-DETR({config.N}-{config.K})"
    size = sum(parameter.numel() for parameter in model.parameters())
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    say(f"Model: {name}, {size / 1e6:.1f}M parameters, on {distributed.world_size()} x {device.type} in {precision}.")
    limits = {"epochs": config.epochs, "minutes": config.max_minutes}
    length = " or ".join(f"{limit:g} {unit}" for unit, limit in limits.items() if limit)
    say(f"Schedule: {length}. An epoch is {loader.steps_per_epoch:,} x {loader.step_images} images.")
    by_epochs = loader.steps_per_epoch * (config.epochs or float("inf"))
    steps = min(by_epochs, GENEROUS_STEPS_A_MINUTE[device.type] * (config.max_minutes or float("inf")))
    if from_scratch and config.decoder == "detr" and steps < STEPS_FOR_DETR_DECODER:
        warn(
            f"This run has at most {steps:,.0f} steps. From scratch, the paper's recipe needs hundreds of thousands "
            "before AP leaves 0. For a small dataset or a short run, use --cfg quick."
        )
