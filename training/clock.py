"""A run's clock."""

import time

from ..util import distributed


class Clock:
    """Counts on from `seconds`. All processes read the main one's time, so that they decide alike."""

    def __init__(self, seconds: float) -> None:
        self._zero = time.monotonic() - seconds

    def read(self) -> float:
        """Every process must call it."""
        return distributed.add_up([time.monotonic() - self._zero if distributed.is_main() else 0.0])[0]
