"""Training, from settings to a finished run folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..datasets.dataset import Dataset
from ..datasets.formats.discover import on_main, read_dataset
from ..datasets.loading.detection import eval_loader, train_loader
from ..datasets.splits import Earlier, RunData, training_data
from ..datasets.table import AnnotationTable
from ..datasets.tiles import cut_into_tiles
from ..models.accelerate import accelerate
from ..models.build import build_element, build_model
from ..models.detector import Detector
from ..models.pretrained.model import WBDETRWithViT
from ..models.pretrained.starter import load_starter
from ..models.weights import open_checkpoint, restore_model, transfer_weights
from ..runner import Job, Resumed, find_resumed, for_this_launch, launched, run_job
from ..settings.config import Config
from ..settings.resolve import ONLY_FOR_SCORING, combine
from ..settings.resume import continuing
from ..util.checkpoint import Checkpoint
from ..util.console import say, warn
from ..util.errors import UserError, some
from ..util.interface import TrainLoader
from . import pretrained
from .scoring import build_evaluator
from .train_settings import (
    FEWEST_IMAGES_FOR_THE_PAPER,
    SMALL_DATA_PRESET,
    fit_to_data,
    for_new_classes,
    from_source,
    small_data_settings,
)

GENEROUS_STEPS_A_MINUTE = {"cuda": 600, "mps": 120, "cpu": 120}
SCORE_DEPENDS_ON = ("image_size", "max_size", "tile", "max_dets", "match_distance")


@dataclass(frozen=True)
class Start:
    """What a run goes on from: an earlier launch, the source checkpoint of `--weights`, or neither."""

    resumed: Resumed | None
    source: Checkpoint | None
    chosen: list[str]  # The settings that came from the data then, and that it keeps.

    def earlier(self) -> Earlier | None:
        checkpoint = self.resumed.checkpoint if self.resumed else self.source
        if checkpoint is None:
            return None
        return Earlier(checkpoint.split, checkpoint.config.get("coco_path", ""), bool(self.resumed))


def train(from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> Path:
    """Takes checked settings from a YAML file and from flags, and returns the run's folder."""
    given = {**from_file, **flags}
    if given.get("weights") and given.get("resume", "") not in ("", "auto"):
        raise UserError("--resume continues a run and --weights starts a new one: give one, or --resume auto.")
    if given.get("weights") and flags.get("pretrained", "none").lower() not in ("", "none"):
        raise UserError("--weights and --pretrained both name the first weights: give one.")
    if scoring := [f"--{name}" for name in ONLY_FOR_SCORING if name in flags]:
        raise UserError(f"Training does not read {some(scoring)}: that is for --eval. It is scored on the val split.")

    if_small = None
    if resumed := find_resumed(from_file, flags, open_checkpoint):
        from_file, flags = continuing(from_file, flags, resumed.checkpoint)
        config, start = combine(from_file, flags, resumed.checkpoint), Start(resumed, None, resumed.checkpoint.chosen)
    elif given.get("weights"):
        source = open_checkpoint(given["weights"])
        config, chosen = from_source(from_file, flags, source)
        start = Start(None, source, chosen)
    else:
        if_small = None if from_file else small_data_settings(flags)
        config, start = if_small or combine(from_file, flags), Start(None, None, [])

    with launched(config) as (device, dtype):
        _warn_of_unused(from_file, config, start.source)
        config, dataset = _by_size_of_data(if_small, flags) if if_small else (config, None)
        data = training_data(config, build_element(config).keypoints, start.earlier(), dataset)
        if start.source and data.train.names_missing_from(start.source.classes):
            config = for_new_classes(config, from_file, flags)
        job, config = _build_job(for_this_launch(config, flags, resumed), data, start, device, dtype)
        return run_job(job, config, device, dtype, resumed)


def _warn_of_unused(from_file: Mapping[str, Any], config: Config, source: Checkpoint | None) -> None:
    if ignored := config.ignored(from_file) + [name for name in ONLY_FOR_SCORING if name in from_file]:
        warn(f"This run does not read {some(ignored, limit=20)} from --cfg.")
    own = source.config if source else {}
    for name in sorted({"model", "element", "backbone", "decoder", "vit"} & own.keys()):
        if from_file.get(name, own[name]) != own[name]:
            warn(f"--weights keeps its own model, with {name} {own[name]}. Only the recipe comes from --cfg.")


def _by_size_of_data(if_small: Config, flags: Mapping[str, Any]) -> tuple[Config, Dataset]:
    """For a run that names no model: the paper's if the data could train it. Also returns the data that it read."""
    dataset = on_main(lambda: read_dataset(if_small.coco_path, if_small.images))
    images = len(dataset.split("train", every_image=False))
    if images >= FEWEST_IMAGES_FOR_THE_PAPER:
        return combine({}, flags), dataset
    say(
        f"Using --cfg {SMALL_DATA_PRESET}, because {images:,} images are far too few for the paper's recipe. "
        "For the paper's model, give --cfg config.yaml."
    )
    return if_small, dataset


def _build_job(
    config: Config, data: RunData, start: Start, device: torch.device, dtype: torch.dtype
) -> tuple[Job, Config]:
    """Also returns the settings, with those that were `auto` settled."""
    saved = start.resumed.checkpoint if start.resumed else None
    classes = saved.classes if saved else data.train.classes
    if start.resumed and (unknown := data.train.names_missing_from(classes)):
        raise UserError(
            f"{start.resumed.path} does not know the classes {some(unknown)}. Start a new run with --weights."
        )
    train_table, val_table = cut_into_tiles(data.train, config.tile), cut_into_tiles(data.val, config.tile)
    if starter := None if saved or start.source else pretrained.starter_for(config):
        config = pretrained.suited_to(starter, config)
    config, chosen = fit_to_data(config, train_table, val_table, resuming=bool(saved), trained=start.source or starter)
    model = restore_model(config, saved) if saved else _new_model(config, train_table, start.source, starter)
    accelerate(model.to(device), config)
    training, prepare = _train_loader(model, config, train_table.relabelled(classes), device, dtype)
    job = Job(
        model.title,
        model,
        training,
        eval_loader(val_table.relabelled(classes), config, device),
        build_evaluator(data.val, classes, config),
        classes,
        chosen=sorted({*chosen, *start.chosen}),
        prepare=prepare,
        split=data.split,
        validation=" ".join([data.fingerprint, *(str(config.get(name)) for name in SCORE_DEPENDS_ON)]),
        starts_trained=bool(start.source and not data.train.names_missing_from(start.source.classes)),
    )
    if not (saved or start.source or isinstance(model, WBDETRWithViT)):
        steps = _most_steps(config, training.steps_per_epoch, device)
        job = replace(job, warning=model.warning_from_scratch(config, steps))
    return job, config


def _new_model(
    config: Config, table: AnnotationTable, source: Checkpoint | None, starter: Checkpoint | None
) -> Detector:
    model = build_model(config, len(table.classes))
    if source:
        known = table.labels_in(source.classes).tolist()
        transfer_weights(model, source, known)
        if new := [category.name for category, label in zip(table.classes, known, strict=True) if label < 0]:
            say(f"The class head starts afresh for {some(new)}.")
        return model
    if isinstance(model, WBDETRWithViT):
        pretrained.start_vit(model, config, table)
    if starter:
        load_starter(model, starter, table.labels_in(starter.classes).tolist(), config.element)
    elif name := config.get("pretrained"):
        model.load_pretrained(name)
    return model


def _train_loader(
    model: Detector, config: Config, table: AnnotationTable, device: torch.device, dtype: torch.dtype
) -> tuple[TrainLoader, Callable[[], None] | None]:
    """Also returns the work, if any, that must be done before its first step."""
    if isinstance(model, WBDETRWithViT) and config.get("vit_views"):
        return pretrained.cached_loader(model, config, table, device, dtype)

    def make_loader(settings: Config, first_images: int | None) -> TrainLoader:
        part = table.take(np.arange(len(table))[:first_images]) if first_images else table
        return train_loader(part, settings, device)

    return model.train_loader(config, make_loader), None


def _most_steps(config: Config, steps_per_epoch: int, device: torch.device) -> float:
    by_epochs = steps_per_epoch * (config.epochs or float("inf"))
    return min(by_epochs, GENEROUS_STEPS_A_MINUTE[device.type] * (config.max_minutes or float("inf")))
