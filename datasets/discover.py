"""Recognises a dataset's format from its files, and opens it."""

from pathlib import Path

from ..util.errors import UserError, some
from .checking import Dataset, check
from .formats import coco
from .listing import Listing

FORMATS = {"COCO": coco}


def open_dataset(data: str | Path, images: str | Path = "") -> Dataset:
    path = Path(data).expanduser().absolute()
    if not path.exists():
        raise UserError(f"There is no dataset at {data}. Give its folder as --data.")
    listing = Listing(path, Path(images).absolute() if images else None)
    candidates = [(name, files) for name, reader in FORMATS.items() for files in reader.find(listing)]
    if len(candidates) != 1:
        raise UserError(f"{data} must hold one set of annotations, and holds: {some(candidates)}.")
    name, files = candidates[0]
    return check(FORMATS[name].read(files, listing), f"{data} ({name})")
