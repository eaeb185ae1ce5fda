"""One layer of the box-aware decoder. Boxes are [B, Q, 4], centre and size in pixels; scores are logits [B, Q]."""

import torch
from torch import Tensor, nn

from ...util.structures import TokenGrid
from ..attention import Attention, attention_weights
from ..boxes import compare_boxes
from ..init import xavier
from ..predictions import ABSENT
from ..transformer import FeedForward
from .reading import AffinityReader, BoxReader

RELATIONS = 3
PREFERENCE_GAIN = 16  # Lets small parameters, moving at the usual rate, dominate a softmax.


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
        affinity_samples: int,
        width: int,
        heads: int,
        ffn_width: int,
        dropout: float,
        pre_norm: bool,
    ) -> None:
        super().__init__()
        self.read = BoxReader(width, token_width, token_samples)
        self.affinity = AffinityReader(width, token_width, affinity_samples) if affinity_samples else None
        self.attention = OverlapAttention(width, heads, dropout)
        self.ffn = FeedForward(width, ffn_width, dropout)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def forward(self, x: Tensor, boxes: Tensor, scores: Tensor, tokens: TokenGrid, pixels: TokenGrid) -> Tensor:
        if self.affinity is not None:
            x = x + self.affinity(x, boxes, tokens)
        x, relations = x + self.read(boxes, tokens, pixels), overlaps(boxes, scores)
        if self.pre_norm:
            x = x + self.dropout(self.attention(self.norm1(x), relations, scores))
            return x + self.dropout(self.ffn(self.norm2(x)))
        x = self.norm1(x + self.dropout(self.attention(x, relations, scores)))
        return self.norm2(x + self.dropout(self.ffn(x)))
