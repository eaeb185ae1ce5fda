"""The box-aware decoder, which learns from a few hundred images in minutes.

Every token proposes a box, and the best become the queries; each layer refines the last one's box (Deformable DETR).
Proposals are matched several to an object (H-DETR). Queries see the image through Gaussians around their boxes (SMCA,
Plain-DETR), and each other through their overlaps (Relation-DETR), which is how they learn to drop duplicates.
"""

import os
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..util.structures import TokenGrid
from .box_attention import box_prior, overlaps
from .boxes import box_scale
from .detr_decoder import DecoderLayer
from .layers import Head, Linear
from .predictions import Predictions, RawOutput

PROPOSALS_PER_OBJECT = int(os.environ.get("X_K", 3))
PRIOR_LOGIT = -4.6  # One token in a hundred is an object, at first.
ABSENT = -1e4  # The logit of a candidate on padding: a score of exactly 0.
MAX_LOG_GROWTH = 6.0


def move(boxes: Tensor, change: Tensor) -> Tensor:
    """Shifts centre-and-size boxes [..., 4] in units of their size, and scales them on a log scale."""
    (centre, size), (shift, growth) = boxes.split(2, dim=-1), change.split(2, dim=-1)
    return torch.cat([centre + shift * size, size * growth.clamp(-MAX_LOG_GROWTH, MAX_LOG_GROWTH).exp()], dim=-1)


class Pyramid(nn.Module):
    """Brings the encoder's last grids to one width, and adds each coarser grid to the next finer."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(Linear(width, widths[-1]) for width in widths[:-1])
        self.mix = nn.ModuleList(Linear(widths[-1], widths[-1]) for _ in widths[:-1])
        self.norms = nn.ModuleList(nn.LayerNorm(widths[-1]) for _ in widths[:-1])

    def forward(self, grids: Sequence[TokenGrid]) -> Tensor:
        """[B, T, D]: all levels end to end, finest first."""
        levels = [grids[-1].tokens]
        for level in reversed(range(len(grids) - 1)):
            fine, coarse = grids[level], grids[level + 1]
            ratio = coarse.stride // fine.stride
            batch, rows, columns, _ = fine.tokens.shape
            above = levels[0][:, :, None, :, None].expand(-1, -1, ratio, -1, ratio, -1).flatten(3, 4).flatten(1, 2)
            x = self.lateral[level](fine.tokens) + above[:, :rows, :columns]
            levels.insert(0, self.norms[level](x + self.mix[level](x.relu())))
        return torch.cat([tokens.flatten(1, 2) for tokens in levels], dim=1)


class BoxAwareDecoder(nn.Module):
    def __init__(
        self, layers: list[DecoderLayer], widths: Sequence[int], queries: int, classes: int, anchor_size: float
    ) -> None:
        """`widths` are those of the grids to read, finest first."""
        super().__init__()
        width = widths[-1]
        self.queries, self.anchor_size, self.levels = queries, anchor_size, len(widths)
        self.heads = layers[0].cross_attention.heads
        self.pyramid = Pyramid(widths)
        self.layers = nn.ModuleList(layers)
        self.describe = Linear(5, width)
        self.norm = nn.LayerNorm(width)
        # The first head of each kind reads the tokens, and the others one layer each.
        starts = [PRIOR_LOGIT] + [0.0] * len(layers)
        self.class_head = nn.ModuleList(Head(width, classes).start_at(start) for start in starts)
        self.box_head = nn.ModuleList(Head(width, 4).start_at(0) for _ in starts)

    def anchors(self, grids: Sequence[TokenGrid]) -> Tensor:
        """[T, 4] in pixels: a square on each token, larger on coarser grids."""
        anchors = []
        for level, grid in enumerate(grids):
            x, y = torch.meshgrid(*grid.centres(), indexing="xy")
            side = torch.full_like(x, self.anchor_size * 2 ** (level - (len(grids) - 1) / 2))
            anchors.append(torch.stack([x, y, side, side], dim=-1).flatten(0, 1))
        return torch.cat(anchors)

    def forward(self, grids: list[TokenGrid], image_sizes: Tensor) -> RawOutput:
        grids = grids[-self.levels :]
        memory, anchors = self.pyramid(grids), self.anchors(grids)
        masks = [mask for grid in grids if (mask := grid.valid()) is not None]
        valid = torch.cat(masks, dim=1) if masks else None
        tokens = memory.float()
        dense_logits, dense_boxes = self.class_head[0](tokens), move(anchors, self.box_head[0](tokens))
        if valid is not None:
            dense_logits = dense_logits.masked_fill(~valid[..., None], ABSENT)

        # A small image has fewer tokens than there are queries. The spare queries are marked absent.
        best, picks = F.pad(dense_logits.detach().amax(-1), (0, self.queries), value=ABSENT).topk(self.queries)
        present, picks = best > ABSENT, picks.clamp(max=memory.shape[1] - 1)
        x, logits, boxes = (
            values.gather(1, picks[..., None].expand(-1, -1, values.shape[-1]))
            for values in (tokens, dense_logits.detach(), dense_boxes.detach())
        )
        homes = anchors[picks]
        read = grids[-int(os.environ.get("X_READ", 9)) :]
        memory = memory[:, -sum(g.tokens.shape[1] * g.tokens.shape[2] for g in read) :]
        all_logits, all_boxes = [], []
        for layer, class_head, box_head in zip(self.layers, self.class_head[1:], self.box_head[1:], strict=True):
            logits, boxes = logits.detach(), boxes.detach()
            score = logits.amax(-1, keepdim=True).clamp(min=-10)
            shape = [(boxes[..., :2] - homes[..., :2]) / boxes[..., 2:], (boxes[..., 2:] / self.anchor_size).log()]
            x = x + self.describe(torch.cat([*shape, score / 2 + 1], dim=-1))
            x = layer(x, None, memory, memory, box_prior(boxes, read, self.heads), overlaps(boxes, logits, present))
            hidden = self.norm(x)
            logits = (logits + class_head(hidden)).masked_fill(~present[..., None], ABSENT)
            boxes = move(boxes, box_head(hidden) * float(os.environ.get("X_STEP", 0.25)))
            all_logits.append(logits)
            all_boxes.append(boxes)

        scale = box_scale(image_sizes)[:, None]
        proposals = Predictions(dense_logits[None], (dense_boxes / scale)[None], valid, PROPOSALS_PER_OBJECT)
        layers = Predictions(torch.stack(all_logits), torch.stack(all_boxes) / scale, present)
        return RawOutput(layers, proposals, image_sizes)
