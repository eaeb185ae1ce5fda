"""The files under a dataset's folder, listed once."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cache, cached_property
from pathlib import Path

from ...util.errors import UserError
from ...util.files import read_text
from ..copies import comparable
from ..images import SUFFIXES
from .draft import UNSPLIT
from .naming import SPLIT_WORDS, around_split_word, name_key, parts_of, split_named, suffix_of

OUTPUT_FOLDERS = ("runs",)  # Ours and Ultralytics': drawn copies and predicted labels, under the photos' own names.


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """In order, and without hidden files and what a Mac adds to a zip."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None
    return [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]


def walk(root: Path | str, skip: Container[str] = (), seen: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file below `root`, but for those in folders with a name in `skip`. Follows links."""
    if (real := os.path.realpath(root)) not in seen:
        for entry in _entries(root):
            if not entry.is_dir():
                yield entry.path
            elif entry.name not in skip:
                yield from walk(entry.path, skip, seen | {real})


def image_files(*paths: str | Path, suffixes: Container[str] = SUFFIXES) -> list[str]:
    """The files as given, and those with one of the suffixes below each folder. Each comes once."""
    files = []
    for path in map(os.path.expanduser, paths):
        inside = [file for file in walk(path) if suffix_of(file) in suffixes] if os.path.isdir(path) else [path]
        if not inside:
            raise UserError(f"There are no images in {path}.")
        files += inside
    real = cache(os.path.realpath)
    return list({(real(os.path.dirname(file)), os.path.basename(file)): file for file in files}.values())


def folder_of(path: str) -> str:
    return path.rpartition(os.sep)[0]


def is_inside(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def read_lines(path: str) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def head_of(path: str, length: int = 1 << 16) -> bytes:
    """The start of a file, to tell its format by. UTF-16 is recognised too, so that it can be refused by name."""
    try:
        with open(path, "rb") as file:
            return file.read(length).replace(b"\0", b"")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


class Listing:
    def __init__(self, root: Path, image_root: Path | None = None) -> None:
        self.root, self.image_root, self.images_are_given = str(root), str(image_root or root), bool(image_root)
        self._by_suffix = defaultdict(list)
        for path in walk(root, OUTPUT_FOLDERS):
            suffix = suffix_of(path)
            self._by_suffix["image" if suffix in SUFFIXES else suffix].append(path)
        images = self._by_suffix["image"]
        if image_root:
            images = [path for path in walk(image_root, OUTPUT_FOLDERS) if suffix_of(path) in SUFFIXES]
        self._images: dict[str, dict[str, list[str]]] = {}
        for path in images:
            self._images.setdefault(folder_of(path), {}).setdefault(name_key(path), []).append(path)
        self.image_folders = list(self._images)
        self.split_of_folder = cache(self._split_of_folder)
        self._splits_among = cache(_splits_among)

    def files(self, *suffixes: str) -> list[str]:
        return [path for suffix in suffixes for path in self._by_suffix[suffix]]

    def texts_called(self, pattern: str) -> list[str]:
        """The .txt files whose names contain a match, but for label files of images that happen to be called so."""
        search = re.compile(pattern, re.IGNORECASE).search
        named = [path for path in self.files(".txt") if search(path, path.rfind(os.sep))]
        return [path for path in named if not self.has_image(path)]

    def images_in(self, folder: str) -> dict[str, list[str]]:
        """The images in a folder, which may lie outside the dataset's, by their `name_key`."""
        if folder not in self._images:
            found = self._images[folder] = {}
            for entry in _entries(folder) if os.path.isdir(folder) else ():
                if suffix_of(entry.name) in SUFFIXES:
                    found.setdefault(name_key(entry.name), []).append(entry.path)
        return self._images[folder]

    @cached_property
    def _image_names(self) -> set[str]:
        return {name for folder in self.image_folders for name in self._images[folder]}

    @cached_property
    def _folders_by_name(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for folder in self.image_folders:
            folders[comparable(os.path.basename(folder))].append(folder)
        return folders

    def folders_named(self, name: str) -> list[str]:
        """Those that hold images."""
        return self._folders_by_name.get(comparable(name), [])

    def has_image(self, name: str) -> bool:
        return name_key(name) in self._image_names

    def relative(self, path: str) -> str:
        """From the dataset's folder or the images'. A path outside both stays as it is."""
        root = next((root for root in (self.root, self.image_root) if is_inside(path, root)), None)
        return path[len(root) :].lstrip(os.sep) if root else path

    def split_of_file(self, path: str) -> str:
        """The split that an annotation file is named for, or else its folder."""
        folder, name = os.path.split(path)
        return self._splits_among(folder).get(name) or self.split_of_folder(folder)

    def _split_of_folder(self, folder: str) -> str:
        """By the outermost name that has another split's beside it, as `val` in `val/train`. Else by the innermost."""
        split, relative = UNSPLIT, self.relative(folder)
        parent = folder[: len(folder) - len(relative)]
        for name in parts_of(relative) if relative != folder else ():
            siblings = self._splits_among(parent)
            if name in siblings and len({siblings[each] for each in siblings if os.path.isdir(parent + each)}) > 1:
                return siblings[name]
            split, parent = siblings.get(name, split), parent + name + os.sep
        return split

    def by_split_family(self, files: list[str]) -> list[list[str]]:
        """Groups the files whose paths differ only in the word for the split."""
        families = defaultdict(list)
        for path in files:
            words = re.split(r"([a-z]+)", self.relative(path).lower())
            families[tuple("*" if word in SPLIT_WORDS else word for word in words)].append(path)
        return list(families.values())


def _splits_among(folder: str) -> dict[str, str]:
    """The names in a folder that stand for a split: alone, or as the one word in which two of them differ."""
    names = [name for name in os.listdir(folder) if re.search("(?i)train|val|test", name)]
    around, seen = {name: around_split_word(name) for name in names}, defaultdict(set)
    for rest, split in around.values():
        seen[rest].add(split)
    splits = {
        name: split_named(name) or (split if seen[rest] - {split} else UNSPLIT)
        for name, (rest, split) in around.items()
    }
    return {name: split for name, split in splits.items() if split}
