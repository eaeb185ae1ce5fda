"""LoRA (Hu et al., 2021): a frozen projection W x becomes W x + B A x, where B starts at zero."""

from typing import Any

import torch
from torch import Tensor, nn


class LowRank(nn.Sequential):
    """B A x."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        down, up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(up.weight)
        super().__init__(down, up)


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen, self.lora = frozen, LowRank(frozen.in_features, frozen.out_features, rank)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.lora(x)


class AdaptedQKV(nn.Module):
    """The image encoder makes queries, keys and values in one layer. The keys are left alone."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.lora_query, self.lora_value = (LowRank(frozen.in_features, frozen.in_features, rank) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.frozen(x).chunk(3, dim=-1)
        return torch.cat([q + self.lora_query(x), k, v + self.lora_value(x)], dim=-1)


def add_lora(sam: Any, rank: int, targets: str) -> None:
    for layer in sam.vision_encoder.layers if targets != "decoder" else ():
        layer.attn.qkv = AdaptedQKV(layer.attn.qkv, rank)
    for module in list(sam.mask_decoder.modules()) if targets != "encoder" else ():
        if hasattr(module, "q_proj"):
            module.q_proj, module.v_proj = Adapted(module.q_proj, rank), Adapted(module.v_proj, rank)
