"""Brings each step's numbers from the device to the host, and averages them for the log of steps."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..util import distributed
from ..util.console import warn
from ..util.device import Delayed
from ..util.errors import some

LOGGED = ("loss", "grad_norm", "lr")


class StepMetrics:
    """One step's losses and gradient norm. Read a step later, they cost no wait for the device."""

    def __init__(self, shares: dict[str, Tensor], gradient_norm: Tensor, lr: float, image_ids: list[Any]) -> None:
        """`shares` are this process's shares of the losses, and `image_ids` are of its own images."""
        totals = distributed.add_up_on_device(torch.stack(list(shares.values())))
        self._names, self._values = [*shares, "grad_norm"], Delayed(torch.cat([totals, gradient_norm[None]]))
        self._lr, self._ids = lr, image_ids

    def read(self, step: int) -> dict[str, float] | None:
        """The same on every process. A step that was not finite gives None, and is reported."""
        values = {"lr": self._lr, **dict(zip(self._names, self._values.read(), strict=True))}
        if math.isfinite(values["grad_norm"]):
            return values
        ids = [image for part in distributed.gather(self._ids) for image in part]
        warn(f"Step {step} was skipped: its loss or gradient is not finite. Image ids: {some(ids, limit=256)}.")
        return None


class MetricLogger:
    """Collects the steps since the last entry of the log."""

    def __init__(self) -> None:
        self._steps: list[dict[str, float]] = []
        self._waits: list[float] = []

    def add(self, values: dict[str, float] | None, data_wait: float) -> None:
        self._steps += [values] if values else []
        self._waits.append(data_wait)

    def take_means(self) -> dict[str, float]:
        """Every process must call it. The main one gets the wait of the slowest, which holds up all the others."""
        means = {name: fmean(step[name] for step in self._steps) for name in LOGGED if self._steps}
        wait = max(distributed.gather(fmean(self._waits)), default=0.0)
        self._steps, self._waits = [], []
        return means | {"data_wait": round(wait, 6)}
