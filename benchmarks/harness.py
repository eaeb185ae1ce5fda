"""What the benchmarks share: the checkout's own package, generated annotations, timing and tables."""

import runpy
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from wbdetr.datasets.table import AnnotationTable

ROOT = Path(__file__).resolve().parents[1]
runpy.run_path(str(ROOT / "main.py"))  # Makes this checkout importable as `wbdetr`, installed or not.


def median_seconds(work: Callable[[], object], repeats: int, warmups: int = 1) -> float:
    times = []
    for _ in range(warmups + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warmups:])


def peak_gigabytes() -> float:
    """This process's peak resident memory. Linux only."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def generated_table(images: int, objects: int) -> "AnnotationTable":
    """Random boxes of 80 classes on 640 x 480 images that do not exist."""
    from wbdetr.datasets.table import AnnotationTable
    from wbdetr.util.structures import Category

    random = np.random.default_rng(0)
    corners, sides = random.uniform(0, 300, (objects, 2)), 4 * 45 ** random.random((objects, 2))
    return AnnotationTable(
        classes=[Category(number, f"class {number}") for number in range(1, 81)],
        paths=np.array([f"{number:012}.jpg" for number in range(images)]),
        ids=np.arange(1, images + 1),
        sizes=np.tile([480, 640], (images, 1)),
        offsets=np.searchsorted(np.sort(random.integers(images, size=objects)), np.arange(images + 1)),
        boxes=np.concatenate([corners, corners + sides], axis=1),
        labels=random.integers(80, size=objects),
        crowd=random.random(objects) < 0.01,
        areas=sides.prod(1),
    )


def markdown_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "".join("| " + " | ".join(map(str, row)) + " |\n" for row in (columns, ["---"] * len(columns), *rows))


def print_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(markdown_table(columns, rows), flush=True)
