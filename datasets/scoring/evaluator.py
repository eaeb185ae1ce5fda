"""What every detector's evaluator shares: tiles joined into images, the model's classes as the data's, and results."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...util.structures import Category, Instances
from ..geometry import to_xywh
from ..table import AnnotationTable
from ..tiles import merge_tiles, tile_windows


class Found(NamedTuple):
    """All detections, image by image and best first."""

    images: np.ndarray  # [n], indices into the table
    labels: np.ndarray  # [n], the table's
    boxes: np.ndarray  # [n, 4], xyxy
    scores: np.ndarray  # [n]
    points: np.ndarray  # [n, P, 2], where P may be 0

    def where(self, keep: np.ndarray | slice) -> "Found":
        return Found(*(column[keep] for column in self))


class SetEvaluator(ABC):
    """Scores a model with the given classes, which are matched to the table's by name.

    Predictions come by image id or, with a `tile`, by tile number as `cut_into_tiles` gives them.
    """

    headline: str
    counts_runners_up = False

    def __init__(self, table: AnnotationTable, classes: Sequence[Category], tile: int) -> None:
        self.table, self.tile = table, tile
        self._table_label = np.full(len(classes), -1)
        theirs, objects = table.labels_in(classes), np.bincount(table.labels, minlength=len(table.classes))
        for label in np.argsort(objects, kind="stable"):  # Of two classes with one name, the one in use wins.
            if theirs[label] >= 0:
                self._table_label[theirs[label]] = label

    @abstractmethod
    def score(self, predictions: Mapping[Any, Instances]) -> dict[str, Any]: ...

    @abstractmethod
    def log_entries(self, metrics: dict[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self, metrics: dict[str, Any]) -> str: ...

    def by_image(self, predictions: Mapping[Any, Instances], runners_up: bool = False) -> list[Instances]:
        """Each object once, as `predict` gives it; or, for COCO's AP, also under its less likely classes."""
        if not runners_up:
            predictions = {key: found.best_classes() for key, found in predictions.items()}
        if not self.tile:
            return [predictions[image_id] for image_id in self.table.ids.tolist()]
        merged, first = [], 0
        for image in range(len(self.table)):
            windows = tile_windows(self.table.size(image), self.tile)
            tiles = [predictions[first + i] for i in range(len(windows))]
            merged.append(merge_tiles(tiles, windows, within_classes=runners_up))
            first += len(windows)
        return merged

    def flatten(self, predictions: Mapping[Any, Instances], runners_up: bool = False) -> Found:
        """Classes that the table lacks are left out."""
        found = self.by_image(predictions, runners_up)

        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(each, name).numpy() for each in found], dtype=np.float64)

        images = np.repeat(np.arange(len(found)), [len(each) for each in found])
        labels, boxes, scores = self._table_label[joined("labels").astype(int)], joined("boxes"), joined("scores")
        points = np.zeros((len(images), 0, 2)) if found[0].points is None else joined("points")
        keep = (labels >= 0) & np.isfinite(boxes).all(1) & np.isfinite(scores)
        return Found(images, labels, boxes, scores, points).where(keep)

    def results(self, predictions: Mapping[Any, Instances]) -> list[dict[str, Any]]:
        """COCO's results format, in the user's own ids. It holds what the headline counts."""
        found = self.flatten(predictions, self.counts_runners_up)
        columns = (self.table.ids[found.images], found.labels, to_xywh(found.boxes), found.scores, found.points)
        return [
            {"image_id": image, "category_id": self.table.classes[label].id, "bbox": box, "score": score}
            | as_keypoints(points)
            for image, label, box, score, points in zip(*(column.tolist() for column in columns), strict=True)
        ]


def as_keypoints(points: list[list[float]]) -> dict[str, list[float]]:
    """COCO's field for an object's points, if it has any."""
    triples = [(x, y, 2) if x == x else (0, 0, 0) for x, y in points]  # NaN differs from itself.
    return {"keypoints": [value for triple in triples for value in triple]} if points else {}
