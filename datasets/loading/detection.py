"""A detector's data, from its settings to its loaders."""

from dataclasses import replace

import numpy as np
import torch

from ...settings.config import Config
from ...util.errors import UserError, some, suggestion
from ..formats.checking import Dataset
from ..formats.discover import load_dataset
from ..keypoints import mirror_order, with_whole_points
from ..table import AnnotationTable
from .augment import MAX_ZOOM, Augment, DetrAugment, FlipAndJitter, Mixing, MosaicAugment, Resize, Sometimes
from .loaders import EvalLoader, TrainLoader
from .render import Renderer

CANVAS_STEP = 32  # A mosaic's sides are multiples of the model's stride, or of this.
CACHE_BYTES = 1 << 30  # Small datasets are decoded once. Each worker has its own cache.


def load_data(config: Config, keypoints: int, only: str = "") -> Dataset:
    return narrowed(load_dataset(config.coco_path, config.images, only, keypoints), config.classes)


def narrowed(dataset: Dataset, names: str) -> Dataset:
    """The dataset as a detector sees it: every object with its points, and only the named classes, if any are named."""
    known = [category.name for category in dataset.classes]
    wanted = [name.strip(" '[]") for name in names.split(",") if name.strip()]  # A YAML list arrives as its text.
    for name in wanted:
        if name.casefold() not in map(str.casefold, known):
            hint = suggestion(name, known)
            raise UserError(f"--classes names {name}, and {dataset.description} has {some(known, 20)}.{hint}")
    classes = [each for each in dataset.classes if each.name.casefold() in map(str.casefold, wanted)]
    tables = {name: table.relabelled(classes) if wanted else table for name, table in dataset.splits.items()}
    tables = {
        name: with_whole_points(table, f"the {name} split of {dataset.description}") for name, table in tables.items()
    }
    return replace(dataset, classes=classes or dataset.classes, splits=tables)


def _resize(table: AnnotationTable, config: Config) -> Resize:
    assert config.image_size and config.max_size, "auto settings are chosen before loaders are built"
    return Resize(table, config.image_size, config.max_size)


def build_augment(table: AnnotationTable, config: Config) -> Augment:
    base = _resize(table, config)
    hflip = 0 if mirror_order(table) is None else config.hflip
    flip_and_jitter = FlipAndJitter(hflip, config.jitter, config.jitter_hue, config.jitter_chance)
    augment: Augment = DetrAugment(base, flip_and_jitter) if config.augment == "detr" else base
    if config.augment == "mosaic":
        mixing = Mixing(config.mosaic or 0, config.stretch, config.blend or 0, config.calm_from or 0)
        augment = MosaicAugment(base, flip_and_jitter, mixing, config.get("out_stride", CANVAS_STEP))
    return augment if config.augment_chance == 1 else Sometimes(augment, base, config.augment_chance)


def _cache_scales(table: AnnotationTable, config: Config) -> np.ndarray | None:
    """The largest scale at which training shows each image, if they all fit in memory at that."""
    base = _resize(table, config)
    fitted = np.minimum(base.image_size / table.sizes.min(1), base.max_size / table.sizes.max(1))
    scales = np.minimum(1, fitted * MAX_ZOOM)
    fits = 3 * (table.sizes.prod(1) * scales**2).sum() <= CACHE_BYTES
    return scales if fits and config.augment == "mosaic" else None


def train_loader(table: AnnotationTable, config: Config, device: torch.device) -> TrainLoader:
    return TrainLoader(Renderer(table, _cache_scales(table, config)), config, device, build_augment(table, config))


def eval_loader(table: AnnotationTable, config: Config, device: torch.device) -> EvalLoader:
    return EvalLoader(Renderer(table), config, device, _resize(table, config))
