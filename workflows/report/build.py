"""`wbdetr report`: runs side by side, and where each model errs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...datasets.scoring.boxes import BoxEvaluator
from ...models.weights import open_checkpoint
from ...runner import launched
from ...settings.resolve import combine
from ...util.console import warn
from ...util.errors import UserError
from ..evaluate import score_checkpoint
from . import page
from .analysis import analysis
from .runs import Run, curves, open_runs, percent, summary


def build_report(paths: Sequence[Path], settings: Mapping[str, Any], curves_only: bool) -> str:
    runs, parts = open_runs(paths), []
    if curves_only and (unlogged := [run.name for run in runs if not run.log]):
        raise UserError(f"--curves_only needs logs, and {unlogged[0]} has no logged epoch.")
    if logged := [run for run in runs if run.log]:
        parts += [*summary(logged), page.heading("Over the epochs"), curves(logged)]
    for run in () if curves_only else runs:
        parts += [page.heading(run.name), *_scored(run, settings)]
    return page.page("WB-DETR report", parts)


def _scored(run: Run, settings: Mapping[str, Any]) -> list[str]:
    """A run whose weights or data are out of reach keeps its curves."""
    if run.weights is None:
        return [page.note("There is no checkpoint with this log, so it has curves only.")]
    try:
        checkpoint = open_checkpoint(run.weights)
        config = combine({}, settings, checkpoint)
        with launched(config) as (device, dtype):
            evaluator, result = score_checkpoint(checkpoint, config, device, dtype)
        images = f"{len(evaluator.table):,} {config.split} images of {Path(config.coco_path).name}"
        if not isinstance(evaluator, BoxEvaluator):
            return [page.note(f"{run.weights.name} on {images}: {evaluator.describe(result.metrics)}")]
        scores = f"AP {percent(result.metrics['AP'])}, AP50 {percent(result.metrics['AP50'])}"
        parts = analysis(evaluator, result.predictions, checkpoint.threshold)
        return [page.note(f"{run.weights.name} on {images}: {scores}."), *parts]
    except UserError as error:
        if not run.log:
            raise
        warn(f"{run.name} has curves only: {error}")
        return [page.notice(f"Curves only: {error}")]
