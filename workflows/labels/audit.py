"""`wbdetr audit`: ranks a dataset's suspect labels, in suspects.csv and on a page. It changes none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from ...datasets.dataset import Dataset
from ...datasets.formats.discover import announce, read_dataset
from ...datasets.holdout import Earlier, is_own_data, with_val
from ...datasets.scoring.evaluator import Found
from ...datasets.table import AnnotationTable
from ...inference.predictor import Predictor
from ...util.console import warn
from ...util.errors import UserError, some
from ...util.files import completing, write_csv, write_text
from .gallery import gallery
from .predictions import ByPath, FoldsFailed, cross_predict, joined, predict_table
from .suspects import Suspect, find_suspects

DEFAULT_FOLDS = 2  # Ten epochs can be enough to learn most wrong labels by heart.
MIN_SUSPICION = 0.01
COLUMNS = ("file", "split", "kind", "score", "label", "label_box", "model", "model_score", "model_box")


@dataclass(frozen=True)
class Audit:
    table: AnnotationTable  # Every split's readable images.
    splits: list[str]  # Each image's.
    found: Found
    suspects: list[Suspect]
    judges: str  # A sentence on which models judged which images.


def audit(
    predictor: Predictor,
    data: str,
    images: str,
    folds: int | None,
    launch: Mapping[str, Any],
    on_error: Callable[[UserError], None],
) -> Audit:
    """`folds` of 0 lets the model judge its own training images; None means 2 if it was trained on this data."""
    if predictor.config.element == "point":
        raise UserError("audit compares boxes, and this model finds points.")
    dataset, was_trained_on = _open(predictor, data, images)
    tables = {name: dataset.split(name, every_image=False) for name in dataset.errors | dataset.splits}
    # A test split may come without labels.
    tables = {name: _judged_classes(table, predictor) for name, table in tables.items() if len(table.labels)}
    if not any(table.counts().any() for table in tables.values()):
        raise UserError(f"{data} has no boxes of the model's classes: {some(list(predictor.names.values()))}.")
    for problem in dataset.unreadable.values():
        on_error(UserError(problem))
    unreadable = list(dataset.unreadable)
    tables = {name: table.keep_images(~np.isin(table.paths, unreadable)) for name, table in tables.items()}

    by_path: ByPath = {}
    judges = "The model judged every image" + (", those that it was trained on too." if was_trained_on else ".")
    if "train" in tables and (folds := DEFAULT_FOLDS * was_trained_on if folds is None else folds):
        try:
            by_path = cross_predict(predictor, tables["train"], folds, launch, on_error)
            judges = f"Each training image was judged by one of {folds} models that were trained without it."
        except FoldsFailed as reason:
            warn(f"Training again with the run's settings failed: {reason}. The run's own model judges every image.")
    for name, table in tables.items():
        if not (name == "train" and by_path):
            by_path = by_path | predict_table(predictor, table, on_error)
    return rank(tables, by_path, judges)


def rank(tables: Mapping[str, AnnotationTable], by_path: ByPath, judges: str) -> Audit:
    """Images without an entry in `by_path` could not be read."""
    tables = {name: table.keep_images(np.isin(table.paths, list(by_path))) for name, table in tables.items()}
    table = reduce(AnnotationTable.joined, tables.values())
    if not len(table):
        raise UserError("None of the images could be read.")
    found, splits = joined(table, by_path), [name for name, each in tables.items() for _ in range(len(each))]
    suspects = [
        each for each in find_suspects(table, found, np.array(splits) == "train") if each.score >= MIN_SUSPICION
    ]
    return Audit(table, splits, found, suspects, judges)


def _open(predictor: Predictor, data: str, images: str) -> tuple[Dataset, bool]:
    """Also says whether the model was trained on it. A copy in another place is known by its classes."""
    checkpoint, dataset = predictor.checkpoint, read_dataset(data, images)
    earlier = Earlier(checkpoint.split, checkpoint.config.get("coco_path", ""), resumed=True)
    is_own = bool(earlier.data) and is_own_data(dataset, data, earlier)
    was_trained_on = is_own or (bool(checkpoint.metrics) and dataset.classes == checkpoint.classes)
    return announce(with_val(dataset, earlier) if is_own else dataset), was_trained_on


def _judged_classes(table: AnnotationTable, predictor: Predictor) -> AnnotationTable:
    """Objects of classes that the model does not know become crowds, which are neither right nor wrong."""
    if unknown := table.names_missing_from(predictor.classes):
        warn(f"The model does not know {some(unknown)}, so those labels are not judged.")
    return replace(table, crowd=table.crowd | (table.labels_in(predictor.classes)[table.labels] < 0))


def write_audit(result: Audit, folder: Path) -> None:
    with completing(folder):
        write_csv(folder / "suspects.csv", [COLUMNS, *(_row(result, each) for each in result.suspects)])
        html = gallery(result.table, result.splits, result.found, result.suspects, result.judges)
        write_text(folder / "suspects.html", html)


def _row(result: Audit, suspect: Suspect) -> list[object]:
    table, found, row, detection = result.table, result.found, suspect.row, suspect.detection
    label: list[object] = ["", ""]
    model: list[object] = ["", "", ""]
    if row >= 0:
        label = [table.classes[table.labels[row]].name, _corners(table.boxes[row])]
    if detection >= 0:
        score = round(float(found.scores[detection]), 3)
        model = [table.classes[found.labels[detection]].name, score, _corners(found.boxes[detection])]
    place = str(table.paths[suspect.image]), result.splits[suspect.image]
    return [*place, suspect.kind, round(suspect.score, 3), *label, *model]


def _corners(box: np.ndarray) -> str:
    return " ".join(f"{value:.0f}" for value in box)
