"""Sorts a model's detections on labelled images into hits, confusions, false alarms and misses."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ...datasets.geometry import iou_table, pair_in_order
from ...datasets.scoring.boxes import BoxEvaluator
from ...util.structures import Instances

HIT_IOU = 0.5


@dataclass(frozen=True)
class ImageMistakes:
    image: int
    boxes: np.ndarray  # [n, 4], the detections, xyxy
    labels: np.ndarray  # [n]
    right: np.ndarray  # [n]
    missed: np.ndarray  # [objects], true for each of `table.objects(image)` that no right detection covers

    @property
    def count(self) -> int:
        return int((~self.right).sum() + self.missed.sum())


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
        found, guesses = boxes[slice(*span)], labels[slice(*span)]
        truth, answers = table.objects(image)
        partner = _pair_up(iou_table(found, truth), guesses[:, None] == answers)
        counted = (partner >= 0) | ~_on_a_crowd(evaluator, image, found, guesses)
        found, guesses, partner = found[counted], guesses[counted], partner[counted]
        actual = np.append(answers, -1)[partner]
        np.add.at(confusion, (actual, guesses), 1)
        np.add.at(confusion[:, -1], np.delete(answers, partner[partner >= 0]), 1)
        right = actual == guesses
        results.append(ImageMistakes(image, found, guesses, right, ~np.isin(np.arange(len(truth)), partner[right])))
    return confusion, results


def _pair_up(iou: np.ndarray, same_class: np.ndarray) -> np.ndarray:
    """Each detection's object, or -1. Detections choose in order, and those of the right class first."""
    fits = iou * (iou >= HIT_IOU)
    right = pair_in_order(fits * same_class)
    fits[right >= 0] = fits[:, right[right >= 0]] = 0
    return np.maximum(right, pair_in_order(fits))


def _on_a_crowd(evaluator: BoxEvaluator, image: int, found: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """As in COCO, a detection that lies mostly in a crowd of its class is neither right nor wrong."""
    table = evaluator.table
    rows = np.arange(*table.offsets[image : image + 2])
    crowds = rows[table.crowd[rows]]
    inside = found[:, None].clip(np.tile(table.boxes[crowds, :2], 2), np.tile(table.boxes[crowds, 2:], 2))
    areas = [(each[..., 2:] - each[..., :2]).prod(-1) for each in (inside, found[:, None])]
    return ((areas[0] >= HIT_IOU * areas[1]) & (guesses[:, None] == table.labels[crowds])).any(1)
