"""A plugin that `starter.py` trains: a WB-DETR whose tokens learn to foretell a teacher's, while it learns to detect.

The teacher is DINOv2 as `accurate`'s starter projects it. The pupil never reads it, so the weights serve without it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wbdetr.models.box_aware.pyramid import enlarge
from wbdetr.models.elements import Element
from wbdetr.models.parts import Parts
from wbdetr.models.predictions import RawOutput
from wbdetr.models.pretrained.model import WBDETRWithViT
from wbdetr.models.pretrained.starter import open_starter
from wbdetr.models.pretrained.vit import ViT
from wbdetr.models.wbdetr import WBDETR, assemble
from wbdetr.settings.config import Config
from wbdetr.util.interface import Losses
from wbdetr.util.structures import ImageBatch, ImagesWithFeatures, Instances

IMITATION_WEIGHT = 12


class Teacher(ViT):
    def __init__(self, patch: int) -> None:
        super().__init__(patch)
        starter = open_starter("starter", "accurate").model
        self.mean, self.std = starter["vit.mean"].float(), starter["vit.std"].float()
        self.register_buffer("projection", starter["from_vit.weight"].float(), persistent=False)
        self.channels = len(self.projection)

    def forward(self, images: ImageBatch) -> Tensor:
        return F.layer_norm(F.linear(super().forward(images), self.projection), [self.channels])


class Pupil(WBDETRWithViT):
    """It extends the model with a ViT so that training loads DINOv2 for it, and caches its tokens."""

    def __init__(self, teacher: Teacher, width: int, **parts: Any) -> None:
        WBDETR.__init__(self, **parts)
        self.vit = teacher.requires_grad_(False)
        self.guess = nn.Sequential(
            nn.LayerNorm(2 * width), nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, teacher.channels)
        )

    def standardise_on(self, batches: Sequence[Any]) -> None:
        """The teacher has its statistics already."""

    def forward(self, images: ImageBatch) -> RawOutput:
        """In training, `extra` is each image's error [B] in foretelling the teacher."""
        images = self.normalise(images)
        grids = WBDETR.encode(self, images)
        raw: RawOutput = self.decoder(grids, images)
        if not self.training:
            return raw
        wanted = images.features if isinstance(images, ImagesWithFeatures) else self.vit(images)
        fine, last = grids[1], grids[-1]  # The first has the teacher's grid.
        guess = self.guess(torch.cat([fine.tokens, enlarge(last.tokens, last, fine)], dim=-1))
        return raw._replace(extra=(guess.float() - wanted).square().mean((1, 2, 3)))

    def loss(self, raw: RawOutput, targets: Sequence[Instances], totals: Sequence[float] | None = None) -> Losses:
        losses = super().loss(raw, targets, totals)
        if raw.extra is not None:
            losses["loss_imitation"] = IMITATION_WEIGHT * raw.extra.sum() / max((totals or self.count(targets))[0], 1)
        return losses


def build_pupil(config: Config, num_classes: int, element: Element) -> Pupil:
    teacher = Teacher(config.patch_step * config.unfold_stride)
    return Pupil(teacher, config.hidden_dim, **assemble(config, num_classes, element, Parts))


MODELS = {"pupil": build_pupil}
