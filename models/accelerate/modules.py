"""Faster subclasses of the plain modules. Each has its parent's parameters, and is tested against it."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.structures import ImageBatch, TokenGrid, inside
from ..attention import Attention
from ..box_aware.reading import BoxReader
from ..lie_t2t import LIET2T, Gate
from ..positions import Sine1D
from ..tokeniser import Normalise, PatchTokeniser, Unfold
from ..transformer import FeedForward
from . import kernels
from .sampling import FastBoxReader
from .unfold import FastUnfold, in_bands


class FastLinear(nn.Linear):
    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        return kernels.linear(x, self.weight, self.bias, relu)


def _rectified(layer: nn.Module, x: Tensor) -> Tensor:
    """relu(layer(x)), in one kernel where the layer has one."""
    return layer(x, relu=True) if isinstance(layer, FastLinear) else layer(x).relu()


class FastDropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return kernels.dropout(x, self.p * self.training)


class FastAttention(Attention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return kernels.softmax_attention(q, k, v, mask, self.dropout.p * self.training)


class FastFeedForward(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        return kernels.tokenwise(self._fused, x, self.expand.out_features)

    def _fused(self, x: Tensor) -> Tensor:
        if not isinstance(self.activation, nn.ReLU):
            return super().forward(x)
        return self.contract(self.dropout(_rectified(self.expand, x)))


class FastNormalise(Normalise):
    def forward(self, images: ImageBatch) -> ImageBatch:
        _, height, width, _ = images.pixels.shape
        # Whole rows at a time, because an innermost loop over three channels does not vectorise.
        rows = images.pixels.flatten(2).to(torch.float32, copy=True)
        rows.mul_((1 / (255 * self.std)).repeat(width)).sub_((self.mean / self.std).repeat(width))
        if images.padded:
            sizes = torch.stack([images.sizes[:, 0], 3 * images.sizes[:, 1]], dim=1)
            rows.masked_fill_(~inside(sizes, height, 3 * width), 0)
        return replace(images, pixels=rows.view(images.pixels.shape))


class FastTokeniser(PatchTokeniser):
    def forward(self, images: ImageBatch) -> TokenGrid:
        # Cast before the patches repeat each pixel, not after.
        return super().forward(replace(images, pixels=images.pixels.to(kernels.compute_dtype(images.pixels))))

    def embed(self, pixels: Tensor) -> Tensor:
        return in_bands(super().embed, pixels, self.unfold)


class FastGate(Gate):
    def forward(self, t: Tensor) -> Tensor:
        return self.w2(_rectified(self.w1, t)).sigmoid()


class FastLIET2T(LIET2T):
    def forward(self, grid: TokenGrid) -> TokenGrid:
        return super().forward(replace(grid, tokens=grid.tokens.to(kernels.compute_dtype(grid.tokens))))

    def merge(self, tokens: Tensor) -> Tensor:
        return in_bands(super().merge, tokens, self.unfold)


class FastSine1D(Sine1D):
    """Every image reads the start of one table, so its sines are taken once."""

    _table = torch.empty(0)

    def forward(self, grid: TokenGrid) -> Tensor:
        if not kernels.on_eager_cpu(grid.tokens):
            return super().forward(grid)
        places = self.places(grid).long()
        if len(self._table) <= places.max() or self._table.dtype != grid.tokens.dtype:
            with torch.inference_mode(False):
                self._table = self.encode(torch.arange(int(places.max()) + 1)).to(grid.tokens.dtype)
        return F.embedding(places, self._table)


FASTER: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: FastLinear,
    nn.Dropout: FastDropout,
    Attention: FastAttention,
    FeedForward: FastFeedForward,
    Normalise: FastNormalise,
    PatchTokeniser: FastTokeniser,
    Unfold: FastUnfold,
    Gate: FastGate,
    LIET2T: FastLIET2T,
    Sine1D: FastSine1D,
    BoxReader: FastBoxReader,
}
