"""Muon (Jordan et al., 2024): momentum, made orthogonal. Unlike torch's, it treats matrices of one shape together."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan's quintic, which drives singular values towards 1.
ITERATIONS = 3  # Jordan's five cost more than they gain on small models.
ADAMW_RMS = 0.2  # Scaling updates to AdamW's usual size lets both share one rate (Liu et al., 2025).
USUAL_WEIGHT = 0.02  # The root mean square of a transformer's matrix.


def orthogonalise(matrices: Tensor) -> Tensor:
    """[n, rows, columns] with rows <= columns: keeps each matrix's singular vectors and sets its values near 1."""
    a, b, c = NEWTON_SCHULZ
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Takes 2-D parameters. As with fused AdamW, a `found_inf` of 1 skips the step without a word to the host."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype, relative: bool = False
    ) -> None:
        """If `relative`, a matrix's step is in proportion to its size, and `lr` is the rate at the usual size."""
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[tuple(sorted(parameter.shape))].append(parameter)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})
        self.dtype, self.relative = dtype, relative
        self.found_inf = torch.zeros(())

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        go = 1 - self.found_inf
        for group in self.param_groups:
            parameters = group["params"]
            gradients = torch.stack([_wide(parameter.grad) for parameter in parameters]).nan_to_num_(0, 0, 0)
            state = self.state[parameters[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            state["momentum"].lerp_(gradients, (1 - MOMENTUM) * go)
            updates = orthogonalise(gradients.lerp_(state["momentum"], MOMENTUM).to(self.dtype)).float()
            updates *= go * group["lr"] * ADAMW_RMS * updates.shape[2] ** 0.5
            shrink = 1 - go * group["lr"] * group["weight_decay"]
            for parameter, update in zip(parameters, updates, strict=True):
                if self.relative:
                    update *= parameter.norm() / (parameter.numel() ** 0.5 * USUAL_WEIGHT)
                _wide(parameter).mul_(shrink).sub_(update)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
