"""Runs the CUDA tests, then times config.yaml's model beside transformers' DETR-R50 on one GPU. Needs no network."""

import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import workloads
from harness import ROOT, median_seconds, print_table

from wbdetr import Config

BATCHES, SIZE, CALLS = (4, 16), (800, 1066), 5
FP32, BF16 = {"precision": "fp32"}, {"precision": "bf16"}


def measure(make: Callable[..., workloads.Work], settings: dict[str, Any], *more: Any) -> tuple[float, float]:
    """Seconds for each call, and the gigabytes that it holds on the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    work = make(Config(device="cuda:0", **settings), *more)

    def several() -> None:  # In a row, so that the host may run ahead as it does in training.
        for _ in range(CALLS):
            work()
        torch.cuda.synchronize()

    return median_seconds(several, 3) / CALLS, torch.cuda.max_memory_reserved() / 1e9


def compare(
    title: str, peer: Callable[..., workloads.Work], ours: Callable[..., workloads.Work], graphs: bool, *more: Any
) -> None:
    rows = []
    for precision in (FP32, BF16):
        theirs, their_memory = measure(peer, precision, *more)
        for option in ("", "cuda_graphs") if graphs and precision is BF16 else ("",):
            seconds, memory = measure(ours, precision | ({option: True} if option else {}), *more)
            times = [f"{1000 * theirs:.1f}", f"{1000 * seconds:.1f}", f"{theirs / seconds:.1f}"]
            rows.append([f"{precision['precision']} {option}".strip(), *times, f"{their_memory:.1f}", f"{memory:.1f}"])
    print_table([title, "DETR-R50, ms", "WB-DETR, ms", "Times faster", "DETR-R50, GB", "WB-DETR, GB"], rows)


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    tests = subprocess.run([sys.executable, "-P", "-m", "pytest", "-q", "tests/test_cuda.py"], cwd=ROOT, check=False)
    workloads.tune_process()  # TF32 for both sides.
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    for batch in BATCHES:
        title = f"Training step, {batch} x {SIZE[0]}x{SIZE[1]}"
        compare(title, workloads.peer_step, workloads.our_step, True, batch, SIZE)
    with tempfile.TemporaryDirectory() as folder:
        photo = workloads.write_photo(Path(folder, "photo.jpg"), (480, 640))
        compare("Photo to boxes", workloads.peer_prediction, workloads.our_prediction, False, photo)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
