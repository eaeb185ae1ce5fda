"""Reading the tokens under each box, for training on a CPU.

`grid_sample` wants channels first and gives them first, so most of its time goes to transposing. A bilinear sample is
a weighted sum of four tokens, which `embedding_bag` computes as they lie.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from ...util.structures import TokenGrid
from ..box_aware.reading import BoxReader
from .kernels import linear, on_eager_cpu

TAPS = 4


class _WeightedSums(torch.autograd.Function):
    """Rows [T, D] to sums [n, D], by `places` and `weights` [n, TAPS]."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        ctx.taps = places, weights, len(rows)
        return F.embedding_bag(places, rows.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        places, weights, count = ctx.taps
        starts = np.arange(0, places.numel() + 1, TAPS)
        sums = csr_array((weights.numpy().ravel(), places.numpy().ravel(), starts), shape=(len(places), count))
        return torch.from_numpy(sums.T @ gradient.numpy()), None, None


def _neighbours(places: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For places [...] along one axis, from -1 to 1: the two cells [2, ...] around each, and their weights."""
    places = (places + 1) * (count / 2) - 0.5
    cells = torch.stack([places.floor(), places.floor() + 1])
    return cells.clamp(0, count - 1).int(), (1 - (cells - places).abs()) * ((cells >= 0) & (cells < count))


class FastBoxReader(BoxReader):
    def read_tokens(self, boxes: Tensor, grid: TokenGrid) -> Tensor:
        if not (on_eager_cpu(boxes) and grid.tokens.requires_grad):
            return super().read_tokens(boxes, grid)
        batch, height, width, channels = grid.tokens.shape
        x, y = self.cut_tokens.places(boxes, grid).nan_to_num(-4).movedim(-1, 0).contiguous()  # [B, Q, samples]
        (columns, along_x), (rows, along_y) = _neighbours(x, width), _neighbours(y, height)
        rows = rows + height * torch.arange(batch, dtype=torch.int32)[:, None, None]
        places, weights = (
            each.reshape(TAPS, -1).T.contiguous()
            for each in (rows[:, None] * width + columns, along_y[:, None] * along_x)
        )
        samples = _WeightedSums.apply(grid.tokens.reshape(-1, channels), places, weights)
        matrix = self.from_tokens.weight.unflatten(1, (channels, -1)).mT.flatten(1)  # For samples with channels last.
        return linear(samples.view(*boxes.shape[:2], -1), matrix, self.from_tokens.bias)
