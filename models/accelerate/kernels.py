"""Faster CPU routes to plain operations. On other devices each is torch's own."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...util.device import CPU_HAS_AMX, CPU_HAS_BF16
from ..attention import attention_weights

PIECE_ELEMENTS = 1 << 21  # The largest intermediate that still stays in the processor's cache.
TAPE_STARTS = 1 << 21
# oneDNN uses AVX-512 wherever there is some. MKL, torch's default for fp32, runs at half speed on AMD's.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def on_eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which matrix products run on the tensor's device just now."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32


def piece_length(x: Tensor, length: int, elements_each: int) -> int:
    """How many of `length` items to work on at once, when each makes an intermediate of `elements_each`."""
    return math.ceil(length / math.ceil(length * elements_each / PIECE_ELEMENTS)) if on_eager_cpu(x) else length


def tokenwise(function: Callable[[Tensor], Tensor], x: Tensor, widest: int) -> Tensor:
    """Applies a function of single tokens to [..., D], in cache-sized pieces. `widest` is its widest layer."""
    if not on_eager_cpu(x) or (tokens := x.numel() // x.shape[-1]) * widest <= PIECE_ELEMENTS:
        return function(x)
    pieces = x.flatten(0, -2).split(piece_length(x, tokens, widest))
    return torch.cat([function(piece) for piece in pieces]).unflatten(0, x.shape[:-1])


def linear(x: Tensor, weight: Tensor, bias: Tensor, relu: bool = False) -> Tensor:
    if on_eager_cpu(x) and HAS_ONEDNN and weight.dtype == compute_dtype(x):
        if weight.dtype == torch.float32:
            return _OneDnnLinear.apply(x, weight, bias, relu)
        if weight.dtype == torch.bfloat16 and CPU_HAS_BF16 and not torch.is_grad_enabled():
            return _onednn(x.to(weight.dtype), weight, bias, relu)
    y = F.linear(x, weight, bias)
    return y.relu_() if relu else y


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
        y = _onednn(x, weight, bias, relu)
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = ctx.saved_tensors
        if rectified is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, rectified, 0)
        rows, inputs = gradient.flatten(0, -2).contiguous(), x.flatten(0, -2).contiguous()
        # oneDNN copies a transposed first operand, so that should be the narrower one.
        to_weight = _onednn(rows.T, inputs.T) if rows.shape[1] <= inputs.shape[1] else _onednn(inputs.T, rows.T).T
        to_x = _onednn(rows, weight.T).view(x.shape) if ctx.needs_input_grad[0] else None
        return to_x, to_weight, rows.sum(0), None


@lru_cache(maxsize=16)
def _mask_tape(rate: float, dtype: torch.dtype, length: int) -> Tensor:
    """Independent draws of 0 or 1 / (1 - rate). A longer tape begins with a shorter one."""
    scale = torch.tensor(1 / (1 - rate), dtype=dtype)
    keep = np.random.default_rng(0).random(length, dtype=np.float32) < 1 / scale.item()  # Unbiased as it is rounded.
    return torch.from_numpy(keep).to(dtype).mul_(scale)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Drawing and keeping masks is slow on a CPU, so a mask is a stretch of one tape, from a random place."""
    if not rate:
        return x
    if not on_eager_cpu(x):
        return F.dropout(x, rate)
    start = int(torch.randint(TAPE_STARTS, ()))  # torch's generator, so seeding and recomputation work as usual.
    tape = _mask_tape(rate, x.dtype, 1 << (TAPE_STARTS + x.numel()).bit_length())
    return x * tape[start : start + x.numel()].view(x.shape)


def softmax_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """The fused CPU kernel has no dropout, and without AMX it is slow in bf16. There the plain formula wins."""
    if q.device.type != "cpu" or not (rate or (q.dtype == torch.bfloat16 and not CPU_HAS_AMX)):
        return F.scaled_dot_product_attention(q, k, v, mask, rate)
    batch, heads, queries, _ = q.shape
    size = piece_length(q, queries, batch * heads * k.shape[2])
    if size == queries:
        return dropout(attention_weights(q, k, mask), rate) @ v
    k, v, parts = k.contiguous(), v.contiguous(), q.split(size, dim=2)
    masks = mask.split(size, dim=2) if mask is not None and mask.shape[2] > 1 else [mask] * len(parts)
    return torch.cat([dropout(attention_weights(a, k, m), rate) @ v for a, m in zip(parts, masks, strict=True)], dim=2)
