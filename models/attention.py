"""Multi-head attention: exact, and the Performer's linear-time estimate of it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..util.device import full_precision
from .kernels import softmax_attention
from .layers import Linear


class Attention(nn.Module):
    """Softmax attention. Subclasses change `attend` and keep the projections."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query, self.key, self.value, self.out = (Linear(width, width) for _ in range(4))
        for projection in (self.query, self.key, self.value):
            # DETR draws these as one matrix of three times the height.
            nn.init.xavier_uniform_(projection.weight, gain=0.5**0.5)

    def split(self, x: Tensor) -> Tensor:
        """[B, T, D] to [B, heads, T, D / heads]."""
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
        from_neighbours: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """[B, Q, D] attends to [B, T, D]. `mask` fits [B, heads, Q, T], and is true where that is allowed."""
        q, k, v = self.query(queries), self.key(keys), self.value(values)
        mixed = self.attend(self.split(q), self.split(k), self.split(v), mask).transpose(1, 2).flatten(2)
        return self.out(mixed if from_neighbours is None else mixed + from_neighbours(v))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return softmax_attention(q, k, v, mask, self.dropout * self.training)


class PerformerAttention(Attention):
    """FAVOR+ (Choromanski et al., 2021). It forms no attention weights, so there are none to drop out."""

    features: Tensor  # [features, head width]

    def __init__(self, width: int, heads: int, features: int) -> None:
        super().__init__(width, heads)
        self.register_buffer("features", orthogonal_features(features, width // heads))

    def redraw(self, generator: torch.Generator) -> None:
        count, width = self.features.shape
        self.features.copy_(orthogonal_features(count, width, generator))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if q.dtype != torch.float16:
            return favor_attention(q, k, v, self.features.to(q.dtype), mask)
        with full_precision(q):  # Squared lengths and sums over thousands of tokens outgrow fp16's range.
            return favor_attention(q.float(), k.float(), v.float(), self.features.float(), mask).half()


def key_mask(valid: Tensor | None) -> Tensor | None:
    """Valid tokens [B, T] as a mask for attention."""
    return None if valid is None else valid[:, None, None, :]


def orthogonal_features(count: int, width: int, generator: torch.Generator | None = None) -> Tensor:
    """[count, width]: each row is distributed as a standard Gaussian, and each block of `width` rows is orthogonal."""
    q, r = torch.linalg.qr(torch.randn(-(-count // width), width, width, generator=generator))
    # QR's sign convention favours some directions; undoing it makes them uniform.
    directions = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).mT.flatten(0, 1)[:count]
    return directions * torch.randn(count, width, generator=generator).norm(dim=1, keepdim=True)


def favor_attention(q: Tensor, k: Tensor, v: Tensor, features: Tensor, mask: Tensor | None) -> Tensor:
    """φ(q) (φ(k)ᵀ v) / φ(q) (φ(k)ᵀ 1), where φ(x) = exp(w·x - |x|²/2) on x scaled by d^(-1/4).

    q, k and v are [B, heads, T, d], and `mask` is [B, 1, 1, T]. Each feature first averages the values under its own
    softmax over the keys, and each query then takes a softmax over the features. That is the same quotient, but no
    exponent is positive and no divisor is below 1, so it needs no epsilon. |q|² cancels.
    """
    width = q.shape[-1]
    w = features * width**-0.25
    half_squares = (k * k).sum(-1)[:, :, None] * (0.5 * width**-0.5)
    if mask is not None:
        half_squares = half_squares.masked_fill(~mask, torch.inf)
    logits = w @ k.mT - half_squares  # [B, heads, features, T]
    peak = logits.detach().amax(-1, keepdim=True)
    weights = (logits - peak).exp()
    mass = weights.sum(-1, keepdim=True)
    averages = weights @ v / mass  # [B, heads, features, d]
    log_mass = peak + mass.log()
    log_mass = (log_mass - log_mass.detach().amax(-2, keepdim=True)).to(q.dtype)
    return (q @ w.T + log_mass.mT).softmax(-1) @ averages
