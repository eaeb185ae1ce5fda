"""Sorts a model's detections on labelled images into hits, confusions, false alarms and misses."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ...datasets.geometry import areas, iou_table, pair_in_order
from ...datasets.scoring.boxes import BoxEvaluator
from ...datasets.table import AnnotationTable
from ...util.structures import Instances

HIT_IOU = 0.5


@dataclass(frozen=True)
class ImageMistakes:
    image: int
    boxes: np.ndarray  # [n, 4], the detections, xyxy
    labels: np.ndarray  # [n]
    actual: np.ndarray  # [n], the label of the object that each covers, or -1 for a false alarm
    missed: np.ndarray  # [objects], true for each of `table.objects(image)` that no detection covers

    @property
    def count(self) -> int:
        return int((self.actual != self.labels).sum() + self.missed.sum())


def find_mistakes(
    evaluator: BoxEvaluator, predictions: Mapping[Any, Instances], threshold: float
) -> tuple[np.ndarray, list[ImageMistakes]]:
    """The confusion matrix [truth, detection], whose last row and column are the background, and each image's part."""
    table = evaluator.table
    images, labels, boxes, scores, _ = evaluator.flatten(predictions)
    images, labels, boxes = (column[scores >= threshold] for column in (images, labels, boxes))
    confusion = np.zeros((len(table.classes) + 1,) * 2, dtype=np.int64)
    results = []
    for image, span in enumerate(pairwise(np.searchsorted(images, np.arange(len(table) + 1)))):
        found, predicted = boxes[slice(*span)], labels[slice(*span)]
        truth, true_labels = table.objects(image)
        partner = _pair_up(iou_table(found, truth), predicted[:, None] == true_labels)
        counted = (partner >= 0) | ~on_a_crowd(table, image, found, predicted)
        found, predicted, partner = found[counted], predicted[counted], partner[counted]
        actual = np.append(true_labels, -1)[partner]
        np.add.at(confusion, (actual, predicted), 1)
        np.add.at(confusion[:, -1], np.delete(true_labels, partner[partner >= 0]), 1)
        results.append(ImageMistakes(image, found, predicted, actual, ~np.isin(np.arange(len(truth)), partner)))
    return confusion, results


def _pair_up(iou: np.ndarray, same_class: np.ndarray) -> np.ndarray:
    """Each detection's object, or -1. Detections choose in order, and those of the right class first."""
    fits = iou * (iou >= HIT_IOU)
    right = pair_in_order(fits * same_class)
    fits[right >= 0] = fits[:, right[right >= 0]] = 0
    return np.maximum(right, pair_in_order(fits))


def on_a_crowd(table: AnnotationTable, image: int, found: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """As in COCO, a detection that lies mostly in a crowd of its class is neither right nor wrong."""
    rows = np.arange(*table.offsets[image : image + 2])
    crowds = rows[table.crowd[rows]]
    inside = found[:, None].clip(np.tile(table.boxes[crowds, :2], 2), np.tile(table.boxes[crowds, 2:], 2))
    return ((areas(inside) >= HIT_IOU * areas(found)[:, None]) & (predicted[:, None] == table.labels[crowds])).any(1)
