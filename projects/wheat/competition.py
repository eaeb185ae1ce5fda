"""Kaggle's Global Wheat Detection: its metric and its submission file, for any detector."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...datasets.geometry import iou_table, pair_in_order, to_xywh
from ...datasets.table import AnnotationTable
from ...inference.detections import Detections
from ...inference.predictor import Predictor
from ...inference.sources import take
from ...util.console import Progress
from ...util.errors import UserError
from ...workflows.failures import Failures, each_photo

THRESHOLDS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75)
FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


def image_score(found: np.ndarray, truth: np.ndarray) -> float:
    """TP / (TP + FP + FN), as a mean over the IoU thresholds. Boxes are xyxy, and `found` is best first."""
    if not len(found) and not len(truth):
        return 1.0
    iou = iou_table(found, truth)
    hits = np.array([(pair_in_order(iou * (iou > threshold)) >= 0).sum() for threshold in THRESHOLDS])
    return float((hits / (len(found) + len(truth) - hits)).mean())


def score(predictor: Predictor, table: AnnotationTable, threshold: float | None) -> float:
    """The mean over the table's images. The metric knows no classes."""
    _require_boxes(predictor)
    scores = []
    with Progress("Scoring") as progress:
        for image, found in enumerate(predictor.stream(map(take, table.paths.tolist()), threshold)):
            scores.append(image_score(found.boxes.numpy(), table.objects(image)[0]))
            progress.show(image / len(table))
    return float(np.mean(scores))


def write_submission(predictor: Predictor, paths: Sequence[str], threshold: float | None, output: Path) -> None:
    """`output` appears only when every image is in it. Until then the rows gather in a file named incomplete."""
    _require_boxes(predictor)
    ids, failures = _image_ids(paths), Failures()
    incomplete = output.with_stem(f"{output.stem}.incomplete")
    incomplete.parent.mkdir(parents=True, exist_ok=True)

    def predict(path: str) -> Detections:
        return predictor.predict(take(path), threshold)

    with incomplete.open("w", encoding="utf-8", errors="backslashreplace", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["image_id", "PredictionString"])
        for path, found in each_photo(paths, predict, "Predicting", failures):
            rows = zip(found.scores.tolist(), to_xywh(found.boxes.numpy().round()).astype(int).tolist(), strict=True)
            writer.writerow([ids[path], " ".join("{:.4f} {} {} {} {}".format(score, *box) for score, box in rows)])
    failures.check(f"The other images' rows are in {incomplete}.")
    incomplete.replace(output)


def _image_ids(paths: Sequence[str]) -> dict[str, str]:
    """By path. Names that cannot be ids are refused before any work is done."""
    by_id: dict[str, str] = {}
    for path in paths:
        name = os.path.splitext(os.path.basename(path))[0]
        if by_id.setdefault(name, path) != path:
            raise UserError(f"{by_id[name]} and {path} would both have the image_id {name}. Leave one out.")
        if name.startswith(FORMULA_SIGNS):  # Escaping it would change the id that Kaggle looks for.
            raise UserError(f"A spreadsheet would take the name of {path} for a formula. Rename the file.")
    return {path: name for name, path in by_id.items()}


def _require_boxes(predictor: Predictor) -> None:
    if predictor.config.element == "point":
        raise UserError("The competition wants boxes, and this model finds points.")
