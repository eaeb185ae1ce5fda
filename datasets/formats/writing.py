"""Writes datasets in the COCO and YOLO layouts, with upright images, for labelling tools and for `--data`."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import yaml

from ...util.console import Progress
from ...util.errors import UserError
from ...util.files import completing, write_json, write_text
from ..geometry import to_xywh
from ..images import opened, orientation, upright_rgb
from ..scoring.evaluator import as_keypoints
from ..table import AnnotationTable
from .draft import MODEL_LABELLED

MODEL_LABELLED_NOTE = f"These boxes are {MODEL_LABELLED}. Remove this note once a person has checked them."


def require_empty(folder: Path) -> None:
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


def _copy_images(table: AnnotationTable, folder: Path) -> list[str]:
    """Returns the new names. An image with an EXIF rotation is saved upright, since many tools ignore the tag."""
    folder.mkdir(parents=True, exist_ok=True)
    unique, names = UniqueStems(), []
    with Progress(f"Writing {folder}") as progress:
        for path in table.paths.tolist():
            names.append(unique(path) + Path(path).suffix)
            with opened(path) as image:
                upright = upright_rgb(image) if orientation(image) != 1 else None
            if upright:
                upright.save(folder / names[-1], quality=95)
            else:
                shutil.copyfile(path, folder / names[-1])
            progress.show(len(names) / len(table))
    return names


def write_coco(splits: Mapping[str, AnnotationTable], folder: Path, keep_ids: bool, model_labelled: bool) -> None:
    with completing(folder):
        for split, table in splits.items():
            names = _copy_images(table, folder / f"{split}2017")
            ids = table.ids if keep_ids else np.arange(1, len(table) + 1)
            columns = (
                ids[table.owners()],
                table.labels,
                to_xywh(table.boxes).round(4),
                table.areas.round(4),
                table.crowd,
            )
            rows = enumerate(zip(*(column.tolist() for column in columns), strict=True), 1)
            points = [[]] * len(table.labels) if table.points is None else table.points.round(4).tolist()
            coco = {
                "info": {"description": MODEL_LABELLED_NOTE if model_labelled else ""},
                "licenses": [],
                "categories": [category._asdict() for category in table.classes],
                "images": [
                    {"id": image, "file_name": name, "width": width, "height": height}
                    for image, name, (height, width) in zip(ids.tolist(), names, table.sizes.tolist(), strict=True)
                ],
                "annotations": [
                    {"id": n, "image_id": image, "category_id": table.classes[label].id, "bbox": box, "area": area}
                    | {"iscrowd": int(crowd), "segmentation": []}
                    | as_keypoints(points[n - 1])
                    | ({} if table.numbers is None else {"number": str(table.numbers[n - 1])})
                    for n, (image, label, box, area, crowd) in rows
                ],
            }
            write_json(folder / "annotations" / f"instances_{split}2017.json", coco)


def write_yolo(table: AnnotationTable, folder: Path) -> None:
    """One model-labelled split. YOLO numbers classes from 0, in the order of the table's."""
    with completing(folder):
        (folder / "labels" / "train").mkdir(parents=True)
        for image, name in enumerate(_copy_images(table, folder / "images" / "train")):
            boxes, labels = table.objects(image)
            centred = np.concatenate([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], axis=1)
            fractions = centred / np.tile(table.sizes[image, ::-1], 2)
            lines = (
                "{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(label, *box)
                for label, box in zip(labels, fractions, strict=True)
            )
            (folder / "labels" / "train" / name).with_suffix(".txt").write_text("".join(lines))
        names = dict(enumerate(category.name for category in table.classes))
        description = {"description": MODEL_LABELLED_NOTE, "train": "images/train", "names": names}
        write_text(folder / "data.yaml", yaml.safe_dump(description, sort_keys=False, allow_unicode=True))
