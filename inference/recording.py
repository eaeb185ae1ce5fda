"""Writes the drawn copy of a video."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from PIL import Image

from ..util.errors import UserError, import_extra
from .video import Video

TICKS = Fraction(1, 90_000)


class Recording:
    """H.264 in MP4, with the video's own timing and pixel aspect, and no sound."""

    def __init__(self, path: Path, video: Video, width: int, height: int) -> None:
        self._av, self._path, self._last_tick = import_extra("av", "video"), path, -1
        # In fragments, a live recording plays even if the machine stops.
        options = {"movflags": "frag_keyframe+empty_moov"} if video.live else {}
        with self._named_errors():
            self._file = self._av.open(str(path.absolute()), "w", "mp4", container_options=options)
            self._stream = self._file.add_stream("libx264", rate=video.rate, options={"preset": "veryfast"})
            self._stream.codec_context.width, self._stream.codec_context.height = width + width % 2, height + height % 2
            self._stream.codec_context.time_base = TICKS
            self._stream.codec_context.sample_aspect_ratio = video.pixel_aspect

    def add(self, picture: Image.Image, seconds: float) -> None:
        frame = self._av.VideoFrame.from_image(picture)
        frame.pts = self._last_tick = max(round(seconds / TICKS), self._last_tick + 1)
        frame.time_base = TICKS
        with self._named_errors():
            self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._named_errors(), self._file:
            self._file.mux(self._stream.encode())

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise UserError(f"Cannot write {self._path}: {error.strerror}.") from None
