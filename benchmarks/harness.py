"""What the benchmarks share: the checkout's own package, photos, timing and tables."""

import runpy
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
runpy.run_path(str(ROOT / "main.py"))  # Makes this checkout importable as `wbdetr`, installed or not.


def median_seconds(work: Callable[[], object], repeats: int, warmups: int = 1) -> float:
    times = []
    for _ in range(warmups + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warmups:])


def print_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, ready for docs/results.md."""
    for row in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
