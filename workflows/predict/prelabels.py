"""Detections as a model-labelled dataset, to correct in a labelling tool or to train on."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ...datasets import images
from ...datasets.formats.checking import tabulate
from ...datasets.formats.draft import Draft
from ...datasets.formats.naming import suffix_of
from ...datasets.formats.writing import write_coco, write_yolo
from ...datasets.scoring.evaluator import as_keypoints
from ...inference.detections import Detections
from ...inference.sources import File, Original
from ...util.errors import UserError
from ...util.structures import Category


class PreLabels:
    def __init__(self, classes: Sequence[Category]) -> None:
        self._draft = Draft(list(classes))
        self._label_of = {category.id: label for label, category in enumerate(classes)}
        self._originals: list[Original] = []

    def add(self, found: Detections) -> None:
        image = self._draft.add_image("", "train", found.size)
        self._originals.append(found.original.lightened())
        for number, (box, category) in enumerate(zip(found.boxes.tolist(), found.labels.tolist(), strict=True)):
            added = self._draft.add_object(image, self._label_of[category], box)
            if found.points is not None:
                self._draft.keypoints[added] = as_keypoints(found.points[number].tolist())["keypoints"]

    def write(self, folder: Path, layout: str, on_error: Callable[[UserError], None] | None = None) -> None:
        """As "coco" or "yolo". An image that has changed or gone is left out, if there is an `on_error` to tell."""
        with TemporaryDirectory() as scratch:
            for image, original in enumerate(self._originals):
                try:
                    self._draft.paths[image] = _own_file(original, Path(scratch, str(image)))
                except UserError as error:
                    if on_error is None:
                        raise
                    on_error(error)
            if not any(self._draft.paths):
                return
            keypoints = len(next(iter(self._draft.keypoints.values()), ())) // 3
            table, _ = tabulate(self._draft, self._draft.sizes(), keypoints)
            table = table.keep_images(np.array(self._draft.paths) != "")
            if layout == "coco":
                write_coco({"train": table}, folder, keep_ids=False, model_labelled=True)
            else:
                write_yolo(table, folder)


def stem_of(original: Original) -> str:
    return Path(original.source or "image").stem + ("" if original.page is None else f"_page{original.page}")


def _own_file(original: Original, scratch: Path) -> str:
    """A file that holds this picture alone, under a suffix that datasets use."""
    if isinstance(original, File) and original.page is None and suffix_of(original.stamp.path) in images.SUFFIXES:
        return original.stamp.unchanged_path()
    scratch.mkdir()
    original.picture().save(path := scratch / f"{stem_of(original)}.png")
    return str(path)
