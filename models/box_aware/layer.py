"""One layer of the box-aware decoder. Boxes are [B, Q, 4], centre and size in pixels; scores are logits [B, Q]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.structures import TokenGrid
from ..attention import Attention, attention_weights
from ..boxes import compare_boxes
from ..init import xavier
from ..predictions import ABSENT
from ..transformer import FeedForward

PIXEL_SAMPLES = 10  # along each side of a box
TOKEN_SPAN, PIXEL_SPAN = 1.2, 1.5  # box sizes, so that the edges and some of their surroundings are in view
MEAN_COLOUR_KEPT = 0.2  # Edges are faint beside a patch's mean colour, and would be learned late.
RELATIONS = 3
PREFERENCE_GAIN = 16  # Lets small parameters, moving at the usual rate, dominate a softmax.


class BoxPatch(nn.Module):
    """Cuts a patch of side x side samples to fit each box. An object looks the same in it at any size or place."""

    offsets: Tensor  # [samples, 2], in box sizes from the centre

    def __init__(self, side: int, span: float) -> None:
        super().__init__()
        steps = torch.linspace(-span / 2, span / 2, side)
        self.register_buffer("offsets", torch.cartesian_prod(steps, steps), persistent=False)

    def places(self, boxes: Tensor, grid: TokenGrid) -> Tensor:
        """[B, Q, samples, 2]: each sample's x and y, in cells from the centre of the grid's first."""
        pixels = boxes[:, :, None, :2] + self.offsets * (boxes[:, :, None, 2:] + grid.stride)
        return (pixels - grid.origin) / grid.stride

    def forward(self, boxes: Tensor, grid: TokenGrid) -> Tensor:
        """[B, Q, channels, samples], from a grid in fp32 that is zero on its padding."""
        x, y = (self.places(boxes, grid) + 0.5).unbind(-1)
        fractions = torch.stack([x / grid.tokens.shape[2], y / grid.tokens.shape[1]], dim=-1)
        return F.grid_sample(grid.tokens.permute(0, 3, 1, 2), 2 * fractions - 1, align_corners=False).transpose(1, 2)


class BoxReader(nn.Module):
    """What a query sees of the image, in place of cross-attention: the tokens under its box, and the pixels."""

    def __init__(self, width: int, token_width: int, token_samples: int) -> None:
        super().__init__()
        # Three samples lie on the edges and the centre. More reach past the edges, to see if the object goes on.
        self.cut_tokens = BoxPatch(token_samples, 1.0 if token_samples <= 3 else TOKEN_SPAN)
        self.cut_pixels = BoxPatch(PIXEL_SAMPLES, PIXEL_SPAN)
        self.from_tokens = xavier(nn.Linear(token_width * token_samples**2, width))
        self.from_pixels = nn.Sequential(
            xavier(nn.Linear(3 * PIXEL_SAMPLES**2, width)), nn.GELU(), xavier(nn.Linear(width, width))
        )

    def read_tokens(self, boxes: Tensor, grid: TokenGrid) -> Tensor:
        return self.from_tokens(self.cut_tokens(boxes, grid).flatten(2))

    def forward(self, boxes: Tensor, tokens: TokenGrid, pixels: TokenGrid) -> Tensor:
        """[B, Q, D]."""
        patches = self.cut_pixels(boxes, pixels)
        patches = patches - (1 - MEAN_COLOUR_KEPT) * patches.mean(-1, keepdim=True)
        return self.read_tokens(boxes, tokens) + self.from_pixels(2 * patches.flatten(2))


def overlaps(boxes: Tensor, scores: Tensor) -> Tensor:
    """[B, RELATIONS, i, j]: j's IoU with i if j scores higher, the same if lower, and the first times j's score."""
    coordinates = boxes.permute(2, 0, 1).contiguous()
    _, iou, _ = compare_boxes(coordinates[..., None], coordinates[..., None, :])
    lead = ((scores[:, None] - scores[..., None]) * 5).clamp(-1, 1)  # Not a step, or rounding could flip near ties.
    stronger, weaker = iou * lead.relu(), iou * (-lead).relu()
    return torch.stack([stronger, weaker, stronger * scores.sigmoid()[:, None]], dim=1)


class OverlapAttention(nn.Module):
    """Self-attention in which overlaps bias where a query looks, and it is told those of the queries that it saw."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.plain = Attention(width, heads, dropout)
        self.preference = nn.Parameter(torch.eye(RELATIONS)[torch.arange(heads) % RELATIONS])
        self.report = xavier(nn.Linear(heads * RELATIONS, width))

    def weights(self, x: Tensor, relations: Tensor, scores: Tensor) -> Tensor:
        """[B, heads, Q, Q]."""
        bias = (PREFERENCE_GAIN * self.preference @ relations.flatten(2)).unflatten(2, relations.shape[2:])
        bias = bias + torch.where(scores > ABSENT, 0, -torch.inf).to(bias.dtype)[:, None, None]
        return attention_weights(
            self.plain.split_heads(self.plain.query(x)), self.plain.split_heads(self.plain.key(x)), bias
        )

    def forward(self, x: Tensor, relations: Tensor, scores: Tensor) -> Tensor:
        weights = self.plain.dropout(self.weights(x, relations, scores))
        mixed = (weights @ self.plain.split_heads(self.plain.value(x))).transpose(1, 2).flatten(2)
        seen = weights.transpose(1, 2) @ relations.permute(0, 2, 3, 1)  # [B, Q, heads, RELATIONS]
        return self.plain.out(mixed) + self.report(4 * seen.flatten(2))


class BoxLayer(nn.Module):
    """Queries read what lies in their boxes, attend to each other, then pass an FFN."""

    def __init__(
        self,
        token_width: int,
        token_samples: int,
        width: int,
        heads: int,
        ffn_width: int,
        dropout: float,
        pre_norm: bool,
    ) -> None:
        super().__init__()
        self.read = BoxReader(width, token_width, token_samples)
        self.attention = OverlapAttention(width, heads, dropout)
        self.ffn = FeedForward(width, ffn_width, dropout)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def forward(self, x: Tensor, boxes: Tensor, scores: Tensor, tokens: TokenGrid, pixels: TokenGrid) -> Tensor:
        x, relations = x + self.read(boxes, tokens, pixels), overlaps(boxes, scores)
        if self.pre_norm:
            x = x + self.dropout(self.attention(self.norm1(x), relations, scores))
            return x + self.dropout(self.ffn(self.norm2(x)))
        x = self.norm1(x + self.dropout(self.attention(x, relations, scores)))
        return self.norm2(x + self.dropout(self.ffn(x)))
