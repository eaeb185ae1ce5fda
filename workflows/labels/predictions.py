"""A model's detections on labelled images, and those of models that were trained without the images they judge."""

import io
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from ...datasets.formats.writing import write_coco
from ...datasets.holdout import held_out
from ...datasets.scoring.evaluator import Found
from ...datasets.table import AnnotationTable
from ...inference.detections import Detections
from ...inference.predictor import Predictor
from ...settings.data import Data
from ...settings.schema import names_in
from ...util.checkpoint import LAST
from ...util.console import Progress, say
from ...util.errors import UserError
from .. import api
from .. import train as training

MIN_SCORE = 0.03  # Far below any threshold: a faint detection still shows that a labelled object is there.
CHECK_IMAGES = 24  # Held-out images on which a fold's model is scored.
MIN_SHARE_OF_AP50 = 0.5  # A fold's model must reach this much of the run's.
ByPath = dict[str, Found]  # Each image's detections, with the table's labels.


class FoldsFailed(Exception):
    """The run's settings alone do not give a model like it, as when it began from other weights."""


def predict_table(predictor: Predictor, table: AnnotationTable, on_error: Callable[[UserError], None]) -> ByPath:
    """Images that cannot be read go to `on_error`. Classes that the table lacks are left out."""
    by_use = np.argsort(np.bincount(table.labels, minlength=len(table.classes)), kind="stable")
    theirs = table.labels_in(predictor.classes)  # Of two classes with one name, the one in use comes last, and wins.
    label_of = {predictor.classes[theirs[label]].id: int(label) for label in by_use if theirs[label] >= 0}

    def as_found(found: Detections) -> Found:
        labels, count = np.array([label_of.get(each, -1) for each in found.labels.tolist()], dtype=int), len(found)
        columns = found.boxes.double().numpy(), found.scores.double().numpy(), np.zeros((count, 0, 2))
        return Found(np.zeros(count, dtype=int), labels, *columns).where(labels >= 0)

    results: ByPath = {}
    with Progress("Predicting") as progress:
        for found in predictor.stream(table.paths.tolist(), MIN_SCORE, on_error=on_error):
            results.setdefault(str(found.source), as_found(found))  # Of a TIFF, labels are for the first page.
            progress.show(len(results) / len(table))
    return results


def joined(table: AnnotationTable, by_path: ByPath) -> Found:
    """All the table's detections, image by image."""
    parts = [by_path[path] for path in table.paths.tolist()]
    found = Found(*map(np.concatenate, zip(*parts, strict=True)))
    return found._replace(images=np.repeat(np.arange(len(parts)), [len(each.scores) for each in parts]))


def cross_predict(
    predictor: Predictor,
    table: AnnotationTable,
    folds: int,
    launch: Mapping[str, Any],
    on_error: Callable[[UserError], None],
) -> ByPath:
    """Each image's detections by a model that was trained as the predictor was, on the other folds."""
    recipe = {name: value for name, value in predictor.checkpoint.config.items() if name not in names_in(Data)}
    recipe |= {"eval_every": 10**9, "patience": 0}  # Only the last weights are used.
    if recipe.get("max_minutes"):
        recipe["max_minutes"] *= 1 - 1 / folds  # As many passes as the run had.
    say(f"The model may know its training labels by heart, so {folds} more are trained. --folds 0 skips this.")
    results: ByPath = {}
    for number, inside in enumerate(_folds(table.paths.tolist(), folds), 1):
        say(f"Training model {number} of {folds}, on {(~inside).sum():,} images, to judge the other {inside.sum():,}.")
        unseen = table.keep_images(inside)
        model = _train(recipe, table.keep_images(~inside), unseen, launch)
        if model.metrics["AP50"] < MIN_SHARE_OF_AP50 * (run_score := predictor.metrics.get("AP50", 0)):
            raise FoldsFailed(f"it reached AP50 {100 * model.metrics['AP50']:.1f}, and the run {100 * run_score:.1f}")
        results |= predict_table(model, unseen, on_error)
    return results


def _folds(paths: list[str], count: int) -> Iterator[np.ndarray]:
    """True for each fold's images in turn. A photo's augmented variants share a fold, since they share its mistakes."""
    rest = np.arange(len(paths))
    for left in range(count, 0, -1):
        inside = rest[held_out([paths[image] for image in rest], 1 / left)] if left > 1 else rest
        rest = np.setdiff1d(rest, inside)
        if len(inside):
            yield np.isin(np.arange(len(paths)), inside)


def _train(
    recipe: Mapping[str, Any], train: AnnotationTable, unseen: AnnotationTable, launch: Mapping[str, Any]
) -> Predictor:
    with_boxes = np.flatnonzero(unseen.counts())
    if not (len(with_boxes) and train.counts().any()):
        raise FoldsFailed("there are too few labelled images")
    val = unseen.take(with_boxes[:: -(-len(with_boxes) // CHECK_IMAGES)])
    with tempfile.TemporaryDirectory() as name, redirect_stdout(io.StringIO()):  # The bar shows, the run's log not.
        data, run = Path(name, "data"), Path(name, "run")
        write_coco({"train": train, "val": val}, data, keep_ids=False, model_labelled=False)
        training.train(recipe, {"coco_path": str(data), "output_dir": str(run), **launch})
        return api.load(run / LAST, **launch)
