"""Several processes as one run. Each function also works in a single process."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from . import launch
from .errors import Interrupted, UserError
from .rendezvous import meet

POLL_SECONDS = 0.5
TIMEOUT = timedelta(minutes=30)

# Host values travel over gloo, so that agreeing on them never waits for a GPU.
_host_group: Any = None


def rank() -> int:
    return dist.get_rank() if _host_group else 0


def world_size() -> int:
    return dist.get_world_size() if _host_group else 1


def is_main() -> bool:
    return rank() == 0


def add_up(values: Sequence[float]) -> list[float]:
    """Each value summed over the processes."""
    if world_size() == 1:
        return list(values)
    total = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(total, group=_host_group)
    return total.tolist()


def add_up_on_device(values: torch.Tensor) -> torch.Tensor:
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def gather[T](value: T) -> list[T]:
    """Every process's value on the main process, and nothing on the others."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if is_main() else []
    dist.gather_object(value, values or None, group=_host_group)
    return values


def from_main[T](value: T) -> T:
    """The main process's value, on every process."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, group=_host_group)
    return box[0]


def share_buffers(model: torch.nn.Module) -> None:
    """Gives every process the main one's BatchNorm statistics, which are those that a checkpoint keeps."""
    for name, buffer in model.named_buffers() if world_size() > 1 else ():
        if name.endswith(("running_mean", "running_var")):
            dist.broadcast(buffer, 0)


def in_parallel(model: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """The model, wrapped so that its gradients are averaged over the processes."""
    if world_size() == 1:
        return model
    # Training never reads a buffer that differs between processes. `share_buffers` aligns them for evaluation.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Older torch lacks the option's new name.
        parallel = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
    if device.type == "cpu":
        parallel.register_comm_hook(None, _exact_mean)
    return parallel


def _exact_mean(_state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP regroups gradients after a launch's first step. In fp64 the order of the sum cannot change a resumed run."""
    work = dist.all_reduce(bucket.buffer().double(), async_op=True)
    return work.get_future().then(lambda done: bucket.buffer().copy_(done.value()[0] / world_size()))


@contextmanager
def process_group(device: torch.device, url: str, expected_size: int | None) -> Iterator[None]:
    """Joins the processes that a launcher started. If one fails inside, all exit with its cause."""
    global _host_group
    place = launch.placement()
    if expected_size not in (None, place.size):
        raise UserError(
            f"--world_size is {expected_size}, but {place.size} started. Start the processes with torchrun or srun."
        )
    if place.size == 1:
        yield
        return
    store = meet(place, url, device)
    store.set_timeout(TIMEOUT)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=TIMEOUT)
    _host_group = dist.new_group(backend="gloo", timeout=TIMEOUT)
    leaving = threading.Event()
    watcher = threading.Thread(target=_exit_when_another_fails, args=(store.clone(), leaving), daemon=True)
    watcher.start()
    together = True
    try:
        yield
    except Interrupted:
        raise
    except BaseException as error:
        together = False
        leaving.set()
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        with suppress(dist.DistError):
            store.compare_set("failure", "", f"process {place.rank} failed: {cause}")
            time.sleep(4 * POLL_SECONDS)  # The store may die with this process, so let the others read it first.
        raise
    finally:
        if together:
            add_up([0])  # Keep watching until every process is done.
            leaving.set()
            watcher.join()
            add_up([0])  # Keep the store alive until none is watching.
            dist.destroy_process_group()
        _host_group = None


def _exit_when_another_fails(store: dist.Store, leaving: threading.Event) -> None:
    """Runs in a thread, because the main one may be stuck in a collective that will never finish."""
    while not leaving.wait(POLL_SECONDS):
        try:
            cause = store.get("failure").decode() if store.check(["failure"]) else ""
        except dist.DistError as error:
            cause = f"lost contact with the first node: {error}"
        if cause and not leaving.is_set():
            print(f"error: {cause}", file=sys.stderr, flush=True)
            os._exit(1)
