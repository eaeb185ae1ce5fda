"""Where a box detector errs: each class's scores, the confusion matrix, and the hardest images."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ...datasets.images import fitted_size, load_pixels, resize
from ...datasets.scoring.boxes import IOU_50, BoxEvaluator
from ...datasets.table import AnnotationTable
from ...inference.drawing import draw_objects
from ...inference.lettering import legible
from ...util.structures import Instances
from . import page
from .charts import COLOURS, chart
from .mistakes import ImageMistakes, find_mistakes
from .runs import percent

HARDEST_IMAGES, PICTURE_SIDE = 9, 380
WRONG_CLASS, FALSE_ALARM, MISSED, RIGHT = (235, 130, 255), (255, 95, 95), (255, 215, 60), (90, 220, 110)
LEGEND = {"wrong class": WRONG_CLASS, "false alarm": FALSE_ALARM, "missed": MISSED, "right": RIGHT}


def analysis(evaluator: BoxEvaluator, predictions: Mapping[Any, Instances], threshold: float) -> list[str]:
    confusion, mistakes = find_mistakes(evaluator, predictions, threshold)
    names = [category.name for category in evaluator.table.classes]
    used = np.flatnonzero((confusion.sum(0) + confusion.sum(1))[:-1]).tolist()
    titles, counts = [names[label] for label in used], confusion[np.ix_([*used, -1], [*used, -1])]
    hardest = sorted((each for each in mistakes if each.count), key=lambda each: -each.count)[:HARDEST_IMAGES]
    return [
        page.heading("Each class, the weakest first", 3),
        _classes(evaluator, predictions),
        page.heading("Confusion matrix", 3),
        page.note(f"Rows are what is there and columns what was detected, at IoU 0.5 and scores from {threshold:.2f}."),
        page.matrix([*titles, "(false alarm)"], [*titles, "(missed)"], counts),
        page.heading("Hardest images", 3),
        page.legend(LEGEND.items()) if hardest else page.note("None has a mistake."),
        page.grid(_mistake_figure(evaluator.table, each) for each in hardest),
    ]


def _classes(evaluator: BoxEvaluator, predictions: Mapping[Any, Instances]) -> str:
    """AP follows COCO's protocol, as in the summary. The curves are those of what `predict` gives."""
    table = evaluator.table
    objects = np.bincount(table.labels[~table.crowd], minlength=len(table.classes))
    # Both are [IoU, recall, class].
    precision = evaluator.curves(evaluator.flatten(predictions, runners_up=True))[0][..., 0, -1]
    as_predicted = evaluator.curves(evaluator.flatten(predictions), iou_50_only=True)[0][..., 0, -1]
    ap, ap50 = precision.mean((0, 1)), precision[IOU_50].mean(0)
    names = {label: table.classes[label].name for label in np.argsort(ap, kind="stable") if objects[label]}
    rows = [[name, objects[label], percent(ap[label]), percent(ap50[label])] for label, name in names.items()]
    recall = np.linspace(0, 1, precision.shape[1]).tolist()
    curves = [(name, (recall, as_predicted[IOU_50, :, label].tolist())) for label, name in names.items()]
    named, others = dict(curves[: len(COLOURS)]), [curve for _, curve in curves[len(COLOURS) :]]
    return page.grid(
        [page.table(["class", "objects", "AP", "AP50"], rows), chart("Precision at IoU 0.5", "recall", named, others)]
    )


def _mistake_figure(table: AnnotationTable, mistakes: ImageMistakes) -> str:
    """A wrong class gets one box, under the model's name for it. The caption says all of it again in words."""
    truth, true_labels = table.objects(mistakes.image)
    groups: dict[str, list[tuple[np.ndarray, list[int]]]] = {kind: [] for kind in LEGEND}
    for box, label, actual in zip(mistakes.boxes, mistakes.labels, mistakes.actual, strict=True):
        if actual == label:
            groups["right"].append((box, []))
        elif actual < 0:
            groups["false alarm"].append((box, [label]))
        else:
            groups["wrong class"].append((box, [label, actual]))
    groups["missed"] = [(truth[row], [true_labels[row]]) for row in np.flatnonzero(mistakes.missed)]

    path, size = str(table.paths[mistakes.image]), table.size(mistakes.image)
    scale = PICTURE_SIDE / max(size)
    picture = Image.fromarray(resize(load_pixels(path, scale), fitted_size(size, PICTURE_SIDE, PICTURE_SIDE)).numpy())
    names = [legible(category.name, category.id) for category in table.classes]
    drawn = [
        ((box * scale).tolist(), ", not ".join(names[label] for label in labels), LEGEND[kind])
        for kind, group in groups.items()
        for box, labels in group
    ]
    draw_objects(picture, *zip(*drawn, strict=True))

    sentences = [f"{len(groups.pop('right'))} right."]
    for kind, group in groups.items():
        texts = Counter(", not ".join(table.classes[label].name for label in labels) for _, labels in group)
        counts = [f"{count} × {text}" for text, count in texts.most_common()]
        sentences += [f"{kind.capitalize()}: {'; '.join(counts)}."] if counts else []
    return page.figure(os.path.basename(path), [picture], " ".join(sentences))
