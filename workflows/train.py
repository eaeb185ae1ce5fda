"""Training, from settings to a finished run folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..datasets.loading.detection import eval_loader, load_data, train_loader
from ..datasets.statistics import choose_settings
from ..datasets.table import AnnotationTable
from ..datasets.tiles import cut_into_tiles
from ..models.accelerate import accelerate
from ..models.build import build_element, build_model
from ..models.detector import Detector
from ..models.weights import open_checkpoint, restore_model, transfer_weights
from ..runner import Job, find_resumed, launched, run_job
from ..settings.config import Config
from ..settings.data import Data, InputSize
from ..settings.resolve import combine
from ..settings.schema import names_in
from ..util.checkpoint import Checkpoint
from ..util.console import say, warn
from ..util.errors import UserError, some
from ..util.interface import TrainLoader
from .scoring import build_evaluator

GENEROUS_STEPS_A_MINUTE = {"cuda": 600, "mps": 120, "cpu": 120}


def train(from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> Path:
    """Takes checked settings from a YAML file and from flags, and returns the run's folder."""
    given = {**from_file, **flags}
    if given.get("weights") and given.get("resume", "") not in ("", "auto"):
        raise UserError("--resume continues a run and --weights starts a new one: give one, or --resume auto.")
    resumed = find_resumed(given, open_checkpoint)
    saved = resumed.checkpoint if resumed else None
    source = open_checkpoint(given["weights"]) if given.get("weights") and not resumed else None
    config = _from_source(from_file, flags, source) if source else combine(from_file, flags, saved)

    with launched(config) as (device, dtype):
        if ignored := config.ignored(from_file):
            warn(f"This run does not read {some(ignored, limit=20)} from --cfg.")
        train_table, val_table = _tables(config)
        classes = saved.classes if saved else train_table.classes
        if resumed and (unknown := train_table.names_missing_from(classes)):
            raise UserError(
                f"{resumed.path} does not know the classes {some(unknown)}. Start a new run with --weights."
            )
        evaluator = build_evaluator(val_table, classes, config)
        train_table, val_table = cut_into_tiles(train_table, config.tile), cut_into_tiles(val_table, config.tile)
        config, chosen = _fit_to_data(config, train_table, val_table, saved)
        model = restore_model(config, saved) if saved else _new_model(config, train_table, source)
        accelerate(model.to(device), config)
        train_table = train_table.relabelled(classes)

        def make_loader(settings: Config, first_images: int | None) -> TrainLoader:
            table = train_table.take(np.arange(len(train_table))[:first_images]) if first_images else train_table
            return train_loader(table, settings, device)

        training = model.train_loader(config, make_loader)
        validation = eval_loader(val_table.relabelled(classes), config, device)
        steps = _most_steps(config, training.steps_per_epoch, device)
        warning = "" if saved or source else model.warning_from_scratch(config, steps)
        job = Job(model.title, model, training, validation, evaluator, classes, chosen, warning)
        return run_job(job, config, device, dtype, resumed)


def _tables(config: Config) -> tuple[AnnotationTable, AnnotationTable]:
    """The training split, with `mix` mixed in, and the validation split."""
    keypoints = build_element(config).keypoints
    dataset = load_data(config, keypoints)
    table = dataset.split("train", every_image=False)
    if config.mix:
        other = load_data(replace(config, coco_path=config.mix, images=""), keypoints).split("train", every_image=False)
        if unknown := other.names_missing_from(table.classes):
            raise UserError(f"--mix has the classes {some(unknown)}, which {config.coco_path} lacks. Name them alike.")
        table = table.mixed_with(other, config.mix_share)
    return table, dataset.split("val")


def _from_source(from_file: Mapping[str, Any], flags: Mapping[str, Any], source: Checkpoint) -> Config:
    """`--weights` passes on its model and recipe, but nothing that belongs to its data."""
    for name in sorted({"model", "element", "backbone", "decoder"} & source.config.keys()):
        if from_file.get(name, source.config[name]) != source.config[name]:
            warn(f"--weights keeps its own model, with {name} {source.config[name]}. Only the recipe comes from --cfg.")
    left_behind = {*names_in(Data), "max_minutes", "tile"}
    learned_with = {
        "anchor_size",
        "anchors",
        "point_radius",
        *["num_queries"] * (source.config.get("decoder") == "detr"),
    }
    settings = {name: value for name, value in source.config.items() if name not in left_behind}
    settings |= {name: None for name in source.chosen if name not in learned_with}
    settings |= {name: from_file[name] for name in names_in(InputSize) & from_file.keys()}
    return combine(from_file, flags, replace(source, config=settings, chosen=[]), free=["num_queries"])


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


def _new_model(config: Config, table: AnnotationTable, source: Checkpoint | None) -> Detector:
    model = build_model(config, len(table.classes))
    if source:
        known = table.labels_in(source.classes).tolist()
        transfer_weights(model, source, known)
        if new := [category.name for category, label in zip(table.classes, known, strict=True) if label < 0]:
            say(f"The class head starts afresh for {some(new)}.")
    elif pretrained := config.get("pretrained"):
        model.load_pretrained(pretrained)
    return model


def _most_steps(config: Config, steps_per_epoch: int, device: torch.device) -> float:
    by_epochs = steps_per_epoch * (config.epochs or float("inf"))
    return min(by_epochs, GENEROUS_STEPS_A_MINUTE[device.type] * (config.max_minutes or float("inf")))
