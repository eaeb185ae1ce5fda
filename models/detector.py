"""What training, evaluation and prediction ask of any detector, beyond the engine's seam."""

from collections.abc import Callable
from typing import Self

import torch
from torch import nn

from ..util.config import Config
from ..util.errors import UserError
from ..util.seam import Trainable
from .elements import Element
from .layers import Linear


class Detector(Trainable):
    """Takes an `ImageBatch` and `Instances` in its pixels, and decodes to `Instances`, best first."""

    title = "a plugin's"
    queries: int  # The most objects that it finds in an image.
    # The parameters that have a row for each class, and how many such blocks of rows each holds.
    class_head: tuple[str, int] = ("class_head", 1)

    def load_pretrained(self, source: str) -> None:
        """Starts the CNN from the weights that the `pretrained` setting names."""
        raise UserError(f"--pretrained is for a CNN, and {self.title} has none. To start from a model, use --weights.")

    def frozen(self, dtype: torch.dtype) -> Self:
        """For inference only. Casts the matrices now, which autocast would do again on every call."""
        for module in self.modules():
            if isinstance(module, Linear | nn.Conv2d):
                module.to(dtype)
        return self.eval().requires_grad_(False)

    def compile_encoder(self) -> None:
        raise UserError(f"--compile is for WB-DETR and DETR, not {self.title}.")


Builder = Callable[[Config, int], Detector]  # From settings and the number of classes, with fresh weights.
ElementBuilder = Callable[[Config], Element]
