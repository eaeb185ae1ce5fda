"""Kaggle's Global Wheat Detection: its metric and its submission file, for any detector."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...datasets.geometry import iou_table, pair_in_order, to_xywh
from ...datasets.table import AnnotationTable
from ...inference.predictor import Detections, Predictor
from ...util.console import Progress
from ...util.errors import UserError
from ...util.files import write_text

THRESHOLDS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75)
FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


def image_score(found: np.ndarray, truth: np.ndarray) -> float:
    """TP / (TP + FP + FN), as a mean over the IoU thresholds. Boxes are xyxy, and `found` is surest first."""
    if not len(found) and not len(truth):
        return 1.0
    iou = iou_table(found, truth)
    hits = np.array([(pair_in_order(iou * (iou > threshold)) >= 0).sum() for threshold in THRESHOLDS])
    return float((hits / (len(found) + len(truth) - hits)).mean())


def score(predictor: Predictor, table: AnnotationTable, threshold: float | None) -> float:
    """The mean over the table's images. The metric knows no classes."""
    detections = _detect(predictor, table.paths.tolist(), threshold)
    return float(np.mean([image_score(each.boxes.numpy(), table.objects(i)[0]) for i, each in enumerate(detections)]))


def write_submission(predictor: Predictor, paths: Sequence[str], threshold: float | None, output: Path) -> None:
    by_id: dict[str, str] = {}
    for path in paths:
        name = os.path.splitext(os.path.basename(path))[0]
        if by_id.setdefault(name, path) != path:
            raise UserError(f"{by_id[name]} and {path} would both have the image_id {name}. Leave one out.")
        if name.startswith(FORMULA_SIGNS):  # Escaping it would change the id that Kaggle looks for.
            raise UserError(f"A spreadsheet would take the name of {path} for a formula. Rename the file.")
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["image_id", "PredictionString"])
    for name, found in zip(by_id, _detect(predictor, paths, threshold), strict=True):
        rows = zip(found.scores.tolist(), to_xywh(found.boxes.numpy().round()).astype(int).tolist(), strict=True)
        writer.writerow([name, " ".join("{:.4f} {} {} {} {}".format(sureness, *box) for sureness, box in rows)])
    write_text(output, text.getvalue())


def _detect(predictor: Predictor, paths: Sequence[str], threshold: float | None) -> list[Detections]:
    if predictor.config.element == "point":
        raise UserError("The competition wants boxes, and this model finds points.")
    found = []
    with Progress("Predicting") as progress:
        for each in predictor.stream(paths, threshold):
            found.append(each)
            progress.show(len(found) / len(paths))
    return found
