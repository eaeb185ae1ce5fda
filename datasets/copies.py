"""Which images are one photo: copies by their pixels, and augmented variants by their names."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from ..util.errors import UserError
from .headers import map_files, short_hash
from .images import opened, upright_rgb
from .table import AnnotationTable

MOST_ALIKE = 8  # More images with the same boxes are a fixed camera's, not copies.
SAME_PLACE = 0.004  # Of an image's side: what rounding the boxes of a resized copy moves them by.
THUMBNAIL_SIDE, COMPRESSION_LEVELS = 16, 7
MOST_VARIANTS = 32  # More files under one name are a numbered series, as in `cat (1)` to `cat (500)`.
ROBOFLOW_ENDING = re.compile(r"(?i)(_(jpe?g|png|bmp|tiff?|webp|heic))*(\.rf\.[0-9a-z]+)(_.*)?$")
CHANGE = (
    r"(aug(ment(ed|ation)?)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?|ation)?|blur(red)?|nois[ey]|bright(ness)?|"
    r"contrast|shear(ed)?|zoom(ed)?|crop(ped)?|copy)"
)
VARIANT_MARKS = re.compile(rf"(?i)^{CHANGE}\d*[-_ ]+(\d{{1,2}}[-_ ]+)?(?=.)|(?<=.)[-_ .]+{CHANGE}(?![a-z]).*$")


def stem_of(path: str) -> str:
    name = os.path.basename(path)
    return name.rpartition(".")[0] or name


def first_of_kind(keys: Iterable[Hashable]) -> np.ndarray:
    """For each key, the index of the first that equals it."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, index) for index, key in enumerate(keys)], dtype=np.int64)


def merged(*groupings: np.ndarray) -> np.ndarray:
    """Group numbers, such that items which are together in any of the results of `first_of_kind` stay together."""
    count = len(groupings[0])
    return _components(count, np.stack([np.tile(np.arange(count), len(groupings)), np.concatenate(groupings)]))


def _components(count: int, links: np.ndarray) -> np.ndarray:
    """[count], the group of each item, given links [2, n] between them."""
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def copies(table: AnnotationTable, marks: Mapping[str, int], across: np.ndarray | None = None) -> np.ndarray:
    """[images], group numbers that the copies of one image share, also if they were resized or saved again.

    Only suspects are decoded: images whose files end alike, or whose boxes are the same. With `across` [images], only
    copies between the true and the false images are looked for.
    """
    paths = table.paths.tolist()
    by_path = first_of_kind(paths)
    keys = np.array([marks[path] for path in paths], dtype=np.int64) ^ (table.sizes @ [1 << 32, 1])
    groups = np.unique(keys, return_inverse=True)[1]
    suspect = np.bincount(groups, by_path == np.arange(len(paths))) > 1
    if across is not None:
        suspect &= (np.bincount(groups, across) > 0) & (np.bincount(groups, ~across) > 0)
    chosen = np.flatnonzero(suspect[groups])
    by_pixels = np.arange(len(paths))
    by_pixels[chosen] = chosen[first_of_kind(_pixel_hashes([paths[image] for image in chosen]))]

    known = merged(by_path, by_pixels)
    pairs = [(a, b) for a, b in _labelled_alike(table, across) if known[a] != known[b]]
    wanted = sorted({paths[image] for pair in pairs for image in pair})
    small = dict(zip(wanted, map_files(_thumbnail_or_blank, wanted, "Looking for copies"), strict=True))
    links = [(a, b) for a, b in pairs if look_alike(small[paths[a]], small[paths[b]])]
    return _components(known.max(initial=0) + 1, known[np.array(links, dtype=np.int64).reshape(-1, 2).T])[known]


def _labelled_alike(table: AnnotationTable, across: np.ndarray | None) -> list[tuple[int, int]]:
    """Pairs of images with the same classes, whose boxes lie alike as fractions of the image."""
    owners, counts = table.owners(), np.diff(table.offsets)
    labelled = np.flatnonzero(counts)
    places = table.boxes / np.tile(table.sizes[:, ::-1], 2)[owners]
    means = [np.bincount(owners, column, len(table))[labelled] / counts[labelled] for column in places.T]
    classes = np.bincount(owners, np.sqrt(table.labels + 2), len(table))[labelled]
    summaries = np.column_stack([*means, classes])
    # A search among thousands of equal points would take their number squared.
    _, kinds, alike = np.unique(summaries @ np.sqrt([2, 3, 5, 7, 11]), return_inverse=True, return_counts=True)
    images, summaries = labelled[alike[kinds] <= MOST_ALIKE], summaries[alike[kinds] <= MOST_ALIKE]
    asking = np.ones(len(images), dtype=bool) if across is None else across[images]
    asked = asking if across is None else ~asking
    if not asking.any() or not asked.any():
        return []
    gaps, nearest = KDTree(summaries[asked]).query(
        summaries[asking], MOST_ALIKE, p=np.inf, distance_upper_bound=SAME_PLACE
    )
    rows, columns = np.nonzero(np.isfinite(gaps) & np.isinf(gaps[:, -1:]))
    first, second = images[asking][rows], images[asked][nearest[rows, columns]]
    return list(zip(first[first != second].tolist(), second[first != second].tolist(), strict=True))


def thumbnail(path: str) -> np.ndarray:
    """[THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3] bytes. The whole file is decoded, so any damage shows."""
    with opened(path) as image:
        image.draft(None, (256, 256))
        return np.asarray(upright_rgb(image).resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR))


def _thumbnail_or_blank(path: str) -> np.ndarray:
    try:
        return thumbnail(path)
    except UserError:
        return np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), dtype=np.uint8)


def look_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two thumbnails differ by no more than compression would make them, and far less than they show."""
    return bool(np.abs(a.astype(int) - b).max() < min(COMPRESSION_LEVELS, np.ptp(a, axis=(0, 1)).max() / 8))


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
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()
