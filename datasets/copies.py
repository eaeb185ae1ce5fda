"""Which images are one photo: copies by their pixels, and augmented variants by their names."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..util.errors import UserError
from .headers import map_files, short_hash
from .images import opened, upright_rgb
from .table import AnnotationTable

MOST_ALIKE_BY_LABELS = 8  # More images with the very same boxes are a fixed camera's, not copies.
MOST_VARIANTS = 32  # More files under one name are a numbered series, as in `cat (1)` to `cat (500)`.
ROBOFLOW_ENDING = re.compile(r"(?i)(_(jpe?g|png|bmp|tiff?|webp|heic))*(\.rf\.[0-9a-z]+)(_.*)?$")
CHANGE = (
    r"(aug(ment(ed|ation)?)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?|ation)?|blur(red)?|nois[ey]|bright(ness)?|"
    r"contrast|shear(ed)?|zoom(ed)?|crop(ped)?|copy)"
)
VARIANT_MARKS = re.compile(rf"(?i)^{CHANGE}\d*[-_ ]+(\d{{1,2}}[-_ ]+)?(?=.)|(?<=.)[-_ .]+{CHANGE}(?![a-z]).*$")


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def first_of_kind(keys: Iterable[Hashable]) -> np.ndarray:
    """For each key, the index of the first that equals it."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, index) for index, key in enumerate(keys)], dtype=np.int64)


def merged(*groupings: np.ndarray) -> np.ndarray:
    """Group numbers, such that items which are together in any of the results of `first_of_kind` stay together."""
    count = len(groupings[0])
    links = np.tile(np.arange(count), len(groupings)), np.concatenate(groupings)
    return connected_components(coo_array((np.ones(len(links[0])), links), shape=(count, count)), directed=False)[1]


def copies(table: AnnotationTable, marks: Mapping[str, int], across: np.ndarray | None = None) -> np.ndarray:
    """[images], group numbers that images with the same path or the same pixels share.

    Only suspects are decoded: images of one size whose files end alike or whose boxes are the same. With `across`
    [images], only copies between the true and the false images are looked for.
    """
    paths, sizes = table.paths.tolist(), table.sizes @ [1 << 32, 1]
    by_path, labels = first_of_kind(paths), table.label_hashes()
    sides = np.ones(len(paths), dtype=bool) if across is None else across

    def suspects(keys: np.ndarray, most: int) -> np.ndarray:
        _, groups = np.unique(keys ^ sizes, return_inverse=True)
        files, members, true = (
            np.bincount(groups, each)[groups] for each in (by_path == np.arange(len(keys)), None, sides)
        )
        return (keys != 0) & (files > 1) & (files <= most) & ((across is None) | ((true > 0) & (true < members)))

    by_mark = suspects(np.array([marks[path] for path in paths], dtype=np.int64), len(paths))
    chosen = np.flatnonzero(by_mark | suspects(labels, MOST_ALIKE_BY_LABELS))
    by_pixels = np.arange(len(paths))
    by_pixels[chosen] = chosen[first_of_kind(_pixel_hashes([paths[image] for image in chosen]))]
    return merged(by_path, by_pixels)


def _pixel_hashes(paths: Sequence[str]) -> Iterable[Hashable]:
    by_file: dict[tuple[int, int], int | None] = {}  # Links to one file are decoded once.

    def pixel_hash(path: str) -> Hashable:
        try:
            stat = os.stat(path)
            if (file := (stat.st_dev, stat.st_ino)) not in by_file or not stat.st_ino:
                with opened(path) as image:
                    picture = upright_rgb(image)
                    blank = picture.getcolors(1)  # Two blank frames are alike without being one photo.
                    by_file[file] = None if blank else short_hash(picture.tobytes())
        except (OSError, UserError):
            return path
        return by_file[file] or path

    return map_files(pixel_hash, paths, "Looking for copies")


def photo_names(paths: Sequence[str]) -> list[str]:
    """The name of the photo that each file is a version of: `a` for `a_jpg.rf.3f2c`, `a_flipped` and `a (1)`."""
    stems = [ROBOFLOW_ENDING.sub("", stem) if ".rf." in stem else stem for stem in map(stem_of, paths)]
    known = set(stems)

    def original(stem: str) -> str:
        if stem.isdecimal():
            return stem
        starts = (stem[: gap.start()] for gap in re.finditer(r"[-_ .(]", stem))
        return next((start for start in starts if start in known), None) or VARIANT_MARKS.sub("", stem) or stem

    originals = list(map(original, stems))
    versions = Counter(originals)
    most = max(2, min(MOST_VARIANTS, len(paths) // 2))
    return [name if versions[name] <= most else stem for name, stem in zip(originals, stems, strict=True)]


def comparable(name: str) -> str:
    """A name as it compares between Windows, a Mac and Linux."""
    return unicodedata.normalize("NFC", name).casefold()
