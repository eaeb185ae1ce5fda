"""WB-DETR's encoder: patch tokens, N layers that end in LIE-T2T, and K layers that do not."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..util.structures import ImageBatch, TokenGrid
from .attention import Attention, key_mask
from .kernels import tokenwise
from .layers import FeedForward, Residual, with_position
from .lie_t2t import LIET2T
from .positions import LocalPosition


class EncoderLayer(nn.Module):
    """Self-attention, then an FFN."""

    def __init__(
        self, attention: Attention, local: LocalPosition | None, ffn_width: int, dropout: float, pre_norm: bool
    ) -> None:
        super().__init__()
        width = attention.out.out_features
        self.attention, self.local = attention, local
        self.ffn = FeedForward(width, ffn_width, dropout)
        self.around_attention, self.around_ffn = (Residual(width, dropout, pre_norm) for _ in range(2))

    def forward(self, x: Tensor, position: Tensor | None, mask: Tensor | None, columns: int) -> Tensor:
        """[B, T, D], from a grid with this many columns, to the same."""
        values = self.around_attention.branch_input(x)
        placed = with_position(values, position)
        from_neighbours = None if self.local is None else partial(self.local, mask=mask, columns=columns)
        attended = self.attention(placed, placed, values, mask, from_neighbours)
        return tokenwise(self._finish, self.ffn.expand.out_features, x, attended)

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        return self.around_ffn(self.around_attention.join(x, attended), self.ffn)


class Stage(nn.Module):
    """Layers that share one grid, and so one positional encoding."""

    def __init__(
        self,
        layers: Sequence[EncoderLayer],
        position: nn.Module | None,
        position_in_tokens: bool = False,
        position_in_attention: bool = True,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.position = position if position_in_tokens or position_in_attention else None
        self.position_in_tokens, self.position_in_attention = position_in_tokens, position_in_attention
        self.norm = norm or nn.Identity()

    def forward(self, grid: TokenGrid, recompute: bool = False) -> TokenGrid:
        x, mask = grid.tokens.flatten(1, 2), key_mask(grid.valid())
        position = None if self.position is None else self.position(grid).flatten(1, 2).to(x.dtype)
        if self.position_in_tokens:
            x = with_position(x, position)
        if not self.position_in_attention:
            position = None
        for layer in self.layers:
            inputs = x, position, mask, grid.tokens.shape[2]
            x = checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)
        return replace(grid, tokens=self.norm(x).view(grid.tokens.shape), position=position)


class Encoder(nn.Module):
    """`stem` makes the first grid, and each merge leads from one stage to the next: N merges join N + 1 stages."""

    def __init__(self, stem: nn.Module, stages: Sequence[Stage], merges: Sequence[LIET2T], recompute: bool) -> None:
        super().__init__()
        self.stem, self.stages, self.merges = stem, nn.ModuleList(stages), nn.ModuleList(merges)
        self.recompute = recompute

    def forward(self, images: ImageBatch) -> list[TokenGrid]:
        """The last grid at each stride, finest first."""
        recompute = self.recompute and self.training
        grids = [self.stages[0](self.stem(images), recompute)]
        for merge, stage in zip(self.merges, self.stages[1:], strict=True):
            grid = checkpoint(merge, grids[-1], use_reentrant=False) if recompute else merge(grids[-1])
            if grid.stride == grids[-1].stride:
                grids.pop()
            grids.append(stage(grid, recompute))
        return grids
