"""Pixels travel as bytes, and become numbers here, on the device."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..util.structures import ImageBatch, inside

# ImageNet's channel statistics, as DETR uses them.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalise(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float] = MEAN, std: Sequence[float] = STD) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std), persistent=False)

    def forward(self, images: ImageBatch) -> ImageBatch:
        """In fp32, with zeros on the padding: just what lies beyond the edge of an image that is alone."""
        _, height, width, _ = images.pixels.shape
        # Whole rows at a time, because an innermost loop over three channels does not vectorise.
        rows = images.pixels.flatten(2).to(torch.float32, copy=True)
        rows.mul_(self.scale.repeat(width)).add_(self.shift.repeat(width))
        if images.padded:
            sizes = torch.stack([images.sizes[:, 0], 3 * images.sizes[:, 1]], dim=1)
            rows.masked_fill_(~inside(sizes, height, 3 * width), 0)
        return replace(images, pixels=rows.view(images.pixels.shape))
