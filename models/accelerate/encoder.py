"""The encoder's modules, streamlined. Inside a layer the tokens are the rows of one matrix [B * T, D]."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.structures import ImageBatch, TokenGrid
from ..attention import Attention, PerformerAttention, attention_weights
from ..lie_t2t import LIET2T
from ..positions import Sine2D
from ..tokeniser import Normalise, PatchTokeniser
from ..transformer import with_position


class Folded(nn.Module):
    """x Wᵀ + b, with weights that were worked out from a plain module's."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight.contiguous()), None if bias is None else nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class StreamlinedNormalise(nn.Module):
    """One pass over the colour planes, which the patch projection and the box-aware decoder then both read."""

    def __init__(self, plain: Normalise) -> None:
        super().__init__()
        self.mean, self.variance = nn.Buffer(255 * plain.mean), nn.Buffer((255 * plain.std) ** 2)

    def forward(self, images: ImageBatch) -> ImageBatch:
        planes = F.batch_norm(images.pixels.float().permute(0, 3, 1, 2), self.mean, self.variance)
        return replace(images, pixels=planes.permute(0, 2, 3, 1))


class StreamlinedTokeniser(nn.Module):
    """Unfolding and projecting the patches is the arithmetic of a strided convolution, so it borrows the kernel."""

    def __init__(self, plain: PatchTokeniser) -> None:
        super().__init__()
        self.patch, self.step, self.bias = plain.patch, plain.step, plain.project.bias
        kernel = plain.project.weight.unflatten(1, (plain.patch, plain.patch, 3))
        self.kernel = nn.Buffer(kernel.permute(0, 3, 1, 2).contiguous())

    def forward(self, images: ImageBatch) -> TokenGrid:
        patch, step = self.patch, self.step
        before = max(0, patch - step) // 2
        planes = F.pad(images.pixels.permute(0, 3, 1, 2), (before, patch - 1 - before) * 2)  # Enough for any size.
        tokens = F.conv2d(planes, self.kernel, self.bias, step).permute(0, 2, 3, 1)
        return TokenGrid(tokens, (images.sizes + step - 1) // step, False, step, origin=patch / 2 - before)


class StreamlinedLIET2T(nn.Module):
    def __init__(self, plain: LIET2T) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding, self.w3 = plain.kernel, plain.stride, plain.padding, plain.w3
        self.gate = None
        if plain.gate is not None:
            # One more hidden unit, which is always 1, carries W2's bias. That saves a pass over the unfolded tokens.
            w1, w2 = plain.gate.w1, plain.gate.w2
            first = Folded(F.pad(w1.weight, (0, 0, 0, 1)), F.pad(w1.bias, (0, 1), value=1))
            second = Folded(torch.cat([w2.weight, w2.bias[:, None]], dim=1))
            self.gate = nn.Sequential(first, nn.ReLU(), second, nn.Sigmoid())

    def forward(self, grid: TokenGrid) -> TokenGrid:
        (batch, *sides, channels), kernel, stride = grid.tokens.shape, self.kernel, self.stride
        spare = 2 * self.padding - kernel
        rows, columns = (torch.sym_max(side + spare, 0) // stride + 1 for side in sides)
        tokens = F.pad(grid.tokens, (0, 0, *(self.padding, max(self.padding, kernel - 1 - self.padding)) * 2))

        # Unfold is one copy of whole tokens, by their numbers in reading order.
        width, window = tokens.shape[2], torch.arange(kernel)
        corners = torch.arange(rows)[:, None] * (stride * width) + torch.arange(columns) * stride
        places = corners.reshape(-1, 1) + (window[:, None] * width + window).flatten()
        t = tokens.flatten(1, 2).index_select(1, places.flatten()).reshape(-1, kernel * kernel * channels)

        merged = self.w3(t if self.gate is None else t * self.gate(t))
        extents = (grid.extents + spare).clamp(min=0) // stride + 1
        origin = grid.origin + ((kernel - 1) / 2 - self.padding) * grid.stride
        return TokenGrid(merged.view(batch, rows, columns, -1), extents, False, grid.stride * stride, origin)


class StreamlinedSine2D(nn.Module):
    """The rows' and the columns' encodings are joined by a sum, which broadcasts without knowing their shapes."""

    def __init__(self, plain: Sine2D) -> None:
        super().__init__()
        self.encode_y, self.encode_x = plain.encode_y, plain.encode_x

    def forward(self, grid: TokenGrid) -> Tensor:
        y, x = ((torch.arange(side) + 1) / side * math.tau for side in grid.tokens.shape[1:3])
        rows, columns = self.encode_y(y[None, :, None]), self.encode_x(x)
        return F.pad(rows, (0, self.encode_x.width)) + F.pad(columns, (self.encode_y.width, 0))


class SoftmaxMixing(nn.Module):
    """From the rows that make queries and keys, and the values, to the mixed values. All are [B * T, D]."""

    def __init__(self, plain: Attention) -> None:
        super().__init__()
        self.heads, self.width = plain.heads, plain.out.in_features // plain.heads
        self.query, self.key = plain.query, Folded(plain.key.weight)  # A softmax over the keys ignores their bias.

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, batch: int) -> Tensor:
        projected = self.query(queries), self.key(keys), values
        q, k, v = (each.view(batch, -1, self.heads, self.width).transpose(1, 2) for each in projected)
        return (attention_weights(q, k, None) @ v).transpose(1, 2).reshape(-1, self.heads * self.width)


class StreamlinedAttention(nn.Module):
    """The attention in DETR's decoder, from queries [B, Q, D] to lists or grids of tokens."""

    def __init__(self, plain: Attention) -> None:
        super().__init__()
        self.mix, self.value, self.out = SoftmaxMixing(plain), plain.value, plain.out

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: None = None) -> Tensor:
        rows = [each.reshape(-1, each.shape[-1]) for each in (queries, keys, values)]
        return self.out(self.mix(rows[0], rows[1], self.value(rows[2]), queries.shape[0])).view(queries.shape)


class PerformerMixing(nn.Module):
    """The same for `favor_attention`, with the features folded into the projections.

    The tokens lie along the last axis, so every sum and broadcast runs along memory. Each head's averages are one
    block of a block-diagonal matrix, so the heads are never split apart or joined.
    """

    def __init__(self, plain: PerformerAttention) -> None:
        super().__init__()
        self.heads, width = plain.heads, plain.features.shape[1]
        w, shrink = plain.features * width**-0.25, (4 * width) ** -0.25
        query, query_bias, key_bias = (
            each.view(self.heads, width, -1) for each in (plain.query.weight, plain.query.bias, plain.key.bias)
        )
        # A key is k / shrink + b, so its logits are (w / shrink - 2 shrink b)·k - |k|² + w·b, but for a constant.
        # The last term is the same for every key, and so moves to the queries' side.
        self.to_keys = nn.Buffer(shrink * plain.key.weight)  # [D, D]
        self.features = nn.Buffer(w / shrink - 2 * shrink * key_bias.mT)  # [heads, features, d]
        self.to_query_logits = nn.Buffer((w @ query).flatten(0, 1))  # [heads * features, D]
        self.query_bias = nn.Buffer(w @ (query_bias + key_bias))  # [heads, features, 1]
        self.blocks = nn.Buffer(torch.block_diag(*[torch.ones_like(w)] * self.heads))  # [heads * features, D]

    def forward(self, x: Tensor, _same: Tensor, values: Tensor, batch: int) -> Tensor:
        columns = x.view(batch, -1, x.shape[1]).mT  # [B, D, T]
        one = x[:1].clamp(1, 1)  # OpenVINO leaves a product in fp32 if it can see that the left side is constant.
        k = (one * self.to_keys @ columns).unflatten(1, (self.heads, -1))
        logits = self.features @ k - (k * k).sum(2, keepdim=True)  # [B, heads, features, T]
        weights = logits.softmax(-1)
        log_mass = logits.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
        averages = weights.flatten(1, 2) @ values.view(batch, -1, x.shape[1]) * self.blocks

        logits = (one * self.to_query_logits @ columns).unflatten(1, (self.heads, -1)) + (log_mass + self.query_bias)
        weights = (logits - logits.amax(2, keepdim=True)).exp()  # onnxruntime's Softmax would transpose, and back.
        weights = weights / weights.sum(2, keepdim=True)
        return (weights.flatten(1, 2).mT @ averages).flatten(0, 1)


class StreamlinedEncoderLayer(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        attention = plain.attention
        self.mix = PerformerMixing(attention) if isinstance(attention, PerformerAttention) else SoftmaxMixing(attention)
        self.value, self.local, self.out = attention.value, attention.local, attention.out
        self.ffn, self.norm1, self.norm2, self.pre_norm = plain.ffn, plain.norm1, plain.norm2, plain.pre_norm

    def forward(self, tokens: Tensor, position: Tensor | None, mask: None) -> Tensor:
        shape = tokens.shape

        def rows(grid: Tensor) -> Tensor:
            return grid.reshape(-1, shape[-1])

        def self_attention(x: Tensor) -> Tensor:
            values = self.value(x)
            placed = x if position is None else rows(with_position(x.view(shape), position))
            mixed = self.mix(placed, placed, values, shape[0])
            return self.out(mixed if self.local is None else mixed + rows(self.local(values.view(shape), None)))

        x = rows(tokens)
        if self.pre_norm:
            x = x + self_attention(self.norm1(x))
            return (x + self.ffn(self.norm2(x))).view(shape)
        x = self.norm1(x + self_attention(x))
        return self.norm2(x + self.ffn(x)).view(shape)
