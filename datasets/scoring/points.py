"""Scores points by F1 and count error, and quadrilaterals by polygon IoU and corner error."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...util.structures import Category, Instances
from ..geometry import areas, iou_table, pair_in_order, polygon_iou
from ..table import AnnotationTable
from .evaluator import Found, SetEvaluator

HIT_IOU = 0.5
LEAST_SCORE = 0.01


class Pairs(NamedTuple):
    """The detections from the threshold up."""

    found: Found
    partner: np.ndarray  # [n], the row of each one's object in the table, or -1
    fit: np.ndarray  # [n], 0 without a partner


class PairingEvaluator(SetEvaluator):
    """Detections take objects of their class in order of score. Counts are pooled over classes and images."""

    def __init__(self, table: AnnotationTable, classes: Sequence[Category], tile: int, threshold: float | None) -> None:
        super().__init__(table, classes, tile)
        assert table.points is not None
        self.threshold, self.points, self.objects = threshold, table.points, int((~table.crowd).sum())

    @abstractmethod
    def fits(self, found: Found, rows: np.ndarray) -> np.ndarray:
        """[detections, objects] in one image: above 0 where the detection finds the object, and higher if closer."""

    @abstractmethod
    def measure(self, pairs: Pairs) -> dict[str, float]: ...

    def score(self, predictions: Mapping[Any, Instances]) -> dict[str, Any]:
        pairs = self._pair(self.flatten(predictions))
        threshold = self.threshold or self._best_threshold(pairs)
        pairs = _keep(pairs, pairs.found.scores >= (threshold or np.inf))
        hits, count = int((pairs.partner >= 0).sum()), len(pairs.partner)
        rates = {"F1": 2 * hits / max(1, count + self.objects), "precision": hits / max(1, count)}
        return rates | {"recall": hits / max(1, self.objects)} | self.measure(pairs) | {"threshold": threshold}

    def log_entries(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in metrics.items() if name != "threshold"}

    def describe(self, metrics: dict[str, Any]) -> str:
        shown = (
            f"{name.replace('_', ' ')} {value:.2f}" if name.endswith("error") else f"{name} {100 * value:.1f}"
            for name, value in self.log_entries(metrics).items()
        )
        return "  ".join(shown) + (f", with scores from {metrics['threshold']:.2f}" if metrics["threshold"] else "")

    def _pair(self, found: Found) -> Pairs:
        table, found = self.table, found.where(found.scores >= LEAST_SCORE)
        partner, fit, counted = np.full(len(found.images), -1), np.zeros(len(found.images)), []
        for image, (first, last) in enumerate(pairwise(np.searchsorted(found.images, np.arange(len(table) + 1)))):
            own, rows = found.where(slice(first, last)), table.rows(image)
            fits = self.fits(own, rows) * (own.labels[:, None] == table.labels[rows])
            taken = pair_in_order(fits)
            hits = np.flatnonzero(taken >= 0)
            partner[first + hits], fit[first + hits] = rows[taken[hits]], fits[hits, taken[hits]]
            # As in COCO, a detection in a crowd is neither right nor wrong.
            crowds = table.boxes[np.setdiff1d(np.arange(*table.offsets[image : image + 2]), rows)]
            centres = own.points.mean(1, keepdims=True)
            counted.append((taken >= 0) | ~((centres >= crowds[:, :2]) & (centres <= crowds[:, 2:])).all(2).any(1))
        return _keep(Pairs(found, partner, fit), np.concatenate(counted))

    def _best_threshold(self, pairs: Pairs) -> float | None:
        """Halfway from the last score that the best F1 keeps to the next, for a margin on new images."""
        if not (pairs.partner >= 0).any():
            return None
        order = np.argsort(-pairs.found.scores, kind="stable")
        scores = np.append(pairs.found.scores[order], LEAST_SCORE)
        f1 = np.cumsum(pairs.partner[order] >= 0) / (np.arange(1, len(order) + 1) + self.objects)
        last = int((f1 * (scores[:-1] > scores[1:])).argmax())  # A threshold cannot part equal scores.
        return float(scores[last : last + 2].mean())


def _keep(pairs: Pairs, keep: np.ndarray) -> Pairs:
    return Pairs(pairs.found.where(keep), pairs.partner[keep], pairs.fit[keep])


class PointEvaluator(PairingEvaluator):
    """A point is found within `distance` pixels or, by default, within half the side of its box."""

    headline = "F1"

    def __init__(
        self,
        table: AnnotationTable,
        classes: Sequence[Category],
        tile: int = 0,
        threshold: float | None = None,
        distance: float | None = None,
    ) -> None:
        super().__init__(table, classes, tile, threshold)
        self.reach = np.full(len(table.labels), distance) if distance else np.sqrt(areas(table.boxes)) / 2

    def fits(self, found: Found, rows: np.ndarray) -> np.ndarray:
        distances = np.linalg.norm(found.points[:, :1] - self.points[rows, 0], axis=2)
        return (distances <= self.reach[rows]) / (1 + distances)

    def measure(self, pairs: Pairs) -> dict[str, float]:
        counts = np.bincount(pairs.found.images, minlength=len(self.table))
        return {"count_error": float(np.abs(counts - self.table.counts()).mean())}


class QuadEvaluator(PairingEvaluator):
    """IoU is the mean over all objects, with 0 for a miss. The corner error, in pixels, is of those found."""

    headline = "IoU"

    def fits(self, found: Found, rows: np.ndarray) -> np.ndarray:
        hulls = (np.concatenate([each.min(1), each.max(1)], axis=1) for each in (found.points, self.points[rows]))
        iou = iou_table(*hulls)
        for detection, row in np.argwhere(iou > 0):
            iou[detection, row] = polygon_iou(found.points[detection].tolist(), self.points[rows[row]].tolist())
        return iou * (iou >= HIT_IOU)

    def measure(self, pairs: Pairs) -> dict[str, float]:
        hits = pairs.partner >= 0
        errors = np.linalg.norm(pairs.found.points[hits] - self.points[pairs.partner[hits]], axis=2)
        mean_error = float(errors.mean()) if hits.any() else -1.0
        return {"IoU": float(pairs.fit.sum() / max(1, self.objects)), "corner_error": mean_error}
