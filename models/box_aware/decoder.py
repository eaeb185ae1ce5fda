"""The box-aware decoder, which learns from a few hundred images in minutes.

Every token proposes a box, and the best become the queries; each layer refines the last one's box (Deformable DETR).
A query reads the tokens and pixels under its box (as in Sparse R-CNN), and sees the other queries through their
overlaps (Relation-DETR), which is how it learns to drop duplicates.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.structures import ImageBatch, TokenGrid
from ..elements import Element, Head
from ..init import xavier
from ..predictions import ABSENT, Predictions, RawOutput
from .layer import BoxLayer
from .pyramid import Pyramid

PRIOR_LOGIT = -4.6  # One token in a hundred is an object, at first.
REFINEMENT_STEP = 0.25  # A layer's corrections are small beside the box.


class BoxAwareDecoder(nn.Module):
    def __init__(
        self,
        pyramid: Pyramid,
        layers: list[BoxLayer],
        width: int,
        queries: int,
        classes: int,
        anchor_size: float,
        element: Element,
    ) -> None:
        super().__init__()
        self.queries, self.anchor_size, self.element = queries, anchor_size, element
        self.pyramid = pyramid
        self.layers = nn.ModuleList(layers)
        self.describe = xavier(nn.Linear(5, width))
        self.norm = nn.LayerNorm(width)
        # The first head of each kind reads the tokens, and the others one layer each.
        starts = [PRIOR_LOGIT] + [0.0] * len(layers)
        self.class_head = nn.ModuleList(Head(width, classes).start_at(start) for start in starts)
        self.box_head = nn.ModuleList(element.head(width).start_at(0) for _ in starts)

    def anchors(self, grids: Sequence[TokenGrid]) -> Tensor:
        """[4, T] in pixels: a square on each token, larger on coarser grids."""
        anchors = []
        for level, grid in enumerate(grids):
            x, y = torch.meshgrid(*grid.centres(), indexing="xy")
            side = torch.full_like(x, self.anchor_size * 2 ** (level - (len(grids) - 1) / 2))
            anchors.append(torch.stack([x, y, side, side]).flatten(1))
        return torch.cat(anchors, dim=1)

    def forward(self, grids: Sequence[TokenGrid], images: ImageBatch) -> RawOutput:
        grids, detail = self.pyramid(grids)
        pixels = TokenGrid(images.pixels, images.sizes, images.padded, stride=1, origin=0.5)
        tokens = torch.cat([grid.tokens.flatten(1, 2) for grid in grids], dim=1).float()
        anchors, logits = self.anchors(grids), self.class_head[0](tokens)
        shapes = self.element.move(self.element.start(anchors[:, None]), self.box_head[0](tokens).movedim(-1, 0))
        masks = [mask for grid in grids if (mask := grid.valid()) is not None]
        valid = torch.cat(masks, dim=1) if masks else None
        if valid is not None:
            logits = logits.masked_fill(~valid[..., None], ABSENT)
        proposals = Predictions(logits[None], shapes[:, None], valid)

        # A small image has fewer tokens than there are queries. The spare queries are marked absent.
        best, picks = F.pad(logits.detach().amax(-1), (0, self.queries), value=ABSENT).topk(self.queries)
        present, picks = best > ABSENT, picks.clamp(max=tokens.shape[1] - 1)
        x, logits = (each.gather(1, picks[..., None].expand(-1, -1, each.shape[-1])) for each in (tokens, logits))
        shapes = shapes.gather(2, picks.expand(len(shapes), -1, -1))
        logits, homes = logits.masked_fill(~present[..., None], ABSENT), anchors.T[picks]

        all_logits, all_shapes = [], []
        for layer, class_head, box_head in zip(self.layers, self.class_head[1:], self.box_head[1:], strict=True):
            logits, shapes = logits.detach(), shapes.detach()
            score, boxes = logits.amax(-1, keepdim=True), self.element.extent(shapes).movedim(0, -1)
            place = [(boxes[..., :2] - homes[..., :2]) / boxes[..., 2:], (boxes[..., 2:] / self.anchor_size).log()]
            x = x + self.describe(torch.cat([*place, score.clamp(min=-10) / 2 + 1], dim=-1))
            x = layer(x, boxes, score[..., 0], detail, pixels)
            hidden = self.norm(x)
            logits = (logits + class_head(hidden)).masked_fill(~present[..., None], ABSENT)
            shapes = self.element.move(shapes, REFINEMENT_STEP * box_head(hidden).movedim(-1, 0))
            all_logits.append(logits)
            all_shapes.append(shapes)
        layers = Predictions(torch.stack(all_logits), torch.stack(all_shapes, dim=1), present)
        return RawOutput(layers, proposals, images.sizes)
