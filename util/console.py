"""What the user sees while work runs: a bar on a terminal, plain lines in a log file, and from one process only."""

import sys
import time
from typing import Self

from tqdm import tqdm

from .distributed import is_main

SECONDS_BETWEEN_LINES = 30


def say(message: str) -> None:
    if is_main():
        tqdm.write(message)
        sys.stdout.flush()


def warn(message: str, every_process: bool = False) -> None:
    if every_process or is_main():
        tqdm.write(f"warning: {message}", sys.stderr)


def duration(seconds: float) -> str:
    return tqdm.format_interval(seconds)


def aligned(rows: list[list[str]]) -> str:
    """A table: titles on the left, and the other cells to the right of columns of ten."""
    width = max(len(row[0]) for row in rows)
    return "\n".join(row[0].ljust(width) + "".join(cell.rjust(10) for cell in row[1:]) for row in rows)


class Progress:
    """Shows how far a job is, from 0 to 1, and how long the rest should take."""

    def __init__(self, title: str, done: float = 0.0) -> None:
        self._title, self._done_before = title, done
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=title,
            total=1.0,
            initial=done,
            bar_format="{desc} {percentage:3.0f}%|{bar}| ETA {remaining}{postfix}",
            disable=not (is_main() and sys.stderr.isatty()),
            leave=False,
            smoothing=0,
            miniters=0,
            delay=0.5,
            dynamic_ncols=True,
        )

    def seconds_left(self, done: float) -> float:
        return (time.monotonic() - self._started) * (1 - done) / max(done - self._done_before, 1e-12)

    def show(self, done: float, detail: str = "") -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(min(done, 1 - 1e-9) - self._bar.n)
        elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"{self._title} {done:.1%}  ETA {duration(self.seconds_left(done))}  {detail}".rstrip())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
