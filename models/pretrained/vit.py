"""A ViT with DINOv2-S's shape (Oquab et al., 2023), made of our own tokeniser and encoder layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.device import full_precision
from ...util.structures import ImageBatch, TokenGrid
from ..attention import Attention, key_mask
from ..tokeniser import PatchTokeniser
from ..transformer import EncoderLayer, FeedForward

WIDTH, HEADS, DEPTH, TABLE_SIDE, NORM_EPSILON = 384, 6, 12, 37, 1e-6
READ_BLOCKS = (6, 9, 12)  # Counted from 1. Earlier blocks know more of edges, and later ones of objects.
CUBIC = -0.75  # The parameter of torch's bicubic kernel.


def bicubic_weights(places: int, extent: Tensor) -> Tensor:
    """[B, places, TABLE_SIDE]: stretches a table over each `extent` [B]. Past its edge, the edge repeats."""
    rows = torch.arange(-2, TABLE_SIDE + 2, device=extent.device)
    source = (torch.arange(places, device=extent.device) + 0.5) * TABLE_SIDE / extent[:, None] - 0.5
    x = (source[..., None] - rows).abs().clamp(max=2)
    weights = torch.where(x <= 1, ((CUBIC + 2) * x - (CUBIC + 3)) * x * x + 1, CUBIC * (((x - 5) * x + 8) * x - 4))
    return weights @ torch.eye(TABLE_SIDE, device=extent.device)[rows.clamp(0, TABLE_SIDE - 1)]


class ViT(nn.Module):
    """Gives the tokens of `READ_BLOCKS` side by side, each channel standardised."""

    mean: Tensor
    std: Tensor

    def __init__(self, patch: int) -> None:
        super().__init__()
        self.tokeniser = PatchTokeniser(patch, patch, WIDTH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.zeros(WIDTH, TABLE_SIDE, TABLE_SIDE))
        self.layers = nn.ModuleList(
            EncoderLayer(WIDTH, Attention(WIDTH, HEADS), FeedForward(WIDTH, 4 * WIDTH, 0, nn.GELU), 0, pre_norm=True)
            for _ in range(DEPTH)
        )
        for module in self.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = NORM_EPSILON
        self.channels = len(READ_BLOCKS) * WIDTH
        self.register_buffer("mean", torch.zeros(self.channels))
        self.register_buffer("std", torch.ones(self.channels))

    def position(self, grid: TokenGrid) -> Tensor:
        """[B or 1, h, w, D]: the learned table, stretched over each image's own tokens."""
        extents = grid.extents if grid.padded else grid.extents[:1]
        with full_precision(extents):
            rows, columns = (bicubic_weights(grid.tokens.shape[1 + axis], extents[:, axis]) for axis in (0, 1))
            return torch.einsum("bwx,bhxd->bhwd", columns, torch.einsum("bhy,dyx->bhxd", rows, self.positions))

    def forward(self, images: ImageBatch) -> Tensor:
        """Normalised images to [B, ceil(H / patch), ceil(W / patch), channels]."""
        grid = self.tokeniser(images)
        x, valid = (grid.tokens + self.position(grid)).flatten(1, 2), grid.valid()
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], dim=1)
        mask = key_mask(None if valid is None else F.pad(valid, (1, 0), value=True))
        read = []
        for block, layer in enumerate(self.layers, 1):
            x = layer(x, None, mask)
            if block in READ_BLOCKS:
                read.append(F.layer_norm(x[:, 1:], [WIDTH], eps=NORM_EPSILON))
        return ((torch.cat(read, dim=-1) - self.mean) / self.std).unflatten(1, grid.tokens.shape[1:3])
