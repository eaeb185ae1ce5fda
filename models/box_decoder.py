"""The box-aware decoder, which learns from a few hundred images in minutes.

Every token proposes a box, and the best become the queries; each layer refines the last one's box (Deformable DETR).
Proposals are matched several to an object (H-DETR). A query reads the tokens and pixels under its box (as in Sparse
R-CNN), and sees the other queries through their overlaps (Relation-DETR), which is how it learns to yield to a better.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..util.structures import ImageBatch, TokenGrid
from .box_layer import BoxLayer
from .boxes import box_scale
from .layers import Head, Linear
from .predictions import ABSENT, Predictions, RawOutput
from .pyramid import Pyramid

PROPOSALS_PER_OBJECT = 3
PRIOR_LOGIT = -4.6  # One token in a hundred is an object, at first.
REFINEMENT_STEP = 0.25  # A layer's corrections are small beside the box.
MAX_LOG_GROWTH = 6.0


def move(boxes: Tensor, change: Tensor) -> Tensor:
    """Shifts centre-and-size boxes [..., 4] in units of their size, and scales them on a log scale."""
    (centre, size), (shift, growth) = boxes.split(2, dim=-1), change.split(2, dim=-1)
    return torch.cat([centre + shift * size, size * growth.clamp(-MAX_LOG_GROWTH, MAX_LOG_GROWTH).exp()], dim=-1)


class BoxAwareDecoder(nn.Module):
    def __init__(
        self, pyramid: Pyramid, layers: list[BoxLayer], width: int, queries: int, classes: int, anchor_size: float
    ) -> None:
        super().__init__()
        self.queries, self.anchor_size = queries, anchor_size
        self.pyramid = pyramid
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

    def forward(self, grids: list[TokenGrid], images: ImageBatch) -> RawOutput:
        """Boxes are centre and size in pixels here, and become fractions at the end."""
        grids, detail = self.pyramid(grids)
        pixels = TokenGrid(images.pixels, images.sizes, images.padded, stride=1, origin=0.5)
        tokens = torch.cat([grid.tokens.flatten(1, 2) for grid in grids], dim=1).float()
        anchors, scale = self.anchors(grids), box_scale(images.sizes)[:, None]
        logits, boxes = self.class_head[0](tokens), move(anchors, self.box_head[0](tokens))
        masks = [mask for grid in grids if (mask := grid.valid()) is not None]
        valid = torch.cat(masks, dim=1) if masks else None
        if valid is not None:
            logits = logits.masked_fill(~valid[..., None], ABSENT)
        proposals = Predictions(logits[None], (boxes / scale)[None], valid, PROPOSALS_PER_OBJECT)

        # A small image has fewer tokens than there are queries. The spare queries are marked absent.
        best, picks = F.pad(logits.detach().amax(-1), (0, self.queries), value=ABSENT).topk(self.queries)
        present, picks = best > ABSENT, picks.clamp(max=tokens.shape[1] - 1)
        x, logits, boxes = (
            each.gather(1, picks[..., None].expand(-1, -1, each.shape[-1])) for each in (tokens, logits, boxes)
        )
        logits, homes = logits.masked_fill(~present[..., None], ABSENT), anchors[picks]

        all_logits, all_boxes = [], []
        for layer, class_head, box_head in zip(self.layers, self.class_head[1:], self.box_head[1:], strict=True):
            logits, boxes = logits.detach(), boxes.detach()
            score = logits.amax(-1, keepdim=True)
            shape = [(boxes[..., :2] - homes[..., :2]) / boxes[..., 2:], (boxes[..., 2:] / self.anchor_size).log()]
            x = x + self.describe(torch.cat([*shape, score.clamp(min=-10) / 2 + 1], dim=-1))
            x = layer(x, boxes, score[..., 0], detail, pixels)
            hidden = self.norm(x)
            logits = (logits + class_head(hidden)).masked_fill(~present[..., None], ABSENT)
            boxes = move(boxes, REFINEMENT_STEP * box_head(hidden))
            all_logits.append(logits)
            all_boxes.append(boxes)
        layers = Predictions(torch.stack(all_logits), torch.stack(all_boxes) / scale, present)
        return RawOutput(layers, proposals, images.sizes)
