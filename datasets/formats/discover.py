"""Recognises a dataset's format from its files, and opens it."""

import os
from pathlib import Path

from ...util import distributed
from ...util.console import say, warn
from ...util.errors import UserError, some
from . import coco, voc, wheat, yolo
from .checking import Dataset, check
from .listing import SPLIT_WORDS, Listing, split_in

# Each has `find(listing)`, which gives the files of every dataset that it recognises, and `read(files, listing)`.
FORMATS = {"COCO": coco, "YOLO": yolo, "Pascal VOC": voc, "Global Wheat": wheat}
LABEL_FOLDERS = ("annotations", "labels")


def open_dataset(
    data: str | Path, images: str | Path = "", only: str = "", keypoints: int = 0, outlines: bool = False
) -> Dataset:
    """Opens a folder or an annotation file. Splits other than `only`, if that is given, may be left unread.

    With `keypoints`, each object also has that many points. With `outlines`, COCO's segmentations are kept.
    """
    path = Path(os.path.abspath(Path(data).expanduser()))
    image_root = Path(os.path.abspath(Path(images).expanduser())) if images else None
    if not path.exists():
        raise UserError(f"There is no dataset at {data}. Give its folder as --data.")
    if image_root and not image_root.is_dir():
        raise UserError(f"--images {images} is not a folder.")
    listing = Listing(_dataset_root(path), image_root)
    name, files = _choose(path, listing, data)
    if name == "COCO" and only in ("val", "test"):  # COCO's training file alone takes longer than a small evaluation.
        files = [file for file in files if split_in(listing.relative(file)) == only] or files
    draft = coco.read(files, listing, outlines) if name == "COCO" else FORMATS[name].read(files, listing)
    return check(draft, f"{data} ({name})", keypoints)


def load_dataset(data: str, images: str = "", only: str = "", keypoints: int = 0) -> Dataset:
    """Opens and announces a dataset for a run. One process reads the files, and the others get its arrays."""
    dataset = distributed.from_main(open_dataset(data, images, only, keypoints) if distributed.is_main() else None)
    assert dataset is not None
    return announce(dataset)


def announce(dataset: Dataset) -> Dataset:
    """Says what was found, and what was done about it."""
    counts = ", ".join(f"{len(table):,} {name}" for name, table in dataset.splits.items())
    labelled = ", model-labelled" if dataset.model_labelled else ""
    say(f"Data: {dataset.description}{labelled}. Images: {counts or 'none'}. Classes: {len(dataset.classes)}.")
    for note in dataset.notes:
        say(note)
    for warning in dataset.warnings:
        warn(warning)
    return dataset


def _dataset_root(path: Path) -> Path:
    """Annotation files often lie one folder down from the images, and from the other splits."""
    folder = path if path.is_dir() else path.parent
    name = folder.name.lower()
    return folder.parent if name in LABEL_FOLDERS or (name in SPLIT_WORDS and path.is_file()) else folder


def _choose(path: Path, listing: Listing, data: str | Path) -> tuple[str, list[str]]:
    candidates = [(name, files) for name, reader in FORMATS.items() for files in reader.find(listing)]
    if str(path) != listing.root:
        meant = [each for each in candidates if any(Path(file).is_relative_to(path) for file in each[1])]
        if path.is_file() and not meant:
            by_suffix = {".json": "COCO", ".txt": "YOLO", ".names": "YOLO"}.get(path.suffix.lower())
            meant = [(by_suffix, [str(path)])] if by_suffix else []
        candidates = meant if path.is_file() else meant or candidates
    if len(candidates) > 1:
        shown = "".join(f"\n  {name}: {some(files, limit=3)}" for name, files in candidates[:20])
        raise UserError(f"{data} holds several sets of annotations. Give a file of one of them as --data:{shown}")
    if not candidates:
        archives = listing.files(".zip", ".tar", ".gz", ".7z")
        hint = f" Unpack {archives[0]} first." if archives else ""
        raise UserError(
            f"{data} holds no annotations that can be read: COCO JSON, YOLO labels with a data.yaml, classes.txt or "
            f"obj.names, Pascal VOC XML, or a Global Wheat CSV.{hint}"
        )
    return candidates[0]
