"""LabelMe's JSON, one file for each image. An object's box is the extent of its shape."""

import math
import re
from pathlib import Path
from typing import Any

from ...util.files import read_json
from ..geometry import Polygon
from ..headers import map_files
from .draft import UNSPLIT, Draft
from .finding import pair_by_either_name
from .listing import Listing, folder_of, head_of
from .parsing import number, reading, stated_size

KIND = "LabelMe JSON"


def find(listing: Listing) -> list[list[str]]:
    """A damaged file is known by its image's name, so that it is refused and not passed over."""
    files, folders = [], set()
    for path in listing.files(".json"):
        if folder_of(path) in folders and listing.has_image(path):
            continue
        if re.search(rb'"shapes"\s*:\s*\[|"image(Path|Data)"\s*:', head_of(path)):
            files.append(path)
            folders.add(folder_of(path))
    files += [path for path in listing.files(".json") if folder_of(path) in folders and listing.has_image(path)]
    return [sorted(set(files))] if files else []


def read(files: list[str], listing: Listing, draft: Draft) -> None:
    contents = dict(zip(files, map_files(_read_file, files, "Reading labels"), strict=True))
    names = {path: str(content.get("imagePath") or "") for path, content in contents.items()}
    for found, path in pair_by_either_name(names, listing, draft).items():
        with reading(path, KIND):
            size = stated_size(contents[path].get("imageHeight"), contents[path].get("imageWidth"))
            _add_shapes(draft, draft.add_image(found, UNSPLIT, size, source=path), contents[path]["shapes"])
    draft.number_classes()


def _read_file(path: str) -> dict[str, Any]:
    with reading(path, KIND):
        return {key: value for key, value in read_json(Path(path)).items() if key != "imageData"}


def _add_shapes(draft: Draft, image: int, shapes: list[dict[str, Any]]) -> None:
    parts: dict[object, tuple[int, list[Polygon]]] = {}  # One object's polygons share a class and a group.
    for index, shape in enumerate(shapes):
        label, kind = draft.label_of(str(shape["label"])), shape.get("shape_type") or "polygon"
        points = [[number(x), number(y)] for x, y in shape["points"]]
        if kind == "polygon":
            key = index if shape.get("group_id") is None else (label, shape["group_id"])
            parts.setdefault(key, (label, []))[1].append(points)
        elif kind == "circle":
            (x, y), radius = points[0], math.dist(*points)
            draft.add_object(image, label, (x - radius, y - radius, x + radius, y + radius))
        else:
            draft.add_outline(image, label, points)
    for label, polygons in parts.values():
        draft.add_polygons(image, label, polygons)
