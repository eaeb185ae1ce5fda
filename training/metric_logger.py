"""Brings each step's numbers from the device to the host."""

import math
from typing import Any

import torch
from torch import Tensor

from ..util import distributed
from ..util.console import warn
from ..util.device import Delayed
from ..util.errors import some


class StepMetrics:
    """One step's losses and gradient norm. Read a step later, they cost no wait for the device."""

    def __init__(self, step: int, shares: dict[str, Tensor], gradient_norm: Tensor, lr: float, ids: list[Any]) -> None:
        """`shares` are this process's shares of the losses, and `ids` those of its images."""
        totals = distributed.add_up_on_device(torch.stack(list(shares.values())))
        self._names, self._values = [*shares, "grad_norm"], Delayed(torch.cat([totals, gradient_norm[None]]))
        self.step, self._lr, self._ids = step, lr, ids

    def read(self) -> dict[str, float] | None:
        """The same on every process. A step that was not finite gives None, and is reported."""
        values = {"lr": self._lr, **dict(zip(self._names, self._values.read(), strict=True))}
        if math.isfinite(values["grad_norm"]):
            return values
        ids = [image for part in distributed.gather(self._ids) for image in part]
        warn(f"Step {self.step} was skipped: its loss or gradient is not finite. Image ids: {some(ids, limit=256)}.")
        return None
