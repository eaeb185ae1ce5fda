"""Passes what the encoder's coarse grids know down to its finer ones, for the box-aware decoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.structures import TokenGrid
from ..init import xavier
from ..transformer import FeedForward


def enlarge(tokens: Tensor, coarse: TokenGrid, fine: TokenGrid, split: int = 1) -> Tensor:
    """Spreads [B, h, w, split * split * D], laid out as `coarse`, over the cells of `fine`, as [B, H, W, D]."""
    ratio, (rows, columns) = coarse.stride // fine.stride // split, fine.tokens.shape[1:3]
    # An unfold without padding leaves fine cells past the last coarse one. They get zeros, in a batch as when alone.
    tokens = F.pad(replace(coarse, tokens=tokens).zero_padded(), (0, 0, 0, 1, 0, 1))
    if split > 1:
        tokens = tokens.unflatten(3, (split, split, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    for axis, count in ((1, rows), (2, columns)):
        places = torch.arange(count, device=tokens.device) // ratio
        tokens = tokens.index_select(axis, places.clamp(max=tokens.shape[axis] - 1))
    return tokens


class Pyramid(nn.Module):
    def __init__(self, widths: Mapping[int, int], levels: int) -> None:
        """`widths` are those of the encoder's grids by stride, finest first. The last `levels` make proposals."""
        super().__init__()
        *finer, width = list(widths.values())[-levels:]
        self.detail_width = list(widths.values())[-levels - 1 :][0]  # Queries read the next finer grid, if any.
        self.lateral = nn.ModuleList(xavier(nn.Linear(each, width)) for each in finer)
        self.mix = nn.ModuleList(xavier(nn.Linear(width, width)) for _ in finer)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in finer)
        self.narrow = xavier(nn.Linear(width, self.detail_width))
        self.detail_norm = nn.LayerNorm(self.detail_width)

    def fuse_level(self, level: int, grid: TokenGrid) -> TokenGrid:
        """`grid` is the sum of a level's own tokens and the coarser level's."""
        return replace(grid, tokens=self.norms[level](grid.tokens + self.mix[level](grid.tokens.relu())))

    def fuse_detail(self, detail: TokenGrid, coarse: TokenGrid) -> Tensor:
        return detail.tokens + enlarge(self.narrow(coarse.tokens), coarse, detail)

    def forward(self, grids: Sequence[TokenGrid]) -> tuple[list[TokenGrid], TokenGrid]:
        """The levels at one width, finest first; and the next finer grid, in fp32 and zero on its padding."""
        grids = list({grid.stride: grid for grid in grids}.values())  # The last at each stride.
        *finer, last = grids[-len(self.lateral) - 1 :]
        levels = [last]
        for level, grid in reversed(list(enumerate(finer))):
            x = self.lateral[level](grid.tokens) + enlarge(levels[0].tokens, levels[0], grid)
            levels.insert(0, self.fuse_level(level, replace(grid, tokens=x)))
        detail = grids[-len(levels) - 1 :][0]
        tokens = self.detail_norm(self.fuse_detail(detail, levels[0]))
        return levels, replace(detail, tokens=replace(detail, tokens=tokens).zero_padded().float())


class DeepPyramid(Pyramid):
    """Encoder layers follow each sum, and a coarse token has something else to say to each fine cell under it.

    A ViT's token knows where in its patch an object ends, which repeating it would lose.
    """

    def __init__(self, widths: Mapping[int, int], levels: int, encoder: Callable[[int], nn.Module]) -> None:
        """`encoder` makes the layers, given their width."""
        super().__init__(widths, levels)
        strides, width, detail_width = list(widths), self.narrow.in_features, self.detail_width
        del self.norms
        self.mix = nn.ModuleList(encoder(width) for _ in self.lateral)
        self.split = strides[-levels:][0] // strides[-levels - 1 :][0]
        self.narrow = xavier(nn.Linear(width, self.split**2 * detail_width))
        self.detail_ffn = nn.Sequential(nn.LayerNorm(detail_width), FeedForward(detail_width, 2 * detail_width, 0))

    def fuse_level(self, level: int, grid: TokenGrid) -> TokenGrid:
        return self.mix[level](grid)

    def fuse_detail(self, detail: TokenGrid, coarse: TokenGrid) -> Tensor:
        x = detail.tokens + enlarge(self.narrow(coarse.tokens), coarse, detail, self.split)
        return x + self.detail_ffn(x)
