"""From whatever a user hands over, be it folders, videos, cameras or arrays, to one picture after another."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..datasets import images
from ..datasets.formats.listing import walk
from ..datasets.formats.naming import suffix_of
from ..util.errors import UserError
from . import video
from .cameras import live_source
from .sources import File, Original, Stamp, take

# Pictures that nothing here reads rightly: Pillow opens many a raw photo as its thumbnail.
RAW_PHOTOS = {".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".raw"}
UNREADABLE = RAW_PHOTOS | {".jxl", ".jxr", ".exr", ".hdr", ".dcm", ".dicom", ".svg", ".xcf"}
RARER_IMAGES = {".apng", ".dib", ".pbm", ".pfm", ".tga", ".pcx", ".psd", ".qoi", ".fits"}
ANIMATED = (".gif", ".webp", ".png", ".apng", ".avif")
SIGNED_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "GIF")  # Known by their first bytes, whatever the file is called.
NOT_PICTURES = (".txt", ".xml", ".json", ".csv")  # Labels, which may be too many to look into.
LARGEST_HELD = 1 << 26  # bytes


def list_files(paths: Iterable[str | os.PathLike[str]], videos: bool = False) -> list[str]:
    """The files as given, and every picture below each folder, readable or not. Each comes once."""
    files = []
    for path in map(os.path.expanduser, paths):
        inside = [file for file in walk(path) if _is_picture(file, videos)] if os.path.isdir(path) else [path]
        if not inside:
            raise UserError(f"There are no images in {path}.")
        files += sorted(inside, key=_numbers_in_order)
    by_place: dict[tuple[str, str], str] = {}
    real_folder = cache(os.path.realpath)  # A link to a folder shows the same files again.
    for file in files:
        by_place.setdefault((real_folder(os.path.dirname(file)), os.path.basename(file)), file)
    return list(by_place.values())


def is_video(source: object) -> bool:
    """Whether it is a video file, a camera or a stream."""
    is_path = isinstance(source, str | os.PathLike)
    return bool(live_source(source)) or (is_path and suffix_of(str(source)) in video.SUFFIXES)


def has_pages(path: str) -> bool:
    with suppress(Exception):  # It will fail by name when its turn comes.
        return len(_page_numbers(path)) > 1
    return False


def is_collection(given: Any) -> bool:
    """Whether it holds inputs, as a list, a generator or a batch of four dimensions does."""
    if isinstance(given, np.ndarray | Tensor):
        return given.ndim == 4 or (given.ndim == 1 and isinstance(given, np.ndarray) and given.dtype.kind in "UO")
    return isinstance(given, Iterable) and not isinstance(given, str | bytes)


def originals(given: Any, live: bool) -> Iterator[Original | UserError]:
    """Each picture in order, with an error in the place of each input that fails. `live` is for an iterator's items."""
    is_listed = is_collection(given) and isinstance(given, Sequence | np.ndarray | Tensor)
    for source in given if is_collection(given) else [given]:
        try:
            for picture in _pictures(source, hold=not is_listed):
                is_live = live and not is_listed and is_collection(given)
                yield replace(picture, live=True) if is_live and isinstance(picture, Original) else picture
        except Exception as error:
            is_path = isinstance(source, str | os.PathLike)
            yield as_user_error(live_source(source) or (source if is_path else "an image"), error)


def as_user_error(name: object, error: Exception) -> UserError:
    """Any failure on one input, under that input's name."""
    if isinstance(error, UserError) and os.path.basename(str(name)) in str(error):
        return error
    cause = error if isinstance(error, UserError) else getattr(error, "strerror", None) or repr(error)
    failure = UserError(f"Cannot process {name}: {cause}")
    failure.__cause__ = error
    return failure


def _pictures(source: Any, hold: bool) -> Iterator[Original | UserError]:
    """To `hold` a file is to read it now, because whoever handed it over may be about to write the next one there."""
    if isinstance(source, Original):
        yield source
    elif camera := live_source(source):
        yield from video.Video(camera).frames()
    elif not isinstance(source, str | os.PathLike):
        yield take(source)
    elif os.path.isdir(os.path.expanduser(source)):
        yield from originals([Path(file) for file in list_files([source], videos=True)], live=False)
    elif suffix_of(path := os.fspath(source)) in video.SUFFIXES:
        yield from video.Video(path).frames()
    elif suffix_of(path) in UNREADABLE:
        raise UserError(f"{path} is a kind of picture that cannot be read. Save it as JPEG, PNG or TIFF.")
    else:
        yield from _pages(path, hold)


def _pages(path: str, hold: bool) -> Iterator[File]:
    """A TIFF's pages and an animation's frames are decoded in one pass, as each is found through those before it."""
    stamp = Stamp.of(path)
    pages = _page_numbers(stamp.path)
    if len(pages) == 1:
        contents = Path(stamp.path).read_bytes() if hold and stamp.state[0] <= LARGEST_HELD else None
        yield File(stamp, contents, source=path)
        return
    with images.opened(stamp.path) as image:
        for page in pages:
            image.seek(page)
            yield File(stamp, images.to_pixels(image), source=path, page=page)


def _page_numbers(path: str) -> list[int]:
    if suffix_of(path) not in ANIMATED:
        return images.page_numbers(path)
    with images.opened(path) as image:
        return list(range(1 if image.format == "MPO" else getattr(image, "n_frames", 1)))  # An MPO's are previews.


def _is_picture(path: str, videos: bool) -> bool:
    suffix = suffix_of(path)
    if suffix in images.SUFFIXES or suffix in RARER_IMAGES or suffix in UNREADABLE:
        return True
    if suffix in video.SUFFIXES:
        return videos
    if suffix not in NOT_PICTURES and os.path.isfile(path):
        with suppress(Exception), Image.open(path, formats=SIGNED_FORMATS):
            return True
    return False


def _numbers_in_order(path: str) -> list[Any]:
    """Puts frame2 before frame10, which tracking needs."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", path))]
