"""Multi-head attention: exact, and the Performer's linear-time estimate of it."""

import torch
from einops import rearrange
from torch import Tensor, nn

from .init import xavier


class Attention(nn.Module):
    """Softmax attention. Subclasses change `attend` and keep the projections."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0, local: nn.Module | None = None) -> None:
        """`local` is a relative position, which gives each token of a grid something of its neighbours' values."""
        super().__init__()
        self.heads = heads
        # DETR draws these three as one matrix of three times the height.
        self.query, self.key, self.value = (xavier(nn.Linear(width, width), gain=0.5**0.5) for _ in range(3))
        self.out = xavier(nn.Linear(width, width))
        self.dropout = nn.Dropout(dropout)
        self.local = local

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Inputs are lists of tokens [B, T, D] or grids [B, h, w, D]. `mask` [B, 1, 1, T] is true on real keys."""
        q, k, v = self.query(queries), self.key(keys), self.value(values)
        mixed = self.attend(self.split_heads(q), self.split_heads(k), self.split_heads(v), mask)
        mixed = rearrange(mixed, "b heads t d -> b t (heads d)").reshape(q.shape)
        return self.out(mixed if self.local is None else mixed + self.local(v, mask))

    def split_heads(self, x: Tensor) -> Tensor:
        return rearrange(x, "b ... (heads d) -> b heads (...) d", heads=self.heads)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Each is [B, heads, tokens, head width]."""
        return self.dropout(attention_weights(q, k, mask)) @ v


class PerformerAttention(Attention):
    """FAVOR+ (Choromanski et al., 2021). It forms no attention weights, so there are none to drop out."""

    features: Tensor  # [features, head width]

    def __init__(self, width: int, heads: int, features: int, local: nn.Module | None = None) -> None:
        super().__init__(width, heads, local=local)
        self.register_buffer("features", orthogonal_features(features, width // heads))

    def redraw(self, generator: torch.Generator) -> None:
        count, width = self.features.shape
        self.features.copy_(orthogonal_features(count, width, generator))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if q.dtype != torch.float16:
            return favor_attention(q, k, v, self.features.to(q.dtype), mask)
        with torch.autocast(q.device.type, enabled=False):  # Sums over thousands of tokens outgrow fp16's range.
            return favor_attention(q.float(), k.float(), v.float(), self.features.float(), mask).half()


def key_mask(valid: Tensor | None) -> Tensor | None:
    """Valid tokens [B, T] as a mask for attention."""
    return None if valid is None else valid[:, None, None, :]


def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(q kᵀ / √d + mask), [B, heads, Q, T]. A boolean mask is true where attention is allowed."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:
        scores += torch.where(mask, 0, -torch.inf).to(q.dtype) if mask.dtype == torch.bool else mask
    return scores.softmax(-1)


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
