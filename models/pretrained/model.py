"""WB-DETR with a pretrained ViT beside it. The ViT knows what things are, and LIE-T2T's finer tokens just where."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...settings.config import Config
from ...settings.detr import TokenEncoderSettings, TransformerSettings, ViTSettings
from ...util.errors import UserError
from ...util.interface import Role
from ...util.structures import ImageBatch, ImagesWithFeatures, TokenGrid
from ..elements import Element
from ..init import xavier
from ..parts import Parts
from ..wbdetr import WBDETR, assemble, grid_plan
from .vit import ViT


class WBDETRWithViT(WBDETR):
    """The ViT's tokens are projected and added to those that leave the first LIE-T2T, whose grid they share."""

    def __init__(self, vit: ViT, width: int, feature_dropout: float, **parts: Any) -> None:
        super().__init__(**parts)
        self.title += " with DINOv2"
        self.vit = vit
        self.vit_dropout = nn.Dropout(feature_dropout)
        self.from_vit = xavier(nn.Linear(vit.channels, width))

    def encode(self, images: ImageBatch) -> list[TokenGrid]:
        features = images.features if isinstance(images, ImagesWithFeatures) else self.vit(images)
        grid, grids = self.tokeniser(images), list[TokenGrid]()
        for layer, merge in zip(self.n_layers, self.merges, strict=True):
            grids.append(layer(grid))
            grid = merge(grids[-1])
            if len(grids) == 1:
                grid = replace(grid, tokens=grid.tokens + self.from_vit(self.vit_dropout(features)))
        return [*grids, self.k_layers(grid)]

    @torch.no_grad()
    def standardise_on(self, batches: Sequence[Any]) -> None:
        """Takes the mean and spread of the ViT's channels from a sample of images, as `ImageBatch`es of one."""
        vit = self.vit
        features = torch.cat([vit(self.normalise(batch)).flatten(0, 2) for batch in batches])
        vit.mean += vit.std * features.mean(0)
        vit.std *= features.std(0, correction=0).clamp(min=1e-2)

    def role_of(self, name: str) -> Role:
        return "vit" if name.startswith("vit.") else super().role_of(name)


def build_with_vit(config: Config, num_classes: int, element: Element, parts: type[Parts] = Parts) -> WBDETRWithViT:
    tokens, settings = config.of(TokenEncoderSettings), config.of(ViTSettings)
    if not tokens.N or tokens.unfold_kernel != 2 * tokens.unfold_padding + 1:
        raise UserError("--vit needs --N 1 or more, and an unfold that is centred: kernel 3 with padding 1, say.")
    widths, strides = grid_plan(tokens, config.of(TransformerSettings).hidden_dim)
    vit = ViT(patch=strides[1]).requires_grad_(False)
    for weights in vit.layers.parameters() if settings.vit_lr else ():
        weights.requires_grad_(weights.ndim == 2)  # The layers' matrices are all that is tuned.
    return WBDETRWithViT(vit, widths[1], settings.vit_dropout or 0, **assemble(config, num_classes, element, parts))
