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
    return F.scaled_dot_product_attention(q, k, v, bias, rate)
