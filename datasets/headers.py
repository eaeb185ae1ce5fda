"""What the images' headers say, read quickly even from a network file system, and remembered between launches."""

import hashlib
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ..util.console import Progress
from ..util.errors import UserError
from ..util.files import replacing
from .images import SIDEWAYS, opened, orientation, upright_size

THREADS, CHUNK = 64, 16
SLOW_SECONDS = 0.001  # A file that keeps us waiting for longer is worth a thread.
MARKED_BYTES, MARKED_PLACES = 4096, 8
LEAST_CACHED = 1000  # Fewer images take under a second, even on a slow disk.
SETTLED_SECONDS = 2  # Some file systems keep times so coarsely that a younger file could change unnoticed.
CACHE_VERSION = 1


class Headers(NamedTuple):
    sizes: np.ndarray  # [images, 2], upright height and width; 0 where the file is unreadable
    sideways: np.ndarray  # [images], whether the EXIF rotation swaps the sides
    marks: np.ndarray  # [images], a hash of part of the file, which copies share
    unreadable: dict[str, str]  # By path: why.


def map_files[T, R](read: Callable[[T], R], items: Sequence[T], title: str) -> Iterator[R]:
    """`map` with a progress bar. Threads only slow a local disk down, so they start once the waiting shows."""

    def read_chunk(start: int) -> list[R]:
        return [read(item) for item in items[start : start + CHUNK]]

    def chunks() -> Iterator[list[R]]:
        starts, slow_chunks = iter(range(0, len(items), CHUNK)), 0
        for start in starts:
            idle_before = time.perf_counter() - time.thread_time()
            chunk = read_chunk(start)
            waited = time.perf_counter() - time.thread_time() - idle_before
            slow_chunks = slow_chunks + 1 if waited > SLOW_SECONDS * CHUNK else 0
            yield chunk
            if slow_chunks == 3:
                with ThreadPoolExecutor(THREADS) as pool:
                    yield from pool.map(read_chunk, starts)

    with Progress(title) as progress:
        for number, chunk in enumerate(chunks()):
            progress.show(number * CHUNK / len(items))
            yield from chunk


def read_headers(paths: Sequence[str], wanted: np.ndarray) -> Headers:
    """Only the files where `wanted` [images] is true are opened."""
    cache = _cache_file(paths)
    keys = list(map_files(_cache_key, paths, "Listing images")) if cache else [0] * len(paths)
    known = _read_cache(cache) if cache else {}
    rows = np.array([known.get(key, (0, 0, 0, 0)) for key in keys], dtype=np.int64).reshape(-1, 4)
    new, unreadable = np.flatnonzero((rows[:, 0] == 0) & wanted).tolist(), {}
    for image, row in zip(new, map_files(_read_header, [paths[i] for i in new], "Checking images"), strict=True):
        if isinstance(row, str):
            unreadable[paths[image]] = row
        else:
            rows[image] = row
    if cache and len(new) > len(unreadable):
        with suppress(UserError), replacing(cache) as file:  # Without a cache, the next launch is only slower.
            np.savez(file, rows=np.column_stack([keys, rows])[np.flatnonzero(keys)])
    return Headers(rows[:, :2].copy(), rows[:, 2] > 0, rows[:, 3], unreadable)


def _read_header(path: str) -> tuple[int, int, bool, int] | str:
    try:
        with open(path, "rb") as file, opened(path, file=file) as image:
            return *upright_size(image), orientation(image) in SIDEWAYS, _mark(file, image.format in ("JPEG", "PNG"))
    except OSError as error:
        return f"Cannot read the image {path}: {error.strerror}."
    except UserError as error:
        return str(error)


def _mark(file: IO[bytes], compressed: bool) -> int:
    """A compressed picture shows in the end of its file, which edits to metadata leave alone. Others are sampled."""
    length, sample = file.seek(0, os.SEEK_END), b""
    places = 1 if compressed else MARKED_PLACES
    for place in range(1, places + 1):
        file.seek(max(0, (length * place - MARKED_BYTES) // places))
        sample += file.read(MARKED_BYTES // places)
    return short_hash(sample)


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _cache_file(paths: Sequence[str]) -> Path | None:
    """In the user's cache folder, because the data's may be read-only or shared."""
    if len(paths) < LEAST_CACHED:
        return None
    name = short_hash(os.fsencode(os.path.commonpath([min(paths), max(paths)]))) % (1 << 64)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "wbdetr", f"headers{CACHE_VERSION}-{name:016x}.npz")


def _cache_key(path: str) -> int:
    """Changes whenever the file does. 0 for a file that must not be remembered."""
    try:
        stat = os.stat(path)
    except OSError:
        return 0
    if abs(time.time() - stat.st_mtime) < SETTLED_SECONDS:
        return 0
    return short_hash(os.fsencode(f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"))


def _read_cache(path: Path) -> dict[int, list[int]]:
    try:
        with open(path, "rb") as file, np.load(file) as archive:
            return {row[0]: row[1:] for row in archive["rows"].tolist()}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return {}
