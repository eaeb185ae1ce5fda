"""The steps of training that only a model with a ViT has: its first weights, and the cache of its tokens."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..datasets.loading.augment import Resize
from ..datasets.loading.detection import feature_loader
from ..datasets.loading.render import Renderer
from ..datasets.table import AnnotationTable
from ..models.accelerate import freeze
from ..models.pretrained.dinov2 import load_dinov2
from ..models.pretrained.model import WBDETRWithViT
from ..models.pretrained.starter import load_starter, open_starter
from ..settings.config import Config
from ..settings.detr import ViTSettings
from ..util.device import autocast
from ..util.interface import TrainLoader
from ..util.structures import ImageBatch

SAMPLE_IMAGES, SAMPLE_SIDE = 32, 256


def start_pretrained(model: WBDETRWithViT, config: Config, table: AnnotationTable) -> None:
    """Gives a new model DINOv2's weights, and the starter's if it is to have them."""
    settings = config.of(ViTSettings)
    load_dinov2(model.vit, settings.vit_weights)
    if not settings.pretrained:
        renderer, plan = Renderer(table), Resize(table, SAMPLE_SIDE, SAMPLE_SIDE)
        sample = range(0, len(table), math.ceil(len(table) / SAMPLE_IMAGES))
        model.standardise_on([renderer[[plan(image)]].inputs for image in sample])
        return
    starter = open_starter(settings.pretrained)
    load_starter(model, starter, table.labels_in(starter.classes).tolist(), config.element)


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
