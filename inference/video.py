"""Reads a video file, a camera or a stream, a frame at a time, through PyAV."""

import errno
import heapq
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..util.errors import UserError, import_extra
from ..util.structures import Size
from .cameras import SECONDS_OF_SILENCE, Live, open_live
from .sources import Original, Pixels, ScaleFor, Stamp, full_size

SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".divx", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".m2v", ".vob", ".mod", ".tod", ".mts", ".m2ts", ".m2t", ".ts", ".mxf", ".dv", ".dav", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpg", ".mjpeg"),
}
USUAL_RATE = 25
TIMED_IN_DECODING_ORDER = ("avi", "asf")  # Their frames come out in the right order, with each other's times.
TRANSPORT_PACKETS = (188, 192, 204)  # bytes
SLACK_SECONDS, SLACK_FRAMES = 0.2, 3  # By how much a whole file may fall short of the length that it states.


class Turn(NamedTuple):
    """How a player turns and mirrors the stored frames."""

    transposed: bool = False
    x_step: int = 1
    y_step: int = 1

    @classmethod
    def of(cls, frame: Any) -> "Turn":
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()  # (x, y) @ this
        x, y = (c, b) if abs(b) > abs(a) else (a, d)
        return cls(abs(b) > abs(a), -1 if x < 0 else 1, -1 if y < 0 else 1)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(
            (pixels.swapaxes(0, 1) if self.transposed else pixels)[:: self.y_step, :: self.x_step]
        )


class Video:
    """`rate`, `pixel_aspect` and `duration` are known from the first frame on."""

    def __init__(self, source: str | Live) -> None:
        self._av = import_extra("av", "video")
        self._origin = source if isinstance(source, Live) else Stamp.of(source)
        self.name, self.live = (source.name, True) if isinstance(source, Live) else (source, False)
        self.rate, self.pixel_aspect, self.duration = Fraction(USUAL_RATE), Fraction(1), 0.0
        self._replay: tuple[Frame, Iterator[Frame]] | None = None

    def frames(self) -> Iterator["Frame"]:
        """As a player would show them, timed from the first. A damaged file gives what it has, and then an error."""
        try:
            with ExitStack() as stack:
                container = stack.enter_context(self._open(stack))
                if (stream := container.streams.best("video")) is None:
                    raise UserError(f"{self.name} has no video in it.")
                yield from self._shown(container, stream)
        except self._av.ExitError:
            raise UserError(f"{self.name} sent nothing for {SECONDS_OF_SILENCE:.0f} seconds.") from None
        except (self._av.FFmpegError, OSError) as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}.") from None

    def pixels_again(self, number: int) -> Tensor:
        """Decodes on from the frame that was last asked for, so that going through a list in order takes one pass."""
        if self._replay is None or (self._replay[0].frame or 0) > number:
            frames = self.frames()
            self._replay = next(frames), frames
        while self._replay[0].frame != number:
            self._replay = next(self._replay[1]), self._replay[1]
        return self._replay[0].read()[0]

    def _open(self, stack: ExitStack) -> Any:
        if isinstance(self._origin, Live):
            return open_live(self._origin)
        # As a file object and with no protocol, so that neither its name nor a playlist in it is taken for an address.
        file = stack.enter_context(open(self._origin.unchanged_path(), "rb"))  # noqa: SIM115
        return self._av.open(file, container_options={"protocol_whitelist": "none"})

    def _shown(self, container: Any, stream: Any) -> Iterator["Frame"]:
        is_bare = stream.start_time is None  # FFmpeg gives a stream with no container an average of 25.
        rate = stream.guessed_rate if is_bare else stream.average_rate or stream.guessed_rate
        self.rate = Fraction(rate or USUAL_RATE).limit_denominator(1001)
        self.duration = (container.duration or 0) / self._av.time_base
        if container.format.name == "avi":  # FFmpeg shortens a cut file's duration, and leaves its count.
            self.duration = float(stream.frames * stream.time_base)
        turn, start, seconds = Turn(), 0.0, 0.0
        for number, (frame, stated) in enumerate(self._decoded(container, stream)):
            if number == 0:
                turn, start = Turn.of(frame), stated or 0.0
                self.pixel_aspect = Fraction(stream.sample_aspect_ratio or 1) ** (-1 if turn.transposed else 1)
            else:  # Some have no times, and a broadcast's may start again.
                seconds = stated - start if stated is not None and stated - start > seconds else seconds + 1 / self.rate
            pixels = torch.from_numpy(turn(frame.to_ndarray(format="rgb24")))
            yield Frame(self, pixels, source=self.name, frame=number, seconds=round(seconds, 4), live=self.live)

    def _decoded(self, container: Any, stream: Any) -> Iterator[tuple[Any, float | None]]:
        """PyAV's frames with their times. A packet that cannot be decoded is passed over."""
        times: list[float] = []
        count, damaged, reached = 0, 0, 0.0
        for packet in self._packets(container, stream):
            if (tick := packet.dts if packet.pts is None else packet.pts) is not None:
                reached = max(reached, float((tick + (packet.duration or 0)) * packet.time_base))  # Sound counts too.
            if packet.stream.index != stream.index:
                continue
            if container.format.name in TIMED_IN_DECODING_ORDER and packet.dts is not None:
                heapq.heappush(times, float(packet.dts * packet.time_base))
            try:
                frames = packet.decode()
                damaged += packet.is_corrupt or any(frame.is_corrupt for frame in frames)
            except self._av.FFmpegError:
                frames, damaged = [], damaged + bool(count)  # A recording may begin between keyframes.
            for frame in frames:
                count += 1
                yield frame, heapq.heappop(times) if times else self._time_of(frame, container)
        if not count:
            raise UserError(f"{self.name} has no frame that can be decoded.")
        if reached < self.duration - max(SLACK_SECONDS, SLACK_FRAMES / float(self.rate)):
            raise UserError(f"{self.name} is cut short: it has {reached:.1f} of its {self.duration:.1f} seconds.")
        if self.live:  # Losing a packet is ordinary there.
            return
        if container.format.name == "mpegts" and all(container.size % size for size in TRANSPORT_PACKETS):
            raise UserError(f"{self.name} is cut short, after {count:,} frames.")  # It states no length.
        if damaged:
            raise UserError(f"{self.name} is damaged or cut short: {damaged:,} of its frames are lost or spoiled.")

    def _packets(self, container: Any, stream: Any) -> Iterator[Any]:
        try:
            yield from container.demux()
        except OSError as error:  # A server may end a stream by just closing the connection.
            if error.errno != errno.EIO or not (self.live and self.name.startswith("http")):
                raise
            last = self._av.Packet()  # Being empty, it draws the last frames from the decoder.
            last.stream, last.time_base = stream, stream.time_base
            yield last

    def _time_of(self, frame: Any, container: Any) -> float | None:
        """A webcam's series of JPEGs over HTTP has no times but those at which they arrive."""
        return time.monotonic() if self.live and container.format.name == "mpjpeg" else frame.time


@dataclass(frozen=True)
class Frame(Original):
    video: Video
    pixels: Tensor | None

    def read(self, scale_for: ScaleFor = full_size) -> tuple[Tensor, Size]:
        return Pixels(self.video.pixels_again(self.frame or 0) if self.pixels is None else self.pixels).read()

    def lightened(self) -> Original:
        return replace(self, pixels=None)
