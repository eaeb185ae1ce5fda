"""What a predictor asks of the network behind it, which may be a PyTorch model or an exported file."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..datasets.images import fitted_size
from ..models.weights import inference_model
from ..settings.config import Config
from ..util.checkpoint import Checkpoint
from ..util.device import autocast, explaining_memory, pick_device, pick_dtype
from ..util.structures import ImageBatch, Instances, Size

BATCH_PIXELS = {"cpu": 1 << 20, "mps": 1 << 22, "cuda": 1 << 23}


class Network(ABC):
    device = torch.device("cpu")

    def __init__(self, config: Config) -> None:
        self.config = config

    def input_size(self, size: Size) -> Size:
        """What an image or tile of this size is resized to."""
        return fitted_size(size, self.config.image_size or 0, self.config.max_size or 0)

    def batch_size(self, input_size: Size) -> int:
        """How many inputs of this size `detect` should get at once."""
        return max(1, BATCH_PIXELS[self.device.type] // (input_size[0] * input_size[1]))

    def lend_model(self) -> Any:
        """The PyTorch model, if there is one. Whatever the caller then does to it holds for later detections."""
        return None

    @abstractmethod
    def detect(self, images: Sequence[Tensor], original_sizes: Sequence[Size]) -> list[Instances]:
        """From RGB bytes [h, w, 3], all of one size, to each image's objects in the pixels of its original size.

        They come once each, best first and on the host. A label is an index into the checkpoint's classes.
        """


class TorchNetwork(Network):
    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        super().__init__(config)
        self.device = pick_device(config.device)
        self.dtype = pick_dtype(config.precision, self.device)
        self.model = inference_model(config, checkpoint, self.device, self.dtype)

    def lend_model(self) -> Any:
        return self.model

    @torch.inference_mode()
    def run(self, images: Sequence[Tensor]) -> Any:
        """The model's raw output."""
        with explaining_memory(), autocast(self.device, self.dtype):
            return self.model(ImageBatch.of(images).to(self.device))

    def detect(self, images: Sequence[Tensor], original_sizes: Sequence[Size]) -> list[Instances]:
        return self.model.decode(self.run(images), original_sizes)
