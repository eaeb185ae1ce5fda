"""COCO JSON: the 2017 layout, and the exports of Roboflow, CVAT and Label Studio."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...util.errors import UserError, some
from ...util.files import read_json
from ...util.structures import Category
from .draft import MODEL_LABELLED, Draft
from .listing import Listing, split_in

SNIFFED_BYTES = 1 << 20
TELLING_KEYS = ((b'"images"', b'"file_name"'), (b'"annotations"', b'"image_id"'))
# COCO's own download holds these beside the boxes.
OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


def find(listing: Listing) -> list[list[str]]:
    files = [path for path in listing.files(".json") if _looks_like_coco(path)]
    files = [path for path in files if not os.path.basename(path).startswith(OTHER_TASKS)] or files
    return listing.by_split_family(files)


def _looks_like_coco(path: str) -> bool:
    name = os.path.basename(path).lower()
    if name.startswith("instances_") or name.endswith(".coco.json"):
        return True
    with open(path, "rb") as file:
        head = file.read(SNIFFED_BYTES).replace(b"\0", b"")  # UTF-16 is found, so that it can be refused by name.
    return any(all(key in head for key in keys) for keys in TELLING_KEYS)


def read(files: list[str], listing: Listing, extras: Sequence[str] = ()) -> Draft:
    draft = Draft(extras={name: {} for name in extras})
    for path in sorted(files, key=lambda path: split_in(listing.relative(path)) != "train"):  # Its class ids win.
        coco = read_json(Path(path), object_hook=partial(_with_box, keep_outline="segmentation" in extras))
        try:
            _add_file(draft, coco, path, split_in(listing.relative(path)), listing)
        except KeyError as error:
            raise UserError(f"{path} is not complete COCO JSON: an entry has no {error}.") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{path} is not COCO JSON with boxes as [x, y, width, height]: {error}.") from None
    return draft


def _with_box(entry: dict[str, Any], keep_outline: bool) -> dict[str, Any]:
    """Outlines are most of COCO's bytes. Dropping each as it is parsed keeps them from ever being held together."""
    outline = entry.get("segmentation") if keep_outline else entry.pop("segmentation", None)
    if outline and isinstance(outline, list) and not entry.get("bbox"):
        xs, ys = ([value for polygon in outline for value in polygon[axis::2]] for axis in (0, 1))
        entry["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)] if xs and ys else []
    return entry


def _key(value: Any) -> Any:
    """An id as it compares: scripts write the same one as 7, 7.0 and "7"."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _add_file(draft: Draft, coco: dict[str, Any], path: str, split: str, listing: Listing) -> None:
    draft.model_labelled |= MODEL_LABELLED in str(coco.get("info", ""))
    labels = _add_classes(draft, coco["categories"], path)
    images: dict[Any, int | None] = {}
    claimed: dict[str, str] = {}
    for image in coco["images"]:
        if _key(image["id"]) in images:
            raise UserError(f"{path} gives the id {image['id']} to two images, so their boxes cannot be told apart.")
        found = listing.find_image(image["file_name"], path, split)
        if found and claimed.setdefault(found, image["file_name"]) != image["file_name"]:
            # Two names led to one file, so one of them is not there.
            draft.add_missing(f"{claimed[found]} or {image['file_name']}", split)
        rows, columns = (round(float(image.get(side) or 0)) for side in ("height", "width"))
        images[_key(image["id"])] = draft.add_image(found, split, (rows, columns), image["id"]) if found else None
        if not found:
            draft.add_missing(image["file_name"], split)
    for row in coco.get("annotations", ()) if split == "test" else coco["annotations"]:
        image_id, category_id = _key(row["image_id"]), _key(row["category_id"])
        if category_id not in labels:
            raise UserError(f"{path}: a box has category_id {category_id}, which is not among {some(list(labels))}.")
        if image_id not in images:
            raise UserError(f"{path}: a box has image_id {image_id}, which is not among the file's images.")
        keypoints = row.get("keypoints")  # Checked only by a run that needs them.
        x, y, width, height = map(float, row.get("bbox") or (_around(keypoints) if keypoints else row["bbox"]))
        if (image := images[image_id]) is not None:
            crowd, area = bool(int(row.get("iscrowd") or 0)), float(row.get("area") or 0)
            added = draft.add_object(image, labels[category_id], (x, y, x + width, y + height), crowd, area)
            if keypoints:
                draft.keypoints[added] = keypoints
            for name, values in draft.extras.items():
                values[added] = row.get(name) or _attribute(row, name)


def _attribute(row: dict[str, Any], name: str) -> Any:
    """CVAT keeps what a labeller typed under `attributes`."""
    return row["attributes"].get(name) if isinstance(row.get("attributes"), dict) else None


def _around(keypoints: list[float]) -> tuple[float, ...]:
    """The box around the labelled keypoints."""
    triples = zip(keypoints[::3], keypoints[1::3], keypoints[2::3], strict=True)
    xs, ys = zip(*([(x, y) for x, y, visibility in triples if visibility] or [(0, 0)]), strict=True)
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def _add_classes(draft: Draft, categories: list[dict[str, Any]], path: str) -> dict[int, int]:
    """This file's category ids to labels. Splits that number a class differently agree on it by name."""
    earlier = list(draft.classes)
    labels: dict[int, int] = {}
    for category in sorted(
        Category(int(entry["id"]), str(entry["name"] or entry["id"]).strip()) for entry in categories
    ):
        if category.id in labels and draft.classes[labels[category.id]].name != category.name:
            raise UserError(f"{path} gives the id {category.id} to two categories.")
        same = [label for label, known in enumerate(draft.classes) if known == category]
        same = same or [label for label, known in enumerate(earlier) if known.name == category.name]
        if not same:
            taken = {known.id for known in draft.classes}
            draft.classes.append(category._replace(id=max(taken) + 1) if category.id in taken else category)
        labels[category.id] = same[-1] if same else len(draft.classes) - 1
    return labels
