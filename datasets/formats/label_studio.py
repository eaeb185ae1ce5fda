"""Label Studio's own JSON and JSON-MIN: a list of tasks, with places in per cent of the upright picture."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...util.errors import UserError
from ...util.files import read_json
from ..images import SUFFIXES
from .draft import Draft
from .finding import find_images
from .listing import Listing, head_of
from .naming import suffix_of
from .parsing import number, reading, stated_size

CLASS_KEYS = ("rectanglelabels", "polygonlabels", "keypointlabels", "ellipselabels", "brushlabels", "labels")
UPLOAD_PREFIX = re.compile(r"^.*/[0-9a-f]{8}-(?=[^/]+$)")
Region = dict[str, Any]


def find(listing: Listing) -> list[list[str]]:
    def is_export(head: bytes) -> bool:
        return bool(re.match(rb"[^\w{\[]*\[\s*\{", head)) and (b'"original_width"' in head or b'"drafts"' in head)

    files = [path for path in listing.files(".json") if not listing.has_image(path)]
    return listing.by_split_family([path for path in files if is_export(head_of(path, 1 << 20))])


def read(files: list[str], listing: Listing, draft: Draft) -> None:
    for path in files:
        split = listing.split_of_file(path)
        with reading(path, "Label Studio JSON"):
            tasks = [(_image_name(task), _regions(task, path)) for task in read_json(Path(path))]
            draft.leave_out([name for name, regions in tasks if regions is None], "are unlabelled")
            names = [name for name, regions in tasks if regions is not None]
            found = find_images(names, path, split, listing, draft)
            if not any(found):  # The originals, then, which lack what Label Studio puts before an upload's name.
                found = find_images([UPLOAD_PREFIX.sub("", name) for name in names], path, split, listing, draft)
            labelled = (regions for _, regions in tasks if regions is not None)
            for name, file, regions in zip(names, found, labelled, strict=True):
                if not file:
                    draft.add_missing(name, split)
                    continue
                size = stated_size(regions[0]["original_height"], regions[0]["original_width"]) if regions else (0, 0)
                image = draft.add_image(file, split, size, source=path)
                for region in regions:
                    _add_region(draft, image, region)
    draft.number_classes()


def _image_name(task: dict[str, Any]) -> str:
    """From an address such as /data/upload/1/a.jpg, /data/local-files/?d=photos/a.jpg or s3://bucket/a.jpg?key."""
    for value in task.get("data", task).values():
        name = unquote(str(value).rpartition("?d=")[2].partition("?")[0])
        if isinstance(value, str) and suffix_of(name) in SUFFIXES:
            return name
    raise ValueError(f"task {task.get('id', '')} names no image file")


def _regions(task: dict[str, Any], path: str) -> list[Region] | None:
    """The shapes that a person submitted, each with its class and its image's size. None if nobody has."""
    if "data" not in task:  # JSON-MIN
        lists = (value for value in task.values() if isinstance(value, list))
        return [each for values in lists for each in values if isinstance(each, dict) and "original_width" in each]
    done = [each for each in task.get("annotations", ()) if not each.get("was_cancelled")]
    versions = []
    for annotation in [each for each in done if each.get("ground_truth")] or done:
        regions: dict[object, Region] = {}  # A shape and its class may come as two results with one id.
        for index, result in enumerate(annotation["result"]):
            if "original_width" in result:
                size = {key: result[key] for key in ("original_width", "original_height")}
                regions.setdefault(result.get("id", index), size).update(result["value"])
        versions.append(list(regions.values()))
    if any(version != versions[0] for version in versions):
        raise UserError(
            f"{path}: {_image_name(task)} has {len(versions)} annotations. Keep one, or mark it as ground truth."
        )
    return versions[0] if versions else None


def _add_region(draft: Draft, image: int, region: Region) -> None:
    names: list[str] = next((region[key] for key in CLASS_KEYS if region.get(key)), [])
    if len(names) != 1 or "rle" in region or "radiusX" in region:
        raise ValueError(f"a region of {draft.paths[image]} is not a rectangle, polygon or point with one class")
    label, across, down = draft.label_of(names[0]), region["original_width"] / 100, region["original_height"] / 100
    if "height" in region:
        x, y = number(region["x"]) * across, number(region["y"]) * down
        box = (x, y, x + number(region["width"]) * across, y + number(region["height"]) * down)
        draft.add_rotated(image, label, box, number(region.get("rotation") or 0), pivot=(x, y))
    else:
        points = region.get("points") or [(region["x"], region["y"])]
        draft.add_outline(image, label, [[number(x) * across, number(y) * down] for x, y in points])
