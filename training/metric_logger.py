"""Keeps an epoch's running sums, and watches for steps that were not finite."""

import math
from typing import Any

import torch
from torch import Tensor

from ..util import distributed
from ..util.console import warn
from ..util.device import Delayed
from ..util.errors import UserError, some
from .schedule import TrainState

MOST_BAD_STEPS_IN_A_ROW = 5


class MetricLogger:
    """Reads each step's numbers one step late, when they have long reached the host."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._pending: tuple[list[str], Delayed, float, list[Any], int] | None = None

    def add(self, shares: dict[str, Tensor], gradient_norm: Tensor, rate: float, image_ids: list[Any]) -> None:
        self.settle()
        values = torch.cat([distributed.add_up_on_device(torch.stack(list(shares.values()))), gradient_norm[None]])
        self._pending = [*shares, "grad_norm"], Delayed(values), rate, image_ids, self._state.step

    def settle(self) -> None:
        """Counts the step that is still pending. All processes see the same numbers, and so decide alike."""
        if self._pending is None:
            return
        (names, delayed, rate, image_ids, step), self._pending = self._pending, None
        state, values = self._state, {"lr": rate, **dict(zip(names, delayed.read(), strict=True))}
        if math.isfinite(values["grad_norm"]):
            state.sums = {name: state.sums.get(name, 0.0) + value for name, value in values.items()}
            state.good_steps += 1
            state.bad_steps_in_a_row = 0
            return
        ids = [image for part in distributed.gather(image_ids) for image in part]
        warn(f"Step {step} was skipped: its loss or gradient is not finite. Image ids: {some(ids, limit=256)}.")
        state.bad_steps_in_a_row += 1
        if state.bad_steps_in_a_row >= MOST_BAD_STEPS_IN_A_ROW:
            raise UserError(
                f"The loss or gradient was not finite in {state.bad_steps_in_a_row} steps in a row, so training "
                "stopped. Try a lower --lr, more --warmup_steps, or --precision fp32."
            )

    def means(self) -> dict[str, float]:
        return {name: total / self._state.good_steps for name, total in self._state.sums.items()}
