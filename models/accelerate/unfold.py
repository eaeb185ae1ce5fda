"""Unfold with a fast backward pass, in bands of rows, and in a form that exports."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..tokeniser import Unfold
from .kernels import on_eager_cpu, piece_length


def in_bands(function: Callable[[Tensor], Tensor], grid: Tensor, unfold: Unfold) -> Tensor:
    """function(grid), for one that begins with `unfold`. Where it can, it never holds the whole unfolded grid."""
    if not on_eager_cpu(grid) or grid.requires_grad:
        return function(grid)
    kernel, stride = unfold.kernel, unfold.stride
    rows, columns = ((side - kernel) // stride + 1 for side in grid.shape[1:3])
    band = piece_length(grid, rows, len(grid) * columns * kernel * kernel * grid.shape[3])
    if band == rows:
        return function(grid)
    bands = (grid[:, top * stride : (top + band - 1) * stride + kernel] for top in range(0, rows, band))
    return torch.cat([function(each) for each in bands], dim=1)


class FastUnfold(Unfold):
    def forward(self, grid: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return _Unfold.apply(grid, self) if grid.requires_grad else super().forward(grid)
        places = torch.arange(self.kernel, device=grid.device)  # Export loses track of a strided slice's symbolic size.
        for axis in (2, 1):
            starts = self.stride * torch.arange((grid.shape[axis] - self.kernel) // self.stride + 1, device=grid.device)
            grid = grid[(slice(None),) * axis + (starts[:, None] + places,)]
        return grid.transpose(2, 3).flatten(3)


def _places(shape: torch.Size, kernel: int, stride: int) -> list[tuple[slice, slice, slice]]:
    """For each place in the window, the slice of the grid that it visits."""
    rows, columns = shape[1] - kernel + 1, shape[2] - kernel + 1
    offsets = product(range(kernel), repeat=2)
    return [(slice(None), slice(i, i + rows, stride), slice(j, j + columns, stride)) for i, j in offsets]


class _Unfold(torch.autograd.Function):
    """One copy forward and one strided sum for each place backward, where Tensor.unfold's own backward crawls."""

    @staticmethod
    def forward(ctx: Any, grid: Tensor, unfold: Unfold) -> Tensor:
        ctx.geometry = grid.shape, unfold.kernel, unfold.stride
        return Unfold.forward(unfold, grid)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        shape = ctx.geometry[0]
        total = gradient.new_zeros(shape)
        for place, part in zip(_places(*ctx.geometry), gradient.split(shape[3], dim=-1), strict=True):
            total[place].add_(part)
        return total, None
