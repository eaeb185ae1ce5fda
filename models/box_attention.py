"""How boxes steer the box-aware decoder's attention. Boxes are [B, Q, 4], centre and size in pixels."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..util.structures import TokenGrid
from .attention import Attention
from .boxes import compare_boxes
from .kernels import compute_dtype
from .layers import Linear

# Where each head looks, in units of the box: x and y from its centre, then the spread along x and y.
VIEWS = (
    (-0.5, 0.0, 0.15, 0.35),
    (0.5, 0.0, 0.15, 0.35),
    (0.0, -0.5, 0.35, 0.15),
    (0.0, 0.5, 0.35, 0.15),
    (0.0, 0.0, 0.3, 0.3),
    (0.0, 0.0, 1.0, 1.0),
)
if os.environ.get("X_VIEWS") == "centre":
    VIEWS = ((0.0, 0.0, 0.25, 0.25), (0.0, 0.0, 0.5, 0.5), (0.0, 0.0, 0.35, 0.35), (0.0, 0.0, 1.0, 1.0))
RELATIONS = 3


def box_prior(boxes: Tensor, grids: Sequence[TokenGrid], heads: int) -> Tensor:
    """A bias for cross-attention, [B, heads, Q, T]: the log of each head's Gaussian, and -inf on padding."""
    views = boxes.new_tensor([VIEWS[head % len(VIEWS)] for head in range(heads)])[:, None]
    centre, size = boxes[:, None].split(2, dim=-1)
    focus, spread = centre + views[..., :2] * size, views[..., 2:] * size  # [B, heads, Q, 2]
    biases = []
    for grid in grids:
        # A Gaussian is a product over x and y, so only the last sum is as large as the grid.
        along = []
        for axis, places in enumerate(grid.centres()):
            bias = -0.5 * ((places - focus[..., axis, None]) / (spread[..., axis, None] + grid.stride / 3)).square()
            if grid.padded:
                beyond = torch.arange(places.shape[0], device=places.device) >= grid.sizes[:, 1 - axis, None]
                bias = bias.masked_fill(beyond[:, None, None], -torch.inf)
            along.append(bias.to(compute_dtype(bias)))
        biases.append((along[0][..., None, :] + along[1][..., None]).flatten(-2))
    return torch.cat(biases, dim=-1)


def overlaps(boxes: Tensor, logits: Tensor, present: Tensor) -> Tensor:
    """[B, 1 + RELATIONS, Q, Q]: whether query j is present, and how it stands to query i."""
    coordinates = boxes.permute(2, 0, 1).contiguous()
    _, iou, _ = compare_boxes(coordinates[..., None], coordinates[..., None, :])
    score = logits.amax(-1)
    # Smooth, so that near ties cannot flip with rounding.
    ahead = ((score[:, None] - score[..., None]) * 20).tanh()
    stronger, weaker = iou * ahead.clamp(min=0), iou * (-ahead).clamp(min=0)
    return torch.stack(
        [present[:, None].expand_as(iou).float(), stronger, weaker, stronger * score.sigmoid()[:, None]], dim=1
    )


class OverlapAttention(Attention):
    """Self-attention whose mask is `overlaps`. They bias where a query looks, and it learns those that it looked at."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.preference = nn.Parameter(torch.eye(RELATIONS)[torch.arange(heads) % RELATIONS])
        self.report = Linear(heads * RELATIONS, width)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        assert mask is not None
        present, relations = mask[:, :1] > 0, mask[:, 1:]
        q, k, v = self.split(self.query(queries)), self.split(self.key(keys)), self.split(self.value(values))
        if os.environ.get("X_NOREL"):
            return self.out(self.attend(q, k, v, present).transpose(1, 2).flatten(2))
        bias = (16 * self.preference @ relations.flatten(2)).unflatten(2, relations.shape[2:])
        weights = (q * q.shape[-1] ** -0.5 @ k.mT + bias).masked_fill(~present, -torch.inf).softmax(-1)
        seen = weights.transpose(1, 2) @ relations.permute(0, 2, 3, 1)  # [B, Q, heads, RELATIONS]
        return self.out((weights @ v).transpose(1, 2).flatten(2)) + self.report(4 * seen.flatten(2))
