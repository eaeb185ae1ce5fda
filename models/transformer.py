"""The transformer's layers, and DETR's decoder with its heads (Carion et al., 2020)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..util.structures import ImageBatch, TokenGrid
from .attention import Attention, key_mask
from .elements import Element, Head
from .init import xavier
from .predictions import Predictions, RawOutput


def with_position(x: Tensor, position: Tensor | None) -> Tensor:
    return x if position is None else x + position.to(x.dtype)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float, activation: type[nn.Module] = nn.ReLU) -> None:
        super().__init__()
        self.expand = xavier(nn.Linear(width, hidden))
        self.activation = activation()
        self.dropout = nn.Dropout(dropout)
        self.contract = xavier(nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.dropout(self.activation(self.expand(x))))


class EncoderLayer(nn.Module):
    """Self-attention, then an FFN."""

    def __init__(self, width: int, attention: nn.Module, ffn: nn.Module, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.attention, self.ffn = attention, ffn
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def forward(self, x: Tensor, position: Tensor | None, mask: Tensor | None) -> Tensor:
        """Tokens [B, h, w, D] to the same."""

        def self_attention(x: Tensor) -> Tensor:
            q = k = with_position(x, position)
            return self.attention(q, k, x, mask)

        if self.pre_norm:
            x = x + self.dropout(self_attention(self.norm1(x)))
            return x + self.dropout(self.ffn(self.norm2(x)))
        x = self.norm1(x + self.dropout(self_attention(x)))
        return self.norm2(x + self.dropout(self.ffn(x)))


class Encoder(nn.Module):
    """Layers that share one grid, and so one positional encoding."""

    def __init__(
        self,
        layers: Sequence[EncoderLayer],
        position: nn.Module | None = None,
        position_in_tokens: bool = False,
        position_in_attention: bool = True,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.position = position if position_in_tokens or position_in_attention else None
        self.position_in_tokens, self.position_in_attention = position_in_tokens, position_in_attention
        self.norm = norm or nn.Identity()

    def forward(self, grid: TokenGrid) -> TokenGrid:
        x, mask = grid.tokens, key_mask(grid.valid())
        position = None if self.position is None else self.position(grid).to(x.dtype)
        if self.position_in_tokens:
            x = with_position(x, position)
        if not self.position_in_attention:
            position = None
        for layer in self.layers:
            x = layer(x, position, mask)
        return replace(grid, tokens=self.norm(x), position=position)


class DecoderLayer(nn.Module):
    """Self-attention among the queries, cross-attention to the image, then an FFN."""

    def __init__(self, width: int, heads: int, ffn_width: int, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.self_attention = Attention(width, heads, dropout)
        self.cross_attention = Attention(width, heads, dropout)
        self.ffn = FeedForward(width, ffn_width, dropout)
        self.norm1, self.norm2, self.norm3 = nn.LayerNorm(width), nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def forward(self, x: Tensor, position: Tensor, keys: Tensor, memory: Tensor, mask: Tensor | None) -> Tensor:
        """Queries [B, Q, D] read `memory` [B, h, w, D], whose `keys` are the same tokens with their position."""

        def self_attention(x: Tensor) -> Tensor:
            q = k = with_position(x, position)
            return self.self_attention(q, k, x)

        def cross_attention(x: Tensor) -> Tensor:
            return self.cross_attention(with_position(x, position), keys, memory, mask)

        if self.pre_norm:
            x = x + self.dropout(self_attention(self.norm1(x)))
            x = x + self.dropout(cross_attention(self.norm2(x)))
            return x + self.dropout(self.ffn(self.norm3(x)))
        x = self.norm1(x + self.dropout(self_attention(x)))
        x = self.norm2(x + self.dropout(cross_attention(x)))
        return self.norm3(x + self.dropout(self.ffn(x)))


class Decoder(nn.Module):
    """Learned queries, and one pair of heads that reads every layer."""

    def __init__(self, layers: list[DecoderLayer], width: int, queries: int, classes: int, element: Element) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, width))
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)
        self.class_head = Head(width, classes + 1)  # The last logit means "no object".
        self.box_head = element.head(width, width, width)
        self.element = element

    def forward(self, grids: Sequence[TokenGrid], images: ImageBatch) -> RawOutput:
        """Reads the last of the encoder's grids."""
        grid = grids[-1]
        keys, mask = with_position(grid.tokens, grid.position), key_mask(grid.valid())
        x = self.queries.new_zeros(grid.tokens.shape[0], *self.queries.shape)
        states = []
        for layer in self.layers:
            x = layer(x, self.queries, keys, grid.tokens, mask)
            states.append(x)
        hidden = self.norm(torch.stack(states))  # [L, B, Q, D]
        width_and_height = images.sizes.flip(1).T[:, None, :, None]
        shapes = self.element.place(self.box_head(hidden).movedim(-1, 0), width_and_height)
        return RawOutput(Predictions(self.class_head(hidden), shapes), None, images.sizes)
