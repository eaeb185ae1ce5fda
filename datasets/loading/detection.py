"""From a detector's settings and tables to its loaders."""

from collections.abc import Sequence

import numpy as np
import torch

from ...settings.config import Config
from ...settings.detr import ViTSettings
from ..keypoints import mirror_order
from ..table import AnnotationTable
from .augment import (
    DETR_MAX_ZOOM,
    MAX_ZOOM,
    Augment,
    DetrAugment,
    FlipAndJitter,
    Mixing,
    MosaicAugment,
    Resize,
    Sometimes,
)
from .cache import DecodedImages
from .features import VIEWS, AlignedMosaic, FeatureRenderer, View
from .loaders import EvalLoader, TrainLoader
from .render import Renderer

CANVAS_STEP = 32  # A mosaic's sides are multiples of the model's stride, or of this.


def _resize(table: AnnotationTable, config: Config) -> Resize:
    assert config.image_size and config.max_size, "auto settings are chosen before loaders are built"
    return Resize(table, config.image_size, config.max_size)


def cached_views(table: AnnotationTable, config: Config) -> list[View]:
    """The views whose tokens from a frozen ViT are cached. Most runs have none."""
    mirrors = config.get("hflip") and mirror_order(table) is not None
    return [view for view in VIEWS if mirrors or not view.flip][: config.get("vit_views") or 0]


def build_augment(table: AnnotationTable, config: Config, views: Sequence[View] = (), patch: int = 0) -> Augment:
    """With cached `views`, whose tokens are `patch` pixels apart, it shows only what can be made from those."""
    base = _resize(table, config)
    mirrors = any(view.flip for view in views) if views else mirror_order(table) is not None
    flip_and_jitter = FlipAndJitter(config.hflip * mirrors, config.jitter, config.jitter_hue, config.jitter_chance)
    mixing = Mixing(config.mosaic or 0, config.stretch, config.blend or 0, config.calm_from or 0, config.crop or 0)
    augment: Augment = base
    if config.augment == "detr":
        augment = DetrAugment(base, flip_and_jitter)
    elif config.augment == "mosaic" and views:
        augment = AlignedMosaic(base, flip_and_jitter, mixing, views, patch, config.of(ViTSettings).vit_aligned)
    elif config.augment == "mosaic":
        augment = MosaicAugment(base, flip_and_jitter, mixing, config.get("out_stride", CANVAS_STEP))
    return augment if config.augment_chance == 1 else Sometimes(augment, base, config.augment_chance)


def _image_cache(table: AnnotationTable, config: Config) -> DecodedImages | None:
    """Where a sample would otherwise decode several files, or a whole photo for one tile."""
    if config.augment != "mosaic" and not config.tile:
        return None
    base = _resize(table, config)
    fitted = np.minimum(base.image_size / table.sizes.min(1), base.max_size / table.sizes.max(1))
    cache = DecodedImages(table, np.minimum(1, fitted * (DETR_MAX_ZOOM if config.augment == "detr" else MAX_ZOOM)))
    if not (cache.fits_in_memory() or (config.tile and cache.fits_on_disk())):
        return None
    cache.store()  # Before workers fork.
    return cache


def train_loader(table: AnnotationTable, config: Config, device: torch.device) -> TrainLoader:
    return TrainLoader(Renderer(table, _image_cache(table, config)), config, device, build_augment(table, config))


def feature_loader(
    table: AnnotationTable, config: Config, device: torch.device, dtype: torch.dtype, patch: int, channels: int
) -> tuple[TrainLoader, FeatureRenderer]:
    """A training loader whose batches also hold a frozen ViT's tokens, and the renderer to fill with them."""
    views = cached_views(table, config)
    renderer = FeatureRenderer(_resize(table, config), _image_cache(table, config), views, patch, channels, dtype)
    return TrainLoader(renderer, config, device, build_augment(table, config, views, patch)), renderer


def eval_loader(table: AnnotationTable, config: Config, device: torch.device) -> EvalLoader:
    return EvalLoader(Renderer(table), config, device, _resize(table, config))
