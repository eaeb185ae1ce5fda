"""The steps of training that only a pretrained start has: the first weights, and the cache of a ViT's tokens."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..datasets.loading.augment import Resize
from ..datasets.loading.detection import feature_loader
from ..datasets.loading.render import Renderer
from ..datasets.table import AnnotationTable
from ..models.accelerate import freeze
from ..models.pretrained.dinov2 import load_dinov2
from ..models.pretrained.model import WBDETRWithViT
from ..models.pretrained.starter import open_starter
from ..settings.config import Config
from ..settings.detr import ViTSettings
from ..util.checkpoint import Checkpoint
from ..util.device import autocast
from ..util.interface import TrainLoader
from ..util.structures import ImageBatch

SAMPLE_IMAGES, SAMPLE_SIDE = 32, 256
FROM_STARTER = ("anchor_size", "affinity_samples", "pyramid_layers")


def starter_for(config: Config) -> Checkpoint | None:
    """The starter weights that a new WB-DETR is to have, if any."""
    if not (config.reads("vit") and config.get("pretrained")):
        return None
    settings = config.of(ViTSettings)
    return open_starter(settings.pretrained, "quick" if settings.vit == "none" else "accurate")


def suited_to(starter: Checkpoint, config: Config) -> Config:
    """Where they are `auto`: the starter's own parts, and the size of the anchors that its first boxes correct."""
    own = {name: starter.config.get(name) for name in FROM_STARTER if config.is_auto(name)}
    return replace(config, **own)  # type: ignore[arg-type]


def start_vit(model: WBDETRWithViT, config: Config, table: AnnotationTable) -> None:
    """Gives it DINOv2's weights. The statistics of its channels come from the starter, or else from the data."""
    load_dinov2(model.vit, config.of(ViTSettings).vit_weights)
    if not config.get("pretrained"):
        renderer, plan = Renderer(table), Resize(table, SAMPLE_SIDE, SAMPLE_SIDE)
        sample = range(0, len(table), math.ceil(len(table) / SAMPLE_IMAGES))
        model.standardise_on([renderer[[plan(image)]].inputs for image in sample])


def cached_loader(
    model: WBDETRWithViT, config: Config, table: AnnotationTable, device: torch.device, dtype: torch.dtype
) -> tuple[TrainLoader, Callable[[], None]]:
    """A training loader that spares the model its ViT, and the work that must be done before its first step."""
    loader, renderer = feature_loader(table, config, device, dtype, model.vit.tokeniser.patch, model.vit.channels)

    @torch.no_grad()
    def fill() -> None:
        vit = freeze(copy.deepcopy(model.vit), dtype)

        def extract(pixels: Tensor) -> Tensor:
            with autocast(device, dtype):
                return vit(model.normalise(ImageBatch.of([pixels]).to(device)))[0].cpu()

        renderer.fill(extract)

    return loader, fill
