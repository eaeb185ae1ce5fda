"""Recognises a dataset's format from its files, and opens it."""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from ...util import distributed
from ...util.console import say, warn
from ...util.errors import UserError, some
from ...util.files import UNFINISHED
from ..dataset import Dataset
from ..holdout import with_val
from . import coco, cvat, label_studio, labelme, tables, voc, yolo
from .checking import check
from .draft import Draft
from .listing import Listing
from .naming import LABEL_FOLDERS, split_named
from .subsets import settle_splits

# Each has `find(listing)`, which gives the files of every dataset that it sees, and `read(files, listing, draft)`.
FORMATS = {
    "COCO": coco,
    "YOLO": yolo,
    "Pascal VOC": voc,
    "LabelMe": labelme,
    "CVAT XML": cvat,
    "Label Studio JSON": label_studio,
    "CSV": tables,
}
SECONDS_BETWEEN_WORDS = 10.0


def read_dataset(
    data: str | Path, images: str | Path = "", only: str = "", keypoints: int = 0, extras: Sequence[str] = ()
) -> Dataset:
    """Opens a folder or an annotation file, with the splits that it states. All but `only` may be left unread.

    With `keypoints`, each object also has that many points. `extras` names fields of COCO's annotations to keep.
    """
    path = Path(os.path.abspath(Path(data).expanduser()))
    image_root = Path(os.path.abspath(Path(images).expanduser())) if images else None
    if not path.exists():
        raise UserError(f"There is no dataset at {data}. Give its folder as --data.")
    if image_root and not image_root.is_dir():
        raise UserError(f"--images {images} is not a folder.")
    listing = Listing(_dataset_root(path), image_root)
    _refuse_unfinished(Path(listing.root))
    name, files = _choose(path, listing, data)
    if name == "COCO" and only in ("val", "test"):  # COCO's training file alone takes longer than a small evaluation.
        wanted = [file for file in files if listing.split_of_file(file) == only]
        files = wanted or (coco.unlabelled_test(listing) if only == "test" else []) or files
    draft = Draft(extras={each: {} for each in extras})
    FORMATS[name].read(files, listing, draft)
    settle_splits(draft, listing)
    return check(draft, f"{data} ({name})", keypoints)


def open_dataset(
    data: str | Path, images: str | Path = "", only: str = "", keypoints: int = 0, extras: Sequence[str] = ()
) -> Dataset:
    """As `read_dataset`, with a val split held out if the data has none."""
    return with_val(read_dataset(data, images, only, keypoints, extras))


def load_dataset(
    data: str, images: str = "", only: str = "", keypoints: int = 0, extras: Sequence[str] = ()
) -> Dataset:
    """Opens and announces a dataset for a run."""
    return on_main(lambda: announce(open_dataset(data, images, only, keypoints, extras)))


def on_main[T](work: Callable[[], T]) -> T:
    """One process does the work, and all get its result. It sends word meanwhile, so that no other times out."""
    if not distributed.is_main():
        while (result := distributed.from_main(None)) is None:
            pass
        return result
    done = threading.Event()

    def send_word() -> None:
        while not done.wait(SECONDS_BETWEEN_WORDS):
            distributed.from_main(None)

    (messenger := threading.Thread(target=send_word, daemon=True)).start()
    try:
        finished = work()
    finally:
        done.set()
        messenger.join()
    return distributed.from_main(finished)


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


def _refuse_unfinished(root: Path) -> None:
    for folder in (root, root.parent):
        if (folder / UNFINISHED).is_file():
            raise UserError(
                f"{folder} was never finished, as its {UNFINISHED} says. Delete the folder and write it again."
            )


def _dataset_root(path: Path) -> Path:
    """Annotation files often lie one folder down from the images, and from the other splits."""
    folder = path if path.is_dir() else path.parent
    name = folder.name.lower()
    return folder.parent if name in LABEL_FOLDERS or (split_named(name) and path.is_file()) else folder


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
            f"obj.names, Pascal VOC or CVAT XML, LabelMe or Label Studio JSON, or a CSV of boxes.{hint}"
        )
    return candidates[0]
