"""COCO JSON: the 2017 layout, and the exports of Roboflow, CVAT and Label Studio."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from ...util.errors import UserError, some
from ...util.files import read_json
from ...util.structures import Category
from .draft import MODEL_LABELLED, Draft
from .finding import find_images
from .listing import Listing, head_of
from .parsing import reading, stated_size

SNIFFED_BYTES = 1 << 20
TELLING_KEYS = ((b'"images"', b'"file_name"'), (b'"annotations"', b'"image_id"'))
TEST_IMAGES = "image_info_test"  # COCO's test split comes without its boxes.
OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")  # In COCO's own download.


def find(listing: Listing) -> list[list[str]]:
    named = [path for path in listing.files(".json") if not listing.has_image(path)]
    files = [path for path in named if not os.path.basename(path).startswith(OTHER_TASKS) and _looks_like_coco(path)]
    return listing.by_split_family(files or unlabelled_test(listing) or list(filter(_looks_like_coco, named)))


def unlabelled_test(listing: Listing) -> list[str]:
    """The file that lists COCO's test images, if there is one. The server scores test-dev, so that comes first."""
    files = [path for path in listing.files(".json") if os.path.basename(path).startswith(TEST_IMAGES)]
    return sorted(files, key=lambda path: ("-dev" in os.path.basename(path), path))[-1:]


def _looks_like_coco(path: str) -> bool:
    name = os.path.basename(path).lower()
    if name.startswith("instances_") or name.endswith(".coco.json"):
        return True
    head = head_of(path, SNIFFED_BYTES)
    return not head.lstrip().startswith(b"[") and any(all(key in head for key in keys) for keys in TELLING_KEYS)


def read(files: list[str], listing: Listing, draft: Draft) -> None:
    for path in sorted(files, key=lambda path: listing.split_of_file(path) != "train"):  # Its class ids win.
        with reading(path, "COCO JSON with boxes as [x, y, width, height]"):
            coco = read_json(Path(path), object_hook=partial(_with_box, keep_outline="segmentation" in draft.extras))
            _add_file(draft, coco, path, listing)


def _with_box(entry: dict[str, Any], keep_outline: bool) -> dict[str, Any]:
    """Outlines are most of COCO's bytes. Dropping each as it is parsed keeps them from ever being held together."""
    outline = entry.get("segmentation") if keep_outline else entry.pop("segmentation", None)
    if outline and isinstance(outline, list) and not entry.get("bbox"):
        xs, ys = ([value for polygon in outline for value in polygon[axis::2]] for axis in (0, 1))
        entry["bbox"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)] if xs and ys else []
    # CVAT, which gives every shape `attributes`, calls any brushed mask a crowd.
    if isinstance(outline, dict) and isinstance(attributes := entry.get("attributes"), dict):
        entry["iscrowd"] = any(str(attributes.get(key)).lower() in ("true", "1") for key in ("is_crowd", "iscrowd"))
    return entry


def _key(value: Any) -> Any:
    """An id as it compares: scripts write the same one as 7, 7.0 and "7"."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _add_file(draft: Draft, coco: dict[str, Any], path: str, listing: Listing) -> None:
    split, about = listing.split_of_file(path), str(coco.get("info", ""))
    draft.model_labelled |= MODEL_LABELLED in about
    draft.states_stored_sizes |= "Label Studio" in about
    labels = _add_classes(draft, coco["categories"], path)
    images: dict[Any, int | None] = {}
    names = [image["file_name"] for image in coco["images"]]
    for image, found in zip(coco["images"], find_images(names, path, split, listing, draft), strict=True):
        if _key(image["id"]) in images:
            raise UserError(f"{path} gives the id {image['id']} to two images, so their boxes cannot be told apart.")
        size = stated_size(image.get("height"), image.get("width"))
        images[_key(image["id"])] = draft.add_image(found, split, size, image["id"], path) if found else None
        if not found:
            draft.add_missing(image["file_name"], split)
    for row in coco.get("annotations", ()) if split == "test" else coco["annotations"]:
        image_id, category_id = _key(row["image_id"]), _key(row["category_id"])
        if category_id not in labels:
            raise UserError(f"{path}: a box has category_id {category_id}, which is not among {some(list(labels))}.")
        if image_id not in images:
            raise UserError(f"{path}: a box has image_id {image_id}, which is not among the file's images.")
        if (image := images[image_id]) is not None:
            _add_object(draft, image, labels[category_id], row)


def _add_object(draft: Draft, image: int, label: int, row: dict[str, Any]) -> None:
    keypoints = row.get("keypoints")  # Checked only by a run that needs them.
    x, y, width, height = map(float, row.get("bbox") or (_around(keypoints) if keypoints else row["bbox"]))
    box, area = (x, y, x + width, y + height), float(row.get("area") or 0)
    # CVAT keeps a box's angle, and what a labeller typed, under `attributes`.
    attributes = row["attributes"] if isinstance(row.get("attributes"), dict) else {}
    if attributes and (degrees := float(attributes.get("rotation") or 0)):
        added = draft.add_rotated(image, label, box, degrees, area=area)
    else:
        added = draft.add_object(image, label, box, bool(int(row.get("iscrowd") or 0)), area)
    if keypoints:
        draft.keypoints[added] = keypoints
    for name, values in draft.extras.items():
        if value := row.get(name) or attributes.get(name):
            values[added] = value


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
