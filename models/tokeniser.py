"""Image to tokens: normalise, cut into patches, flatten, project."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..util.structures import ImageBatch, TokenGrid, inside
from .init import xavier

# ImageNet's channel statistics, as DETR uses them.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] = MEAN, std: Sequence[float] = STD) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("std", torch.tensor(std), persistent=False)

    def forward(self, images: ImageBatch) -> ImageBatch:
        """Bytes to fp32, with zeros on the padding: just what lies beyond the edge of an image that is alone."""
        pixels = (images.pixels / 255 - self.mean) / self.std
        return replace(images, pixels=pixels * inside(images.sizes, *pixels.shape[1:3])[..., None])


class Unfold(nn.Module):
    """Flattens each kernel x kernel window: pixels into patches here, and tokens into neighbourhoods in LIE-T2T."""

    def __init__(self, kernel: int, stride: int) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride

    def pad(self, grid: Tensor, before: int, rows: int, columns: int) -> Tensor:
        """Pads [B, H, W, C] with zeros, `before` at the top and left, so that exactly rows x columns windows fit."""
        bottom = (rows - 1) * self.stride + self.kernel - before - grid.shape[1]
        right = (columns - 1) * self.stride + self.kernel - before - grid.shape[2]
        return F.pad(grid, (0, 0, before, right, before, bottom))

    def forward(self, grid: Tensor) -> Tensor:
        """[B, H, W, C] to [B, h, w, kernel * kernel * C]."""
        windows = grid.unfold(1, self.kernel, self.stride).unfold(2, self.kernel, self.stride)
        return rearrange(windows, "b h w c i j -> b h w (i j c)")


class PatchTokeniser(nn.Module):
    """An h x w image gives ceil(h / step) x ceil(w / step) tokens, each from the patch centred on its cell."""

    def __init__(self, patch: int, step: int, width: int) -> None:
        super().__init__()
        self.patch, self.step = patch, step
        self.unfold = Unfold(patch, step)
        self.project = xavier(nn.Linear(patch * patch * 3, width))

    def embed(self, pixels: Tensor) -> Tensor:
        """Padded pixels [B, H, W, 3] to tokens [B, h, w, D]."""
        return self.project(self.unfold(pixels))

    def forward(self, images: ImageBatch) -> TokenGrid:
        """`images` are normalised."""
        rows, columns = ((side + self.step - 1) // self.step for side in images.pixels.shape[1:3])
        before = max(0, self.patch - self.step) // 2
        tokens = self.embed(self.unfold.pad(images.pixels, before, rows, columns))
        extents = (images.sizes + self.step - 1) // self.step
        return TokenGrid(tokens, extents, images.padded, self.step, origin=self.patch / 2 - before)
