"""A lighter route through the attention of SAM's image encoder.

SAM adds a relative-position bias to the scores: 12 x 4,096 x 4,096 numbers in a global layer. That bias is a term for
the key's row plus one for its column, so it can ride inside the product of queries and keys and never be formed.
"""

from typing import Any

import torch
from torch import Tensor

from ...models.accelerate.kernels import softmax_attention


def attend(layer: Any, hidden_states: Tensor) -> tuple[Tensor, None]:
    """Stands in for the `forward` of transformers' SamVisionAttention: [B, h, w, D] to the same."""
    batch, rows, columns, _ = hidden_states.shape
    q, k, v = layer.qkv(hidden_states).unflatten(-1, (3, layer.num_attention_heads, -1)).permute(3, 0, 4, 1, 2, 5)
    by_row = torch.einsum("bnhwc,hkc->bnhwk", q, layer.get_rel_pos(rows, rows, layer.rel_pos_h))
    by_column = torch.einsum("bnhwc,wkc->bnhwk", q, layer.get_rel_pos(columns, columns, layer.rel_pos_w))
    row, column = (torch.eye(count, dtype=k.dtype, device=k.device) for count in (rows, columns))
    q = torch.cat([q * layer.scale, by_row, by_column], dim=-1)
    k = torch.cat([k, row[:, None].expand_as(by_row), column.expand_as(by_column)], dim=-1)
    q, k, v = (each.flatten(2, 3) for each in (q * q.shape[-1] ** 0.5, k, v))  # The kernel divides by that root.
    at_once = 1 if q.device.type == "cpu" else q.shape[1]  # One head's keys stay in the processor's cache.
    heads = zip(*(each.split(at_once, dim=1) for each in (q, k, v)), strict=True)
    mixed = torch.cat([softmax_attention(a, b, c, None, 0).transpose(1, 2) for a, b, c in heads], dim=2)
    return layer.proj(mixed.reshape(batch, rows, columns, -1)), None
