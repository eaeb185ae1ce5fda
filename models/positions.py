"""Positional encodings. The absolute ones map a grid to [B or 1, h, w, D], over an image's own tokens only."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..util.structures import TokenGrid

TEMPERATURE = 10_000
LEARNED_PLACES = 64


def _indices(grid: TokenGrid) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rows [h, 1] and columns [w], then each image's own height and width [B or 1, 1, 1], all in fp32."""
    row, column = (torch.arange(side, device=grid.tokens.device).float() for side in grid.tokens.shape[1:3])
    height, width = (grid.extents if grid.padded else grid.extents[:1]).float()[:, None, None].unbind(-1)
    return row[:, None], column, height, width


def _side_by_side(first: Tensor, second: Tensor) -> Tensor:
    """Joins the channels of a [B, h, 1, ·] and a [B, 1, w, ·] encoding, in either order."""
    shape = torch.broadcast_shapes(first.shape[:3], second.shape[:3])
    return torch.cat([first.expand(*shape, -1), second.expand(*shape, -1)], dim=-1)


class Sinusoid(nn.Module):
    """[...] to [..., width]: sine and cosine in turn, from one radian a unit down to 1/10,000."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("frequencies", TEMPERATURE ** (-torch.arange(0, width, 2) / width), persistent=False)

    def forward(self, places: Tensor) -> Tensor:
        angles = places[..., None] * self.frequencies
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., : self.width]


class Sine1D(nn.Module):
    """The paper's, read literally: a token's place is its number in reading order."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encode = Sinusoid(width)

    def places(self, grid: TokenGrid) -> Tensor:
        row, column, _, width = _indices(grid)
        return row * width + column

    def forward(self, grid: TokenGrid) -> Tensor:
        return self.encode(self.places(grid))


class Sine2D(nn.Module):
    """DETR's: half the channels for y and half for x, each running to 2π across the image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encode_y, self.encode_x = Sinusoid(width // 2), Sinusoid(width - width // 2)

    def forward(self, grid: TokenGrid) -> Tensor:
        row, column, height, width = _indices(grid)
        y, x = (row + 1) / height * math.tau, (column + 1) / width * math.tau
        return _side_by_side(self.encode_y(y), self.encode_x(x))


class Learned(nn.Module):
    """A table for rows and one for columns, stretched over the image so that a grid of any size fits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.rand(LEARNED_PLACES, width // 2))
        self.columns = nn.Parameter(torch.rand(LEARNED_PLACES, width - width // 2))

    def forward(self, grid: TokenGrid) -> Tensor:
        row, column, height, width = _indices(grid)
        y, x = (row + 0.5) / height, (column + 0.5) / width
        return _side_by_side(self._look_up(self.rows, y), self._look_up(self.columns, x))

    @staticmethod
    def _look_up(table: Tensor, fractions: Tensor) -> Tensor:
        distances = fractions[..., None] * (LEARNED_PLACES - 1) - torch.arange(LEARNED_PLACES, device=table.device)
        return (1 - distances.abs()).clamp(min=0) @ table


class LocalPosition(nn.Module):
    """CSWin's LePE: attention also gives each token its 3 x 3 neighbours' values, weighted by where they lie.

    That is the arithmetic of a depthwise convolution, so it borrows the kernel.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.randn(width, 1, 3, 3) / 3)

    def forward(self, values: Tensor, mask: Tensor | None) -> Tensor:
        """Values [B, h, w, D] to the same shape. `mask` is [B, 1, 1, h * w]."""
        if mask is not None:
            values = values * mask.view(*values.shape[:3], 1).to(values.dtype)
        planes = values.permute(0, 3, 1, 2)
        # Through the view, the gradient has the parameter's own strides. DDP warns of any others.
        weights = self.weights.flatten().view(self.weights.shape)
        return F.conv2d(planes, weights, padding=1, groups=len(self.weights)).permute(0, 2, 3, 1)


POSITIONS: dict[str, type[nn.Module]] = {"sine1d": Sine1D, "sine": Sine2D, "learned": Learned}
