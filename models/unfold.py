"""Unfold on channels-last grids: the step that turns pixels into patches, and tokens into neighbourhoods."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .kernels import on_eager_cpu, piece_length


def pad_for_windows(grid: Tensor, kernel: int, stride: int, before: int, rows: int, columns: int) -> Tensor:
    """Pads [B, H, W, C] with zeros, `before` at the top and left, so that exactly rows x columns windows fit."""
    bottom = (rows - 1) * stride + kernel - before - grid.shape[1]
    right = (columns - 1) * stride + kernel - before - grid.shape[2]
    return F.pad(grid, (0, 0, before, right, before, bottom))


def map_windows(function: Callable[[Tensor], Tensor], grid: Tensor, kernel: int, stride: int) -> Tensor:
    """function(unfold(grid)). Where it can, it works in bands of rows, and never holds the whole unfolded grid."""
    if not on_eager_cpu(grid) or grid.requires_grad:
        return function(unfold(grid, kernel, stride))
    rows, columns = ((side - kernel) // stride + 1 for side in grid.shape[1:3])
    band = piece_length(grid, rows, len(grid) * columns * kernel * kernel * grid.shape[3])
    bands = (grid[:, top * stride : (top + band - 1) * stride + kernel] for top in range(0, rows, band))
    return torch.cat([function(unfold(each, kernel, stride)) for each in bands], dim=1)


def unfold(grid: Tensor, kernel: int, stride: int) -> Tensor:
    """[B, H, W, C] to [B, h, w, kernel * kernel * C]: each window's rows, then columns, then channels."""
    if torch.compiler.is_compiling():  # For export, which loses track of a strided slice's symbolic size.
        places = torch.arange(kernel, device=grid.device)
        for axis in (2, 1):
            starts = stride * torch.arange((grid.shape[axis] - kernel) // stride + 1, device=grid.device)
            grid = grid[(slice(None),) * axis + (starts[:, None] + places,)]
        return grid.transpose(2, 3).flatten(3)
    return _Unfold.apply(grid, kernel, stride)


def _places(shape: torch.Size, kernel: int, stride: int) -> list[tuple[slice, slice, slice]]:
    """For each place in the window, the slice of the grid that it visits."""
    rows, columns = shape[1] - kernel + 1, shape[2] - kernel + 1
    offsets = product(range(kernel), repeat=2)
    return [(slice(None), slice(i, i + rows, stride), slice(j, j + columns, stride)) for i, j in offsets]


class _Unfold(torch.autograd.Function):
    """One copy forward and one strided sum for each place backward, where Tensor.unfold's own backward crawls."""

    @staticmethod
    def forward(ctx: Any, grid: Tensor, kernel: int, stride: int) -> Tensor:
        ctx.geometry = grid.shape, kernel, stride
        windows = grid.unfold(1, kernel, stride).unfold(2, kernel, stride)
        return rearrange(windows, "b h w c i j -> b h w (i j c)")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shape = ctx.geometry[0]
        total = gradient.new_zeros(shape)
        for place, part in zip(_places(*ctx.geometry), gradient.split(shape[3], dim=-1), strict=True):
            total[place].add_(part)
        return total, None, None
