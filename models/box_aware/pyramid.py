"""Passes what the encoder's coarse grids know down to its finer ones, for the box-aware decoder."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.structures import TokenGrid
from ..init import xavier


def enlarge(tokens: Tensor, coarse: TokenGrid, fine: TokenGrid) -> Tensor:
    """Repeats [B, h, w, D], laid out as `coarse`, over the cells of `fine`."""
    ratio, (rows, columns) = coarse.stride // fine.stride, fine.tokens.shape[1:3]
    # An unfold without padding leaves fine cells past the last coarse one. They get zeros, in a batch as when alone.
    tokens = F.pad(replace(coarse, tokens=tokens).zero_padded(), (0, 0, 0, 1, 0, 1))
    for axis, count in ((1, rows), (2, columns)):
        places = torch.arange(count, device=tokens.device) // ratio
        tokens = tokens.index_select(axis, places.clamp(max=tokens.shape[axis] - 1))
    return tokens


class Pyramid(nn.Module):
    def __init__(self, widths: Sequence[int], levels: int) -> None:
        """`widths` are those of all the encoder's grids, finest first. The last `levels` of them make proposals."""
        super().__init__()
        width, finer = widths[-1], widths[-levels:-1]
        self.lateral = nn.ModuleList(xavier(nn.Linear(each, width)) for each in finer)
        self.mix = nn.ModuleList(xavier(nn.Linear(width, width)) for _ in finer)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in finer)
        self.detail_width = widths[-levels - 1 :][0]  # Of the grid that queries read: the next finer, if there is one.
        self.narrow = xavier(nn.Linear(width, self.detail_width))
        self.detail_norm = nn.LayerNorm(self.detail_width)

    def forward(self, grids: Sequence[TokenGrid]) -> tuple[list[TokenGrid], TokenGrid]:
        """The levels at one width, finest first; and the next finer grid, in fp32 and zero on its padding."""
        grids = list({grid.stride: grid for grid in grids}.values())  # The last at each stride.
        *finer, last = grids[-len(self.lateral) - 1 :]
        levels = [last]
        for grid, lateral, mix, norm in reversed(list(zip(finer, self.lateral, self.mix, self.norms, strict=True))):
            x = lateral(grid.tokens) + enlarge(levels[0].tokens, levels[0], grid)
            levels.insert(0, replace(grid, tokens=norm(x + mix(x.relu()))))
        detail = grids[-len(levels) - 1 :][0]
        tokens = self.detail_norm(detail.tokens + enlarge(self.narrow(levels[0].tokens), levels[0], detail))
        return levels, replace(detail, tokens=replace(detail, tokens=tokens).zero_padded().float())
