"""`--cuda_graphs`. A fast GPU runs our kernels sooner than Python can launch them, so the launches are recorded once.

A recording fits one shape. Batches are padded to a few shapes, which changes no result because padding is masked.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.structures import ImageBatch
from ..predictions import Predictions, RawOutput

WARM_UP_PASSES = 2
SMALL_SIDE, SMALL_STEP, LARGE_STEP = 512, 32, 128


def padded_to_steps(images: ImageBatch) -> ImageBatch:
    height, width = images.pixels.shape[1:3]
    step = SMALL_STEP if max(height, width) <= SMALL_SIDE else LARGE_STEP
    if not (height % step or width % step):
        return images
    return replace(images, pixels=F.pad(images.pixels, (0, 0, 0, -width % step, 0, -height % step)), padded=True)


def _groups(raw: RawOutput) -> list[Predictions]:
    return [group for group in (raw.layers, raw.proposals) if group is not None]


class Recording:
    """A forward and a backward pass, with the tensors that they read and write."""

    def __init__(self, model: nn.Module, images: ImageBatch, pool: Any) -> None:
        self.images = replace(images, pixels=images.pixels.clone(), sizes=images.sizes.clone())
        # The same memory under new leaves, so that recording never touches the real gradients or DDP's hooks.
        leaves = {name: each.detach().requires_grad_() for name, each in model.named_parameters() if each.requires_grad}
        precision = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")

        def forward() -> list[Tensor]:
            with torch.autocast("cuda", *precision, cache_enabled=False):
                self.raw = torch.func.functional_call(model, leaves, self.images)
            return [each for group in _groups(self.raw) for each in (group.logits, group.shapes)]

        self.forward, self.backward, stream = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Other threads, such as the loader's, may go on using the GPU.
        options = {"pool": pool, "stream": stream, "capture_error_mode": "thread_local"}
        with torch.autocast("cuda", enabled=False), torch.cuda.stream(stream):
            for _ in range(WARM_UP_PASSES):
                outputs = forward()
                self.output_gradients = [torch.zeros_like(each) for each in outputs]
                torch.autograd.grad(outputs, list(leaves.values()), self.output_gradients)
            with torch.cuda.graph(self.forward, **options):
                outputs = forward()
            with torch.cuda.graph(self.backward, **options):
                self.gradients = torch.autograd.grad(outputs, list(leaves.values()), self.output_gradients)
        torch.cuda.current_stream().wait_stream(stream)
        self.outputs = [each.detach() for each in outputs]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *_parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.recording = recording
        recording.forward.replay()
        return tuple(each.detach() for each in recording.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        torch._foreach_copy_(ctx.recording.output_gradients, gradients)
        ctx.recording.backward.replay()
        return None, *torch._foreach_mul(ctx.recording.gradients, 1)  # Copies: the next replay overwrites its own.


class Recordings:
    """All of a model's. They share their working memory, so each forward pass must be followed by its backward pass."""

    def __init__(self) -> None:
        self._by_shape: dict[tuple[torch.Size, bool], Recording] = {}
        self._pool: Any = None
        self._recording = False

    def forward(self, model: nn.Module, images: ImageBatch) -> RawOutput:
        """Stands in for the model's own."""
        if images.pixels.is_cuda and model.training and torch.is_grad_enabled() and not self._recording:
            return self.replay(model, images)
        return type(model).forward(model, images)

    def replay(self, model: nn.Module, images: ImageBatch) -> RawOutput:
        images = padded_to_steps(images)
        key = images.pixels.shape, images.padded
        if key not in self._by_shape:
            self._pool, self._recording = self._pool or torch.cuda.graph_pool_handle(), True
            self._by_shape[key] = Recording(model, images, self._pool)
            self._recording = False
        recording = self._by_shape[key]
        recording.images.pixels.copy_(images.pixels)
        recording.images.sizes.copy_(images.sizes)
        outputs = iter(_Replay.apply(recording, *(each for each in model.parameters() if each.requires_grad)))
        layers, *proposals = [Predictions(next(outputs), next(outputs), each.valid) for each in _groups(recording.raw)]
        return RawOutput(layers, proposals[0] if proposals else None, images.sizes)


def use_cuda_graphs(model: nn.Module) -> None:
    model.forward = partial(Recordings().forward, model)
