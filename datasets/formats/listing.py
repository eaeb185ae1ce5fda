"""The files under a folder, listed once, and the ways to find an image among them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path

from ...util.errors import UserError, some
from ...util.files import read_text
from ..images import SUFFIXES
from .draft import UNSPLIT

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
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


def image_files(*paths: str | Path, suffixes: Container[str] = SUFFIXES) -> list[str]:
    """The files as given, and those with one of the suffixes below each folder. Each comes once."""
    files = []
    for path in map(os.path.expanduser, paths):
        inside = [file for file in walk(path) if suffix_of(file) in suffixes] if os.path.isdir(path) else [path]
        if not inside:
            raise UserError(f"There are no images in {path}.")
        files += inside
    return list({os.path.abspath(file): file for file in files}.values())


def name_key(path: str) -> str:
    """A file's name without its image or label suffix, as it compares between Windows, a Mac and Linux."""
    name = path[max(path.rfind("/"), path.rfind("\\")) + 1 :]
    if (suffix := suffix_of(name)) in SUFFIXES or suffix in (".txt", ".xml"):
        name = name[: -len(suffix)]
    return unicodedata.normalize("NFC", name).casefold()


def folder_of(path: str) -> str:
    return path.rpartition(os.sep)[0]


@cache
def split_in(relative_path: str) -> str:
    """The split that a file's or folder's name speaks of, the innermost first."""
    words = re.findall(r"[a-z]+", relative_path.lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), UNSPLIT)


def parts_of(path: str) -> list[str]:
    return re.split(r"[/\\]", unicodedata.normalize("NFC", path))


def _shared_start(a: list[str], b: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, a, b)))


def read_lines(path: str) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


class Listing:
    def __init__(self, root: Path, image_root: Path | None = None) -> None:
        self.root, self.image_root = str(root), str(image_root or root)
        self._by_suffix = defaultdict(list)
        for path in walk(root):
            suffix = suffix_of(path)
            self._by_suffix["image" if suffix in SUFFIXES else suffix].append(path)
        self.images = self._by_suffix["image"]
        if image_root:
            self.images = [path for path in walk(image_root) if suffix_of(path) in SUFFIXES]
        self._by_name: dict[str, dict[str, list[str]]] = defaultdict(dict)  # Name, then folder.
        for path in self.images:
            self._by_name[name_key(path)].setdefault(folder_of(path), []).append(path)
        self._splits_with_images = {self.split_of_folder(path) for path in self.images}

    def files(self, *suffixes: str) -> list[str]:
        return [path for suffix in suffixes for path in self._by_suffix[suffix]]

    def relative(self, path: str) -> str:
        return path.removeprefix(self.root if path.startswith(self.root + os.sep) else self.image_root).lstrip(os.sep)

    def split_of_folder(self, path: str) -> str:
        return split_in(folder_of(self.relative(path)))

    def by_split_family(self, files: list[str]) -> list[list[str]]:
        """Groups the files whose paths differ only in the word for the split."""
        families = defaultdict(list)
        for path in files:
            words = re.split(r"([a-z]+)", self.relative(path).lower())
            families[tuple("*" if word in SPLIT_WORDS else word for word in words)].append(path)
        return list(families.values())

    def listed_splits(self) -> dict[str, str]:
        """Image names to splits, from the train.txt, val.txt and test.txt of Darknet or of VOC's ImageSets/Main."""
        lists = [
            path
            for path in self.files(".txt")
            if name_key(path) in SPLIT_WORDS
            and not self.has_image(path)
            and os.path.basename(folder_of(path)) not in ("Segmentation", "Layout", "Action")
        ]
        # trainval.txt holds the val images too, so the training lists go first and the others overrule them.
        lists.sort(key=lambda path: ("train", "test", "val").index(SPLIT_WORDS[name_key(path)]))
        return {name_key(line): SPLIT_WORDS[name_key(path)] for path in lists for line in read_lines(path)}

    def has_image(self, name: str) -> bool:
        return name_key(name) in self._by_name

    def find_image(self, name: str, source: str, split: str = UNSPLIT) -> str | None:
        """The image that the annotation file `source` means by `name`, which may be a path on another machine."""
        by_folder = self._by_name.get(name_key(name), {})
        wanted, home = parts_of(name), folder_of(source)
        candidates = next(iter(by_folder.values()), [])
        if len(by_folder) > 1:  # Frames of many videos can share one name, so try the usual places before all.
            beside = os.sep.join("images" if part == "labels" else part for part in home.split(os.sep))
            bases = [beside, home, *([self.image_root, f"{self.image_root}{os.sep}images"] if wanted[1:] else [])]
            usual = (by_folder.get(os.sep.join([base, *wanted[:-1]])) for base in bases)
            candidates = next((paths for paths in usual if paths), []) or [
                path for paths in by_folder.values() for path in paths
            ]
        if len(candidates) > 1:
            fits = {path: self._fit(path, wanted, source, split) for path in candidates}
            best = max(fits.values())
            candidates = [path for path in candidates if fits[path] == best]
        if len(candidates) > 1:
            raise UserError(f"{source} could mean any of {some(candidates)}. Remove one, or narrow it with --images.")
        if not candidates:
            return None
        # A namesake in another split's folder is another picture.
        found = self.split_of_folder(candidates[0])
        stranger = found and split and found != split and split in self._splits_with_images
        return None if stranger and split_in("/".join(wanted[:-1])) != found else candidates[0]

    def _fit(self, path: str, wanted: list[str], source: str, split: str) -> tuple[int, ...]:
        parts = parts_of(path)
        return (
            _shared_start(parts[-2::-1], wanted[-2::-1]),
            self.split_of_folder(path) == split,
            parts[-1] == wanted[-1],
            _shared_start(parts, parts_of(source)),
            os.path.splitext(parts[-1])[0] == os.path.splitext(wanted[-1])[0],
            bool({"images", "JPEGImages"} & set(parts_of(self.relative(path)))),
        )
