"""Runs a small checkpoint in onnxruntime, if that is installed.

On a CPU such a model spends much of its time between PyTorch's kernels, which a streamlined graph avoids. A large
model or image spends its time inside them, where PyTorch has bf16 and works in pieces that fit the cache.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.accelerate.streamline import streamline
from ...models.set_detector import SetDetector
from ...models.weights import restore_model
from ...settings.config import Config
from ...util.checkpoint import Checkpoint
from ...util.structures import Category, Instances, Size
from ..network import TorchNetwork
from .graph import CHECKED_SHAPES, Exportable, check
from .network import in_pixels
from .runtimes import Session, onnxruntime_session

MOST_PARAMETERS, MOST_PIXELS = 4_000_000, 1 << 20


class TracingNetwork(TorchNetwork):
    """`model` and `run` are PyTorch's, as ever."""

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        super().__init__(checkpoint, config)
        self._checkpoint = replace(checkpoint, training=None)

    def lend_model(self) -> Any:
        self._session = None  # A hook or a change would not reach the graph.
        return self.model

    def batch_size(self, input_size: Size) -> int:
        # One thread gains nothing from a batch, and loses its cache.
        return 1 if torch.get_num_threads() == 1 and self._session else super().batch_size(input_size)

    def detect(self, images: Sequence[Tensor], original_sizes: Sequence[Size]) -> list[Instances]:
        if images[0].shape[0] * images[0].shape[1] > MOST_PIXELS or self._session is None:
            return super().detect(images, original_sizes)
        outputs = self._session(np.stack([image.numpy() for image in images]))
        rows = [{name: output[number] for name, output in outputs.items()} for number in range(len(images))]
        return list(map(in_pixels, rows, original_sizes))

    @cached_property
    def _session(self) -> Session | None:
        config, is_small = self.config, sum(each.numel() for each in self.model.parameters()) <= MOST_PARAMETERS
        if self.device.type != "cpu" or config.compile or config.plugin or config.precision == "bf16":
            return None
        if not (is_small and isinstance(self.model, SetDetector) and find_spec("onnx") and find_spec("onnxruntime")):
            return None
        from .onnx import traced

        labels = [Category(label, name) for label, (_, name) in enumerate(self._checkpoint.classes)]
        plain: Any = restore_model(config, self._checkpoint)
        try:
            graph = traced(Exportable(streamline(deepcopy(plain)), labels), size=None)
            session = onnxruntime_session(graph.SerializeToString())
            check(session, Exportable(plain, labels), CHECKED_SHAPES[:1])
        except Exception:  # A model that someone has changed may trip the tracer in any way, and PyTorch still runs it.
            return None
        return session

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}
