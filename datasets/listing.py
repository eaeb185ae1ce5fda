"""The files under a folder, listed once, and the ways to find an image among them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..util.errors import UserError, some
from .draft import UNSPLIT
from .images import SUFFIXES

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def walk(root: Path | str, seen: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file below `root`, in order. Follows links, and passes over hidden files and what a Mac adds to a zip."""
    real = os.path.realpath(root)
    if real in seen:
        return
    try:
        entries = sorted(os.scandir(root), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {root}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from walk(entry.path, seen | {real})
        else:
            yield entry.path


def suffix_of(path: str) -> str:
    return path[path.rfind(".") :].lower()


def name_key(path: str) -> str:
    """A file's name without its image or label suffix, as it compares between Windows, a Mac and Linux."""
    name = path[max(path.rfind("/"), path.rfind("\\")) + 1 :]
    if (suffix := suffix_of(name)) in SUFFIXES or suffix in (".txt", ".xml"):
        name = name[: -len(suffix)]
    return unicodedata.normalize("NFC", name).casefold()


def split_in(relative_path: str) -> str:
    """The split that a file's or folder's name speaks of, the innermost first."""
    words = re.findall(r"[a-z]+", relative_path.lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), UNSPLIT)


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]", unicodedata.normalize("NFC", path))


class Listing:
    def __init__(self, root: Path, image_root: Path | None = None) -> None:
        self.root = root
        self._by_suffix = defaultdict(list)
        for path in walk(root):
            suffix = suffix_of(path)
            self._by_suffix["image" if suffix in SUFFIXES else suffix].append(path)
        self.image_root = image_root or root
        self.images = self._by_suffix["image"]
        if image_root:
            self.images = [path for path in walk(image_root) if suffix_of(path) in SUFFIXES]
        self._by_name = defaultdict(list)
        for path in self.images:
            self._by_name[name_key(path)].append(path)

    def files(self, *suffixes: str) -> list[str]:
        return [path for suffix in suffixes for path in self._by_suffix[suffix]]

    def relative(self, path: str) -> str:
        root = self.root if path.startswith(f"{self.root}{os.sep}") else self.image_root
        return path[len(str(root)) + 1 :]

    def split_of_folder(self, path: str) -> str:
        return split_in(os.path.dirname(self.relative(path)))

    def find_image(self, name: str, source: str, split: str = UNSPLIT) -> str | None:
        """The image that the annotation file `source` means by `name`, which may be a path on another machine."""
        candidates = self._by_name.get(name_key(name), [])
        if len(candidates) <= 1:
            return candidates[0] if candidates else None
        wanted, home = _parts(name)[::-1], _parts(source)

        def fit(path: str) -> tuple[object, ...]:
            parts = _parts(path)
            same_tail = len(os.path.commonprefix([parts[::-1], wanted]))
            same_folders = len(os.path.commonprefix([parts[-2::-1], wanted[1:]]))
            same_split = self.split_of_folder(path) == split
            usual_place = bool({"images", "JPEGImages"} & set(parts))
            return same_folders, same_split, same_tail, len(os.path.commonprefix([parts, home])), usual_place

        fits = [fit(path) for path in candidates]
        best = [path for path, each in zip(candidates, fits, strict=True) if each == max(fits)]
        if len(best) > 1:
            raise UserError(f"{source} could mean any of {some(best)}. Say which folder with --images.")
        return best[0]
