"""`wbdetr report`: runs side by side, and where each model errs."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...datasets.images import fitted_size, load_pixels, resize
from ...datasets.scoring.boxes import IOU_50, METRICS, BoxEvaluator
from ...datasets.table import AnnotationTable
from ...engine import Evaluation
from ...inference.drawing import draw_objects
from ...models.weights import open_checkpoint
from ...runner import launched
from ...settings.resolve import combine
from ...training.run_folder import LOG, read_log
from ...util.checkpoint import locate
from ...util.console import warn
from ...util.errors import UserError
from ..evaluate import score_checkpoint
from . import page
from .mistakes import ImageMistakes, find_mistakes

Log = list[dict[str, Any]]
# Each chart's title, its key in the log, and how to read the value.
CHARTS: tuple[tuple[str, str, Callable[[Any], float]], ...] = (
    ("AP", "test_coco_eval_bbox", lambda metrics: 100 * metrics[0]),
    ("AP50", "test_coco_eval_bbox", lambda metrics: 100 * metrics[1]),
    ("F1", "test_F1", lambda value: 100 * value),
    ("Polygon IoU", "test_IoU", lambda value: 100 * value),
    ("Count error", "test_count_error", float),
    ("Training loss", "train_loss", float),
    ("Validation loss", "test_loss", float),
    ("Training class error, %", "train_class_error", float),
    ("Validation class error, %", "test_class_error", float),
)
HARDEST_IMAGES, PICTURE_SIDE, NAMED_CURVES, MOST_CAPTIONS = 9, 380, 9, 25
RIGHT, FALSE_ALARM, MISSED = (90, 220, 110), (255, 95, 95), (255, 215, 60)


def build_report(runs: Sequence[Path], settings: Mapping[str, Any], curves_only: bool) -> str:
    places = list(dict.fromkeys(Path(os.path.abspath(run.expanduser())) for run in runs))
    logs = [place / LOG if place.is_dir() else place for place in places]
    named = dict(zip(_short_names([log.parent if log.name == LOG else log for log in logs]), logs, strict=True))
    entries = {name: read_log(log) for name, log in named.items()}
    parts = [_summary(entries), page.heading("Over the epochs"), page.row(_charts(entries))]
    for name, log in () if curves_only else named.items():
        parts.append(page.heading(name))
        try:
            checkpoint = open_checkpoint(locate(log.parent)) if locate(log.parent).is_file() else None
            if checkpoint is None:
                parts.append(page.note("There is no checkpoint beside this log, so it has curves only."))
                continue
            config = combine({}, settings, checkpoint)
            with launched(config) as (device, dtype):
                evaluator, result = score_checkpoint(checkpoint, config, device, dtype)
        except UserError as error:
            warn(f"{name} has curves only: {error}")
            parts.append(page.note(f"Curves only: {error}"))
            continue
        parts.append(page.note(f"{locate(log.parent).name} on the {len(evaluator.table):,} {config.split} images."))
        if isinstance(evaluator, BoxEvaluator):
            parts += _analysis(evaluator, result, checkpoint.threshold)
        else:
            parts.append(page.note(evaluator.describe(result.metrics)))
    return page.page("WB-DETR report", parts)


def _short_names(places: list[Path]) -> list[str]:
    """As few of each path's last parts as tell them apart."""
    for depth in range(1, max(len(place.parts) for place in places) + 1):
        names = ["/".join(place.parts[-depth:]) for place in places]
        if len(set(names)) == len(set(places)):
            break
    return names


def _percent(value: float) -> str:
    return f"{100 * value:.1f}" if value >= 0 else "-"


def _summary(logs: Mapping[str, Log]) -> str:
    rows = []
    for name, log in logs.items():
        scored = [entry for entry in log if "test_coco_eval_bbox" in entry]
        best = max(scored, key=lambda entry: entry["test_coco_eval_bbox"][0], default={})
        size = f"{log[-1]['n_parameters'] / 1e6:.1f}M" if log and "n_parameters" in log[-1] else "-"
        scores = best.get("test_coco_eval_bbox", [-1] * 6)[:6]
        rows.append([name, size, len(log), best.get("epoch", "-"), *map(_percent, scores)])
    return page.table(["run", "parameters", "epochs", "best epoch", *METRICS[:6]], rows)


def _charts(logs: Mapping[str, Log]) -> Iterator[str]:
    for title, key, read in CHARTS:
        curves = {
            name: (
                [entry["epoch"] for entry in log if key in entry],
                [read(entry[key]) for entry in log if key in entry],
            )
            for name, log in logs.items()
        }
        if any(x for x, _ in curves.values()):
            yield page.chart(title, "epoch", curves)


def _analysis(evaluator: BoxEvaluator, result: Evaluation, threshold: float) -> list[str]:
    table = evaluator.table
    names = [category.name for category in table.classes]
    objects = np.bincount(table.labels[~table.crowd], minlength=len(names))
    present = [label for label in np.argsort(-objects, kind="stable") if objects[label]]
    precision = evaluator.curves(evaluator.flatten(result.predictions))[0][..., 0, -1]  # [IoU, recall, class]
    scores = np.stack([precision.mean((0, 1)), precision[IOU_50].mean(0)], axis=1)
    class_rows = [[names[label], objects[label], *map(_percent, scores[label])] for label in present]
    recall = np.linspace(0, 1, precision.shape[1]).tolist()
    curves = [(names[label], (recall, precision[IOU_50, :, label].tolist())) for label in present]

    confusion, mistakes = find_mistakes(evaluator, result.predictions, threshold)
    used = [*np.flatnonzero((confusion.sum(0) + confusion.sum(1))[:-1]), len(names)]
    counts, titles = confusion[np.ix_(used, used)], [[*names, "(nothing)"][label] for label in used]
    confusion_rows = [
        [title, *(count or "" for count in cells)] for title, cells in zip(titles, counts.tolist(), strict=True)
    ]
    hardest = sorted((each for each in mistakes if each.count), key=lambda each: -each.count)[:HARDEST_IMAGES]
    return [
        page.heading("Each class", 3),
        page.row(
            [
                page.table(["class", "objects", "AP", "AP50"], class_rows),
                page.chart(
                    "Precision at IoU 0.5", "recall", dict(curves[:NAMED_CURVES]), [c for _, c in curves[NAMED_CURVES:]]
                ),
            ]
        ),
        page.heading("Confusion matrix", 3),
        page.note(f"Rows are what is there and columns what was detected, at IoU 0.5 and scores from {threshold:.2f}."),
        page.table(["", *titles], confusion_rows, counts / counts.sum(1, keepdims=True).clip(min=1)),
        page.heading("Hardest images", 3),
        page.note("Yellow was missed, red is a false alarm, and green is right." if hardest else "None has a mistake."),
        page.row(_mistake_picture(table, each) for each in hardest),
    ]


def _mistake_picture(table: AnnotationTable, mistakes: ImageMistakes) -> str:
    path, size = str(table.paths[mistakes.image]), table.size(mistakes.image)
    scale = PICTURE_SIDE / max(size)
    picture = Image.fromarray(resize(load_pixels(path, scale), fitted_size(size, PICTURE_SIDE, PICTURE_SIDE)).numpy())
    truth, answers = table.objects(mistakes.image)
    groups = (
        (MISSED, truth[mistakes.missed], answers[mistakes.missed]),
        (FALSE_ALARM, mistakes.boxes[~mistakes.right], mistakes.labels[~mistakes.right]),
        (RIGHT, mistakes.boxes[mistakes.right], mistakes.labels[mistakes.right]),
    )
    for colour, boxes, labels in reversed(groups):
        named = colour != RIGHT and mistakes.count <= MOST_CAPTIONS
        captions = [table.classes[label].name if named else "" for label in labels]
        draw_objects(picture, (boxes * scale).tolist(), captions, [colour] * len(labels))
    counts = [len(labels) for _, _, labels in groups]
    return page.picture(picture, "{}: {} missed, {} false, {} right".format(os.path.basename(path), *counts))
