"""Writes datasets in the COCO and YOLO layouts, with upright images, for labelling tools and for `--data`."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ...util.console import Progress
from ...util.errors import UserError
from ...util.files import UNFINISHED, completing, write_json, write_text
from ...util.structures import Category
from ..geometry import to_xywh
from ..holdout import held_out
from ..images import opened, orientation, upright_rgb
from ..scoring.evaluator import as_keypoints
from ..table import AnnotationTable
from .draft import MODEL_LABELLED
from .naming import suffix_of
from .yolo_description import UNSPLIT_NOTE

COMMON_SUFFIXES = (".jpg", ".jpeg", ".png")
MODEL_LABELLED_NOTE = f"These boxes are {MODEL_LABELLED}. Remove this note once a person has checked them."


def require_empty(folder: Path) -> None:
    if (folder / UNFINISHED).exists():
        raise UserError(f"{folder} holds what a stopped job left. Delete it, or choose another --output_dir.")
    if folder.exists() and (not folder.is_dir() or any(not each.name.startswith(".") for each in folder.iterdir())):
        raise UserError(f"{folder} is not empty, and nothing is ever overwritten. Choose another --output_dir.")


class UniqueStems:
    """Gives each file a stem that no other has had, even where case and suffix do not tell files apart."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def __call__(self, path: str | Path) -> str:
        stem = unique = Path(path).stem.lstrip(".")
        while unique.casefold() in self._uses:
            self._uses[stem.casefold()] += 1
            unique = f"{stem}_{self._uses[stem.casefold()]}"
        self._uses[unique.casefold()] = 1
        return unique


def _copy_images(table: AnnotationTable, folder: Path, for_any_tool: bool) -> list[str]:
    """Returns the new names. An image with an EXIF rotation is saved upright, since many tools ignore the tag.

    With `for_any_tool` all become JPEG or PNG, with a suffix in lower case, which is all that some importers look for.
    """
    folder.mkdir(parents=True, exist_ok=True)
    unique, names = UniqueStems(), []
    with Progress(f"Writing {folder}") as progress:
        for path in table.paths.tolist():
            suffix = new_suffix = suffix_of(path) if for_any_tool else Path(path).suffix
            with opened(path) as image:
                if for_any_tool and suffix not in COMMON_SUFFIXES:
                    new_suffix = ".jpg" if image.format in ("JPEG", "MPO", "HEIF", "AVIF") else ".png"
                names.append(unique(os.fsencode(path).decode(errors="replace")) + new_suffix)
                if orientation(image) != 1 or new_suffix != suffix:
                    upright_rgb(image).save(folder / names[-1], quality=95)
                else:
                    shutil.copyfile(path, folder / names[-1])
            progress.show(len(names) / len(table))
    return names


def _for_labelling_tools(table: AnnotationTable) -> AnnotationTable:
    """CVAT wants each name once, and reads the id 0 as no label."""
    classes = sorted({category.name: category for category in table.classes}.values())
    shift = int(any(category.id == 0 for category in classes))
    return replace(table.relabelled(classes), classes=[Category(id + shift, name) for id, name in classes])


def write_coco(splits: Mapping[str, AnnotationTable], folder: Path, keep_ids: bool, model_labelled: bool) -> None:
    """Without `keep_ids`, images are numbered anew. If a model labelled them too, they are made fit for any tool."""
    for_tools = model_labelled and not keep_ids
    with completing(folder):
        (folder / "images").mkdir(exist_ok=True)
        for split, table in splits.items():
            table = _for_labelling_tools(table) if for_tools else table
            names = _copy_images(table, folder / f"{split}2017", for_tools)
            with suppress(OSError):  # CVAT's importer looks for them here. Without links it still takes the boxes.
                (folder / "images" / f"{split}2017").symlink_to(Path("..", f"{split}2017"), target_is_directory=True)
            coco = _as_coco(table if keep_ids else replace(table, ids=np.arange(1, len(table) + 1)), names)
            about = {"info": {"description": MODEL_LABELLED_NOTE if model_labelled else ""}, "licenses": []}
            write_json(folder / "annotations" / f"instances_{split}2017.json", about | coco)


def _as_coco(table: AnnotationTable, names: list[str]) -> dict[str, Any]:
    columns = (
        table.ids[table.owners()],
        table.labels,
        to_xywh(table.boxes).round(4),
        table.areas.round(4),
        table.crowd,
    )
    annotations = [
        {"id": n, "image_id": image, "category_id": table.classes[label].id, "bbox": box, "area": area}
        | {"iscrowd": int(crowd), "segmentation": []}
        for n, (image, label, box, area, crowd) in enumerate(zip(*(each.tolist() for each in columns), strict=True), 1)
    ]
    for row, points in zip(annotations, [] if table.points is None else table.points.round(4).tolist(), strict=False):
        row |= as_keypoints(points)
    for name in table.extra_names():
        for row, value in zip(annotations, table.extra(name), strict=True):
            row |= {} if value is None else {name: value}
    return {
        "categories": [category._asdict() for category in table.classes],
        "images": [
            {"id": image, "file_name": name, "width": width, "height": height}
            for image, name, (height, width) in zip(table.ids.tolist(), names, table.sizes.tolist(), strict=True)
        ],
        "annotations": annotations,
    }


def write_yolo(table: AnnotationTable, folder: Path) -> None:
    """Model-labelled and unsplit, in the one layout that Ultralytics, CVAT and Label Studio all import.

    Label Studio wants flat folders and a classes.txt. Ultralytics wants a `val`. CVAT takes any key that it does not
    know for a subset, so notes are comments, and imports an image once for each subset, so no image is in both.
    """
    table = _for_labelling_tools(table)
    with completing(folder):
        names = _copy_images(table, folder / "images", for_any_tool=True)
        (folder / "labels").mkdir(exist_ok=True)
        for image, name in enumerate(names):
            boxes, labels = table.objects(image)
            centred = np.concatenate([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], axis=1)
            rows = zip(labels, centred / np.tile(table.sizes[image, ::-1], 2), strict=True)
            text = "".join("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(label, *box) for label, box in rows)
            (folder / "labels" / name).with_suffix(".txt").write_text(text)
        is_val = held_out(names)
        for split, chosen in (("train", ~is_val | is_val.all()), ("val", is_val)):
            write_text(folder / f"{split}.txt", "".join(f"./images/{name}\n" for name in compress(names, chosen)))
        classes = [" ".join(category.name.split()) for category in table.classes]
        write_text(folder / "classes.txt", "".join(f"{name}\n" for name in classes))
        description = {"train": "train.txt", "val": "val.txt", "names": dict(enumerate(classes))}
        text = yaml.safe_dump(description, sort_keys=False, allow_unicode=True)
        write_text(folder / "data.yaml", f"# {MODEL_LABELLED_NOTE}\n# {UNSPLIT_NOTE}\n{text}")
