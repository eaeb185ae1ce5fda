"""Faster routes to plain operations."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor, relu: bool = False) -> Tensor:
    y = F.linear(x, weight, bias)
    return y.relu() if relu else y


def dropout(x: Tensor, rate: float) -> Tensor:
    return F.dropout(x, rate) if rate else x


def softmax_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rate: float) -> Tensor:
    if q.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(q, k, v, bias, rate)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if bias is not None:
        scores = scores.masked_fill(~bias, -torch.inf) if bias.dtype == torch.bool else scores + bias
    return dropout(scores.softmax(-1), rate) @ v
