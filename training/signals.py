"""Turns SIGTERM and Ctrl-C into a request, so that training stops between steps and saves first."""

import signal
import threading
import time
from typing import Any, Self

from ..util import distributed

# A launcher passes Ctrl-C on to processes that the terminal has just signalled; that is not a second press.
ECHO_SECONDS = 2.0


class StopRequest:
    """While entered, `requested` turns true on a signal. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self._requested_at: float | None = None
        self._earlier_handlers: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        return self._requested_at is not None

    def requested_anywhere(self) -> bool:
        """Whether any process was signalled. Every process must call it."""
        return distributed.add_up([self.requested])[0] > 0

    def _handle(self, number: int, _frame: object) -> None:
        if self._requested_at is None:
            self._requested_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._requested_at > ECHO_SECONDS:
            raise KeyboardInterrupt

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = (signal.SIGTERM, signal.SIGINT)
            self._earlier_handlers = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
