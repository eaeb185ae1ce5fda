"""The runs that a report compares: finding their files, and their summary and curves."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...datasets.scoring.boxes import METRICS
from ...training.run_folder import LOG, SETTINGS_FILE, read_log
from ...util.checkpoint import locate
from ...util.errors import UserError
from ...util.files import read_yaml
from . import page
from .charts import chart

WEIGHTS_SUFFIXES = (".pth", ".pt", ".safetensors")
COCO_KEY = "test_coco_eval_bbox"  # DETR's: the twelve numbers.
# Titles, and keys in the log. A run's best epoch goes by the first of these that it has.
OTHER_SCORES = {"Dice": "test_Dice", "IoU": "test_IoU", "F1": "test_F1"}
OTHER_SCORES |= {"Read exactly": "test_exact", "Accuracy": "test_accuracy"}
OTHER_CURVES = {
    "Count error": "test_count_error",
    "Training loss": "train_loss",
    "Validation loss": "test_loss",
    "Training class error, %": "train_class_error",
    "Validation class error, %": "test_class_error",
}
Entry = dict[str, Any]


@dataclass(frozen=True)
class Run:
    name: str
    log: list[Entry]
    weights: Path | None
    data: str  # The dataset that its curves were scored on. Empty if that is not recorded, as in DETR's logs.


def open_runs(paths: Sequence[Path]) -> list[Run]:
    """Each path is a run's folder, a log, or a checkpoint, which stands with the log beside it."""
    places = [Path(os.path.abspath(path.expanduser())) for path in paths]
    places = list(dict.fromkeys(place.parent if place.name == LOG else place for place in places))
    runs = [_open_run(place, name) for place, name in zip(places, _short_names(places), strict=True)]
    datasets = sorted({run.data for run in runs if run.data})
    short = dict(zip(datasets, _short_names(list(map(Path, datasets))), strict=True))
    return [replace(run, data=short.get(run.data, "")) for run in runs]


def _open_run(place: Path, name: str) -> Run:
    if not place.exists():
        raise UserError(f"There is no run, log or checkpoint at {place}.")
    folder = place if place.is_dir() else place.parent
    if place.is_dir():
        weights = locate(place) if locate(place).is_file() else None
    elif place.suffix.lower() in WEIGHTS_SUFFIXES:
        weights = place
    else:  # A log under another name need not belong to the files beside it.
        return Run(name, read_log(place), None, "")
    log = read_log(folder / LOG) if (folder / LOG).exists() or not weights else []
    settings = read_yaml(folder / SETTINGS_FILE) if log and (folder / SETTINGS_FILE).is_file() else {}
    return Run(name, log, weights, str(settings.get("coco_path") or settings.get("data") or ""))


def _short_names(places: list[Path]) -> list[str]:
    """As few of each path's last parts as tell them apart. A checkpoint keeps its run's name."""
    names: list[str] = []
    for depth in range(1, max((len(place.parts) for place in places), default=0) + 1):
        names = ["/".join(place.parts[-depth - (place.suffix in WEIGHTS_SUFFIXES) :]) for place in places]
        if len(set(names)) == len(set(places)):
            break
    return names


def percent(value: float) -> str:
    return f"{100 * value:.1f}" if value >= 0 else "-"


def _scores(entry: Entry) -> dict[str, float]:
    """One epoch's validation scores by title, the deciding one first."""
    if COCO_KEY in entry:
        return dict(zip(METRICS[:6], entry[COCO_KEY], strict=False))
    return {title: entry[key] for title, key in OTHER_SCORES.items() if entry.get(key) is not None}


def _best_entry(run: Run) -> Entry:
    """Of equals the later, as in training."""
    scored = [entry for entry in run.log if _scores(entry)]
    return max(reversed(scored), key=lambda entry: next(iter(_scores(entry).values())), default={})


def summary(runs: Sequence[Run]) -> list[str]:
    """Each run at its best epoch. Logs count epochs from 0, and the page from 1."""
    best = [_best_entry(run) for run in runs]
    titles = list(dict.fromkeys(title for entry in best for title in _scores(entry)))
    rows = []
    for run, entry in zip(runs, best, strict=True):
        last = run.log[-1]
        epoch = f"{entry['epoch'] + 1 if entry else '-'} of {last['epoch'] + 1}"
        size = f"{last['n_parameters'] / 1e6:.1f}M" if "n_parameters" in last else "-"
        scores = [percent(_scores(entry).get(title, -1)) for title in titles]
        rows.append([run.name, *scores, epoch, size, run.data or "not recorded"])
    parts = [page.table(["run", *titles, "best epoch", "parameters", "data"], rows, wide=True)]
    if _on_different_data(runs):
        parts.append(page.notice("These runs were scored on different datasets, so their numbers cannot be compared."))
    elif len(runs) > 1 and (unknown := [run.name for run in runs if not run.data]):
        parts.append(page.notice(f"The dataset of {', '.join(unknown)} is not recorded, and may be a different one."))
    return parts


def curves(runs: Sequence[Run]) -> str:
    """A chart for each value that some run logged."""
    names = [f"{run.name}, on {run.data}" if run.data and _on_different_data(runs) else run.name for run in runs]

    values = [{entry["epoch"] + 1: _charted(entry) for entry in run.log} for run in runs]
    charts = []
    for title in ("AP", "AP50", *OTHER_SCORES, *OTHER_CURVES):
        points = [{epoch: logged[title] for epoch, logged in run.items() if title in logged} for run in values]
        if any(points):
            lines = {name: (list(each), list(each.values())) for name, each in zip(names, points, strict=True)}
            charts.append(chart(title, "epoch", lines))
    return page.grid(charts)


def _charted(entry: Entry) -> dict[str, float]:
    """One epoch's values by their charts' titles, with scores in percent."""
    scores = {title: 100 * value for title, value in _scores(entry).items()}
    return scores | {title: entry[key] for title, key in OTHER_CURVES.items() if entry.get(key) is not None}


def _on_different_data(runs: Sequence[Run]) -> bool:
    return len({run.data for run in runs if run.data}) > 1
