"""COCO's box metrics. hotcoco does the matching; the tests hold it to pycocotools."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import hotcoco
import numpy as np

from ...util.structures import Category, Instances
from ..geometry import to_xywh
from ..table import AnnotationTable, ImageId
from .evaluator import Found, SetEvaluator

COCO_MAX_DETS = 100
METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
IOU_50, IOU_75 = 0, 5  # Places among the thresholds 0.50, 0.55 ... 0.95.


class BoxEvaluator(SetEvaluator):
    headline = "AP"
    counts_runners_up = True

    def __init__(
        self,
        table: AnnotationTable,
        classes: Sequence[Category],
        max_dets: int | None = None,
        tile: int = 0,
        threshold: float | None = None,
    ) -> None:
        """Precision and recall are counted from `threshold` up; by default, from the score that gives the best F1."""
        super().__init__(table, classes, tile)
        self.threshold = threshold
        self.max_dets = max_dets or COCO_MAX_DETS * max(1, math.ceil(table.counts().max() / COCO_MAX_DETS))
        # The scorer sees our own numbers, from 1. Images keep the order of their ids, which settles tied scores.
        self._number = np.argsort(np.argsort(table.ids)) + 1
        self._truth = hotcoco.COCO(self.ground_truth())

    def ground_truth(self) -> dict[str, Any]:
        table = self.table
        columns = (self._number[table.owners()], table.labels + 1, to_xywh(table.boxes), table.areas, table.crowd)
        return {
            "images": [
                {"id": number, "height": height, "width": width}
                for number, (height, width) in zip(self._number.tolist(), table.sizes.tolist(), strict=True)
            ],
            "categories": [{"id": number, "name": str(number)} for number in range(1, len(table.classes) + 1)],
            "annotations": [
                {"id": n, "image_id": image, "category_id": label, "bbox": box, "area": area, "iscrowd": int(crowd)}
                for n, (image, label, box, area, crowd) in enumerate(
                    zip(*(c.tolist() for c in columns), strict=True), 1
                )
            ],
        }

    def curves(self, found: Found, iou_50_only: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Precision and scores [IoU, recall, class, area, cap], recall [IoU, class, area, cap]; -1 without objects."""
        scorer = self._match(found, iou_50_only)
        scorer.accumulate()
        result = scorer.eval
        assert result is not None
        return np.asarray(result["precision"]), np.asarray(result["scores"]), np.asarray(result["recall"])

    def score(self, predictions: Mapping[ImageId, Instances]) -> dict[str, Any]:
        """The twelve numbers as fractions, -1 where there is nothing to find; AP for each class; the best threshold."""
        precision, _, recall = self.curves(self.flatten(predictions, runners_up=True))
        overall = precision[..., 0, -1]
        parts = [overall, overall[IOU_50], overall[IOU_75], *(precision[..., area, -1] for area in (1, 2, 3))]
        parts += [*(recall[..., 0, cap] for cap in range(3)), *(recall[..., area, -1] for area in (1, 2, 3))]
        metrics: dict[str, Any] = {name: _mean(part) for name, part in zip(METRICS, parts, strict=True)}
        present = np.flatnonzero(overall[0, 0] >= 0)
        metrics["per_class"] = {self.table.classes[label].name: _mean(overall[..., label]) for label in present}
        return metrics | self._as_predicted(self.flatten(predictions), present) | {"max_dets": self.max_dets}

    def _as_predicted(self, found: Found, present: np.ndarray) -> dict[str, Any]:
        """At IoU 0.5: the best F1 over the `present` classes with its threshold, and pooled precision and recall."""
        precision, scores, _ = self.curves(found, iou_50_only=True)
        f1, best = best_f1(*(curve[IOU_50, :, :, 0, -1][:, present] for curve in (precision, scores)))
        if best:  # Halfway to the next score down keeps the same detections here, with a margin for new images.
            best = (best + float(found.scores[found.scores < best].max(initial=0))) / 2
        working = self.threshold or best
        hits = counted = 0
        for pairing in filter(None, self._match(found.where(found.scores >= (working or np.inf)), True).eval_imgs):
            matched, ignored = (np.array(pairing[name][IOU_50], dtype=bool) for name in ("dtMatches", "dtIgnore"))
            hits, counted = hits + int((matched & ~ignored).sum()), counted + int((~ignored).sum())
        rates = {"precision": hits / max(1, counted), "recall": hits / max(1, int((~self.table.crowd).sum()))}
        return {"F1": f1, "threshold": best, **rates, "working_threshold": working}

    def _match(self, found: Found, iou_50_only: bool) -> hotcoco.COCOeval:
        rows = np.column_stack([self._number[found.images], to_xywh(found.boxes), found.scores, found.labels + 1])
        scorer = hotcoco.COCOeval(self._truth, self._truth.load_res(rows), "bbox")
        params = scorer.params
        params.max_dets = [self.max_dets] if iou_50_only else [1, 10, self.max_dets]
        if iou_50_only:  # And objects of all sizes together.
            params.iou_thrs, params.area_rng, params.area_rng_lbl = [0.5], params.area_rng[:1], params.area_rng_lbl[:1]
        scorer.evaluate()
        return scorer

    def log_entries(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {"coco_eval_bbox": [metrics[name] for name in METRICS]}

    def describe(self, metrics: dict[str, Any]) -> str:
        """The twelve numbers, precision and recall, and each class's AP, in percent."""

        def percent(value: float) -> str:
            return f"{100 * value:6.1f}" if value >= 0 else "     -"

        names = [name.replace("100", str(metrics["max_dets"])) for name in METRICS]
        lines = [" ".join(f"{name:>6}" for name in names), " ".join(percent(metrics[name]) for name in METRICS)]
        if metrics["max_dets"] != COCO_MAX_DETS:
            lines.append(f"Scored with up to {metrics['max_dets']} detections in an image, not COCO's {COCO_MAX_DETS}.")
        if metrics.get("working_threshold"):
            rates = f"precision {100 * metrics['precision']:.1f}  recall {100 * metrics['recall']:.1f}"
            lines.append(f"With scores from {metrics['working_threshold']:.2f}, at IoU 0.5: {rates}")
        width = max(map(len, metrics["per_class"]), default=0)
        cells = [f"{percent(value)} {name:<{width}}" for name, value in metrics["per_class"].items()]
        columns = max(1, 100 // (width + 8))
        rows = (" ".join(cells[start : start + columns]).rstrip() for start in range(0, len(cells), columns))
        return "\n".join([*lines, "AP for each class:", *rows])


def best_f1(precision: np.ndarray, scores: np.ndarray) -> tuple[float, float | None]:
    """The highest F1 at IoU 0.5, as a mean over classes, and the score that gives it. Inputs are [recall, class]."""
    recall = np.linspace(0, 1, len(precision))[:, None]
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    thresholds = np.unique(scores[f1 > 0])
    if not len(thresholds):
        return 0.0, None
    # Scores fall as recall rises, so a search finds the last point of each curve that a threshold reaches.
    reached = [np.searchsorted(-curve, -thresholds, side="right") - 1 for curve in scores.T]
    means = np.mean([curve[points.clip(min=0)] for curve, points in zip(f1.T, reached, strict=True)], axis=0)
    return float(means.max()), float(thresholds[means.argmax()])


def _mean(values: np.ndarray) -> float:
    return float(values[values >= 0].mean()) if (values >= 0).any() else -1.0
