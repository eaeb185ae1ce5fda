"""`--cuda_graphs`. A fast GPU runs our kernels sooner than Python can launch them, so the launches are recorded once.

A recording fits one shape. Batches are padded to a few shapes, which changes no result because padding is masked.
All recordings share one pool of working memory and one copy of the gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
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
MOST_RECORDINGS = 32  # COCO's augmentation gives about 40 shapes, some of them very rare.


def _can_pad(images: ImageBatch) -> bool:
    """A subclass's other tensors, such as cached tokens, follow the pixels' size in ways that we do not know."""
    return type(images) is ImageBatch


def padded_to(images: ImageBatch, height: int, width: int) -> ImageBatch:
    below, right = height - images.pixels.shape[1], width - images.pixels.shape[2]
    if not (below or right):
        return images
    return replace(images, pixels=F.pad(images.pixels, (0, 0, 0, right, 0, below)), padded=True)


def padded_to_steps(images: ImageBatch) -> ImageBatch:
    if not _can_pad(images):
        return images
    height, width = images.pixels.shape[1:3]
    step = SMALL_STEP if max(height, width) <= SMALL_SIDE else LARGE_STEP
    return padded_to(images, height + -height % step, width + -width % step)


class Recorder:
    """All that touches CUDA. Graphs reuse each other's memory only if they share both the pool and the stream."""

    device_type = "cuda"

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    def record[T](self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that replays `work`, and the tensors that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as the loader's and NCCL's watchdog, may go on using the GPU.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result

    def discard(self, recordings: list["Recording"]) -> None:
        """Gives the pool back to the GPU, and starts another."""
        torch.cuda.synchronize()
        recordings.clear()
        torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()


class Recording:
    """A forward and a backward pass, with the tensors that they read and write. The latter ends in `gradients`."""

    def __init__(self, model: nn.Module, images: ImageBatch, gradients: list[Tensor], recorder: Recorder) -> None:
        self.images = deepcopy(images)
        # The same memory under new leaves, so that recording never touches the real gradients or DDP's hooks.
        leaves = {name: each.detach().requires_grad_() for name, each in model.named_parameters() if each.requires_grad}
        device = recorder.device_type
        precision = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def forward() -> list[Tensor]:
            with torch.autocast(device, *precision, cache_enabled=False):
                raw = torch.func.functional_call(model, leaves, self.images)
            groups = [group for group in (raw.layers, raw.proposals) if group is not None]
            self.valid = [group.valid for group in groups]
            extra = [] if raw.extra is None else [raw.extra]
            return [each for group in groups for each in (group.logits, group.shapes)] + extra

        def backward() -> None:
            found = torch.autograd.grad(outputs, list(leaves.values()), self.output_gradients)
            torch._foreach_copy_(gradients, found)

        with torch.autocast(device, enabled=False), recorder.on_own_stream():
            for _ in range(WARM_UP_PASSES):
                outputs = forward()
                self.output_gradients = [torch.zeros_like(each) for each in outputs]
                backward()
            self.forward, outputs = recorder.record(forward)
            self.backward, _ = recorder.record(backward)
        self.outputs = [each.detach() for each in outputs]

    @property
    def size(self) -> int:
        return self.images.pixels.numel()

    def holds(self, images: ImageBatch) -> bool:
        """Whether it can stand in for these images, with more padding if need be."""
        ours, theirs = self.images.pixels.shape, images.pixels.shape
        if type(images) is not type(self.images):
            return False
        if not (self.images.padded and _can_pad(images)):
            return ours == theirs and images.padded == self.images.padded
        return ours[0] == theirs[0] and ours[1] >= theirs[1] and ours[2] >= theirs[2]


class _Replay(torch.autograd.Function):
    """To autograd it is one operation on the parameters, so accumulation and DDP's hooks work as they always do.

    It hands out copies, because the next replay of any shape overwrites the originals.
    """

    @staticmethod
    def forward(ctx: Any, owner: "Recordings", recording: Recording, *_parameters: Tensor) -> tuple[Tensor, ...]:
        owner.latest, owner.passes = recording, owner.passes + 1
        ctx.owner, ctx.number = owner, owner.passes
        recording.forward()
        return tuple(each.clone() for each in recording.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        recording, ctx.owner.latest = ctx.owner.latest, None
        if recording is None or ctx.number != ctx.owner.passes:
            raise RuntimeError("With cuda_graphs, each forward pass must be followed by its one backward pass.")
        torch._foreach_copy_(recording.output_gradients, gradients)
        recording.backward()
        return None, None, *torch._foreach_mul(ctx.owner.gradients, 1)


class Recordings:
    """All of a model's."""

    def __init__(self) -> None:
        self.kept: list[Recording] = []
        self.gradients: list[Tensor] = []
        self.latest: Recording | None = None  # The one whose activations are in the pool.
        self.passes = 0
        self._recorder: Recorder | None = None
        self._recording = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model records its own."""
        return Recordings, ()

    def forward(self, model: nn.Module, images: ImageBatch) -> RawOutput:
        """Stands in for the model's own."""
        learning = model.training and torch.is_grad_enabled() and not self._recording
        if not learning or images.pixels.device.type != Recorder.device_type:
            return type(model).forward(model, images)
        parameters = [each for each in model.parameters() if each.requires_grad]
        recording = self._recording_for(model, padded_to_steps(images), parameters)
        if recording is None:
            return type(model).forward(model, images)
        for name, tensor in padded_to(images, *recording.images.pixels.shape[1:3]).tensors().items():
            getattr(recording.images, name).copy_(tensor)
        outputs = iter(_Replay.apply(self, recording, *parameters))
        masks = [None if valid is None else valid.clone() for valid in recording.valid]
        layers, *proposals = [Predictions(next(outputs), next(outputs), valid) for valid in masks]
        return RawOutput(layers, proposals[0] if proposals else None, images.sizes, next(outputs, None))

    def _recording_for(self, model: nn.Module, images: ImageBatch, parameters: list[nn.Parameter]) -> Recording | None:
        """The one of this shape, made if there is room. Or else the smallest that holds the images, if any does."""
        size = images.pixels.numel()
        best = min((each for each in self.kept if each.holds(images)), key=lambda each: each.size, default=None)
        if best and best.size == size:
            return best
        if self._recorder is None:
            self._recorder, self.gradients = Recorder(), [torch.zeros_like(each) for each in parameters]
        if self.kept and size > self.kept[0].size:
            # A small shape can reuse a large one's blocks, but not the reverse. So the largest is always recorded
            # first, or the pool would grow towards the sum of them all.
            self.latest = None
            self._recorder.discard(self.kept)
        if len(self.kept) == MOST_RECORDINGS:
            return best
        self._recording = True
        try:
            self.kept.append(Recording(model, images, self.gradients, self._recorder))
        finally:
            self._recording = False
        return self.kept[-1]


def use_cuda_graphs(model: nn.Module) -> Recordings:
    recordings = Recordings()
    model.forward = partial(recordings.forward, model)
    return recordings
