"""Darknet-53 (Redmon and Farhadi, 2018), and its weights in Darknet's own file format."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...util.errors import UserError
from ..tokeniser import Normalise

BLOCKS = (1, 2, 8, 8, 4)  # Residual blocks after each halving.
SLOPE = 0.1
FIRST_GAIN = 0.05  # A block starts near the identity, which lets so deep a net learn from scratch.


class Unit(nn.Sequential):
    """Convolution, BatchNorm and leaky ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        nn.init.xavier_uniform_(convolution.weight)
        super().__init__(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(SLOPE, inplace=True))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow, self.widen = Unit(width, width // 2, 1), Unit(width // 2, width, 3)
        nn.init.constant_(self.widen.get_parameter("1.weight"), FIRST_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.widen(self.narrow(x))


class Darknet53(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.widths = [width * 2 ** (stage + 1) for stage in range(len(BLOCKS))]
        self.stem = Unit(3, width, 3)
        self.stages = nn.ModuleList(
            nn.Sequential(Unit(each // 2, each, 3, stride=2), *(Block(each) for _ in range(blocks)))
            for each, blocks in zip(self.widths, BLOCKS, strict=True)
        )

    def forward(self, planes: Tensor) -> list[Tensor]:
        """RGB from 0 to 1, [B, 3, H, W], to the features at strides 2 to 32."""
        features = [self.stem(planes)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]

    @torch.no_grad()
    def load_darknet_file(self, path: Path) -> None:
        """Takes the first 52 convolutions, so darknet53.conv.74 and a whole yolov3.weights both serve."""
        tensors: list[Tensor] = []
        units: list[Any] = [module for module in self.modules() if isinstance(module, Unit)]
        for convolution, norm, _ in units:
            tensors += [norm.bias, norm.weight, norm.running_mean, norm.running_var, convolution.weight]
        counts = [tensor.numel() for tensor in tensors]
        version = np.fromfile(path, "<i4", count=2).tolist()
        # After three version numbers comes the count of images seen, which grew to eight bytes in version 0.2.
        values = np.fromfile(path, "<f4", count=sum(counts), offset=20 if version >= [0, 2] else 16)
        if len(values) < sum(counts):
            raise UserError(f"{path} holds {len(values):,} weights, and Darknet-53 has {sum(counts):,}.")
        parts = torch.from_numpy(values).split(counts)
        if not np.isfinite(values).all() or any((variance < 0).any() for variance in parts[3::5]):
            raise UserError(f"{path} does not hold Darknet-53's weights in Darknet's format.")
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))


def unit_range() -> Normalise:
    """Darknet's weights expect pixels from 0 to 1."""
    return Normalise((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
