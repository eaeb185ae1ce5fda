"""DETR's decoder and heads (Carion et al., 2020)."""

import torch
from torch import Tensor, nn

from ..util.structures import ImageBatch, TokenGrid
from .attention import Attention, key_mask
from .elements import Element
from .layers import FeedForward, Head, Residual, with_position
from .predictions import Predictions, RawOutput


class DecoderLayer(nn.Module):
    """Queries attend to each other, then to the image, then pass an FFN."""

    def __init__(self, width: int, heads: int, ffn_width: int, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = (Attention(width, heads, dropout) for _ in range(2))
        self.ffn = FeedForward(width, ffn_width, dropout)
        self.around_self, self.around_cross, self.around_ffn = (Residual(width, dropout, pre_norm) for _ in range(3))

    def forward(
        self,
        x: Tensor,
        position: Tensor,
        keys: Tensor,
        memory: Tensor,
        memory_mask: Tensor | None,
    ) -> Tensor:
        """Queries [B, Q, D] read `memory` [B, T, D], whose `keys` are the same tokens with their position added."""

        def confer(x: Tensor) -> Tensor:
            placed = with_position(x, position)
            return self.self_attention(placed, placed, x)

        x = self.around_self(x, confer)
        x = self.around_cross(x, lambda x: self.cross_attention(with_position(x, position), keys, memory, memory_mask))
        return self.around_ffn(x, self.ffn)


class DetrDecoder(nn.Module):
    """Learned queries, and one pair of heads that reads every layer."""

    def __init__(self, layers: list[DecoderLayer], width: int, queries: int, classes: int, element: Element) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, width))
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)
        self.class_head = Head(width, classes + 1)  # The last logit means "no object".
        self.box_head = element.head(width, width, width)
        self.element = element

    def forward(self, grids: list[TokenGrid], images: ImageBatch) -> RawOutput:
        grid = grids[-1]
        memory, mask = grid.tokens.flatten(1, 2), key_mask(grid.valid())
        keys = with_position(memory, grid.position)
        # The queries stay in fp32 between layers. They are few, and the boxes are read from them.
        x = self.queries.new_zeros(memory.shape[0], *self.queries.shape)
        states = []
        for layer in self.layers:
            x = layer(x, self.queries, keys, memory, mask)
            states.append(x)
        hidden = self.norm(torch.stack(states))
        shapes = self.element.place(self.box_head(hidden).movedim(-1, 0), images.sizes.flip(1).T[:, None, :, None])
        return RawOutput(Predictions(self.class_head(hidden), shapes), None, images.sizes)
