"""Small parts that the encoder and both decoders share."""

from collections.abc import Callable
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from ..util.device import full_precision
from .kernels import dropout, linear


class Linear(nn.Linear):
    """Xavier-initialised, and computed by the fastest kernel at hand."""

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        return linear(x, self.weight, self.bias, relu)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.expand = Linear(width, hidden)
        self.contract = Linear(hidden, width)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(dropout(self.expand(x, relu=True), self.dropout * self.training))


class Residual(nn.Module):
    """Adds a branch to its input, with dropout on the branch and a norm before it or after the sum."""

    def __init__(self, width: int, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.dropout, self.pre_norm = dropout, pre_norm

    def forward(self, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        return self.join(x, branch(self.branch_input(x)))

    def branch_input(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.pre_norm else x

    def join(self, x: Tensor, branch_output: Tensor) -> Tensor:
        x = x + dropout(branch_output, self.dropout * self.training)
        return x if self.pre_norm else self.norm(x)


class Head(nn.Module):
    """An MLP in fp32 whatever the precision: bf16 would place a box only to one part in 256."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))

    def start_at(self, value: float) -> "Head":
        """Makes every output begin near `value`."""
        weight, bias = self.layers[-1].parameters()
        nn.init.normal_(weight, std=1e-3)
        nn.init.constant_(bias, value)
        return self

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            x = self.layers[0](x.float())
            for layer in self.layers[1:]:
                x = layer(F.relu(x))
        return x


def with_position(x: Tensor, position: Tensor | None) -> Tensor:
    return x if position is None else x + position.to(x.dtype)
