"""Video in and out, a frame at a time, through PyAV."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from ..util.errors import UserError, import_extra

SUFFIXES = frozenset([".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv"])
TICKS = Fraction(1, 90_000)


class Video:
    """Reads `source`, and writes to `copy` the picture that is given back for each frame, at that frame's time."""

    def __init__(self, source: Path, copy: Path | None) -> None:
        self._av = import_extra("av", "video")
        self._source, self._copy = source, copy
        self._times: deque[float] = deque()
        self._stack = ExitStack()
        self._output: Any = None

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise UserError(f"Cannot process the video {self._source}: {error.strerror}.") from None

    def __enter__(self) -> Self:
        with self._named_errors():
            # As a file object, so that FFmpeg never takes a name for an address.
            self._input = self._stack.enter_context(self._av.open(self._stack.enter_context(self._source.open("rb"))))
        if not self._input.streams.video:
            self._stack.close()
            raise UserError(f"{self._source} has no video in it.")
        self._stream = self._input.streams.video[0]
        self.length: int = self._stream.frames  # 0 where the container does not say.
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack, self._named_errors():
            if self._output:
                self._output.mux(self._encoder.encode())

    def frames(self) -> Iterator[np.ndarray]:
        """RGB bytes [h, w, 3], turned as a player would show them."""
        with self._named_errors():
            for number, frame in enumerate(self._input.decode(self._stream)):
                self._times.append(float(number / self._rate()) if frame.time is None else frame.time)
                yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))

    def finish_frame(self, picture: Image.Image | None) -> float:
        """Called once for each frame, in order. Returns its time in seconds."""
        seconds = self._times.popleft()
        if picture is None or self._copy is None:
            return seconds
        with self._named_errors():
            if self._output is None:
                self._output = self._stack.enter_context(self._av.open(str(self._copy.absolute()), "w"))
                self._encoder = self._output.add_stream("libx264", rate=self._rate(), options={"preset": "veryfast"})
                self._encoder.width, self._encoder.height = (side + side % 2 for side in picture.size)
                self._encoder.codec_context.time_base = TICKS
                self._last_tick = -1
            frame = self._av.VideoFrame.from_image(picture)
            frame.pts = self._last_tick = max(round(seconds / TICKS), self._last_tick + 1)
            frame.time_base = TICKS
            self._output.mux(self._encoder.encode(frame))
        return seconds

    def _rate(self) -> Fraction:
        return Fraction(self._stream.average_rate or 25).limit_denominator(1001)
