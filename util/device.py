"""Picks the device and precision, and hides the few places where devices differ."""

import ctypes
import platform
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from . import launch
from .errors import UserError
from .structures import Batch

CPU_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))
CPU_HAS_BF16 = CPU_HAS_AMX or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's malloc.h
NEVER = -1


def pick_device(name: str, trains_grid_sample: bool = False) -> torch.device:
    """`trains_grid_sample` says that gradients will pass through `grid_sample`, which not every device allows."""
    place = launch.placement()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *gpus, *["mps"] * torch.backends.mps.is_available()]
    mps_will_do = "mps" in present and (not trains_grid_sample or has_grid_sample_backward("mps"))
    if name == "auto":  # Processes cannot average gradients on MPS.
        name = "cuda" if torch.cuda.is_available() else "mps" if mps_will_do and place.size == 1 else "cpu"
    if name == "cuda":
        name = f"cuda:{place.gpu(len(gpus))}"
    if name not in present:
        raise UserError(f"--device {name} is not on this machine, which has: {', '.join(present)}.")
    if name == "mps" and not mps_will_do:
        raise UserError(
            f"--device mps cannot train this model: torch {torch.__version__} lacks grid_sampler_2d_backward there. "
            "Upgrade to torch 2.13 or later, or use --device cpu."
        )
    return torch.device(name)


def has_grid_sample_backward(device: str) -> bool:
    """Tries the kernel, with both paddings that our models use. MPS has it from torch 2.13."""
    try:
        with torch.enable_grad():
            ones = torch.ones(1, 2, 2, 2, device=device, requires_grad=True)
            for padding in ("zeros", "border"):
                F.grid_sample(ones, ones, padding_mode=padding, align_corners=False).sum().backward()
    except RuntimeError:
        return False
    return True


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Emulated bf16 is slower than fp32, so `auto` takes it only where it is native."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bf16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and CPU_HAS_BF16
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def full_precision(tensor: Tensor) -> AbstractContextManager[object]:
    """Turns autocast off on the tensor's device."""
    return torch.autocast(tensor.device.type, enabled=False)


def seed_device(device: torch.device, *key: int) -> None:
    """Seeds the generators that dropout uses. Unlike torch.manual_seed, it is cheap enough for every batch."""
    seed = hash(key) % 2**63
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies from the host without waiting for the device's queued work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def on_device(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """Moves each batch's inputs. On CUDA the copy has its own stream, and so overlaps work that is still queued."""
    if device.type != "cuda":
        yield from (replace(batch, inputs=batch.inputs.to(device)) for batch in batches)
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    for batch in batches:
        with torch.cuda.stream(copying):
            inputs = batch.inputs.to(device)
        computing.wait_stream(copying)
        for tensor in inputs.tensors().values():
            tensor.record_stream(computing)
        yield replace(batch, inputs=inputs)


class Delayed:
    """Numbers on their way to the host. Read a step later, they cost no wait."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=values.is_cuda)
        self._arrived = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def read(self) -> list[float]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._values.tolist()


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turns running out of memory, on any device, into advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        said = str(error).lower()
        if not (isinstance(error, MemoryError) or "out of memory" in said or "allocate memory" in said):
            raise
        raise UserError(
            "Out of memory. Lower --batch_size (--effective_batch keeps the update the same), add --grad_checkpoint, "
            "lower --image_size and --max_size, or build a lighter model with --token_dim or --patch_step."
        ) from None


def tune_process() -> None:
    """Process-wide settings that buy speed. Commands apply them; the Python API leaves its host program alone."""
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        # Or freed activations go back to the kernel, and faulting them in again takes a fifth of a forward pass.
        for option, size in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, NEVER)):
            ctypes.CDLL(None).mallopt(option, size)
    torch.backends.cuda.matmul.allow_tf32 = True
    # Choosing a cuDNN plan for each new image size is slow, and its masked kernel can give NaN (pytorch#196678).
    torch.backends.cuda.enable_cudnn_sdp(False)
