"""Spoils one label in each of 30 training images, trains on the spoiled set, and counts how many `audit` finds.

    python benchmarks/audit.py DATASET --output_dir runs/audit-bench [training flags, such as --max_minutes 5]

A third of the labels are removed, a third renamed, and a third shifted by half a box. The training images are judged
twice: by the run's own model, and by models that did not see them. Detections are kept, so the same command ranks
again without training.
"""

import argparse
import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from harness import print_table

from wbdetr import load
from wbdetr.commands.dispatch import main as wbdetr
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.datasets.formats.writing import write_coco
from wbdetr.datasets.table import AnnotationTable
from wbdetr.workflows.failures import Failures
from wbdetr.workflows.labels.audit import DEFAULT_FOLDS, Audit, rank, write_audit
from wbdetr.workflows.labels.predictions import ByPath, cross_predict, predict_table

SPOILED, FIRST = 30, 45
KINDS = ("removed", "renamed", "shifted")


def spoil(table: AnnotationTable, seed: int) -> tuple[AnnotationTable, dict[int, str]]:
    """Also gives what was done, by image. The images, and the label in each, are drawn uniformly."""
    random, done = np.random.default_rng(seed), {}
    boxes, labels, keep = table.boxes.copy(), table.labels.copy(), np.ones(len(table.labels), dtype=bool)
    for number, image in enumerate(random.choice(np.flatnonzero(table.counts()), SPOILED, replace=False).tolist()):
        row, done[image] = random.choice(table.rows(image)), KINDS[number % 3]
        if done[image] == "removed":
            keep[row] = False
        elif done[image] == "renamed":
            labels[row] = random.choice(np.setdiff1d(table.labels, labels[row]))
        else:  # Across or down, towards the middle of the image.
            sides = boxes[row, (axis := random.integers(2)) :: 2]
            sides += np.ptp(sides) / 2 * (1 if sides.mean() < table.sizes[image, 1 - axis] / 2 else -1)
    return replace(table, boxes=boxes, labels=labels).keep_objects(keep), done


def kept(path: Path, make: Callable[[], ByPath]) -> ByPath:
    if not path.exists():
        started = time.process_time()
        path.write_bytes(pickle.dumps(make()))
        print(f"{path.name}: {time.process_time() - started:.0f} CPU seconds")
    return pickle.loads(path.read_bytes())


def count_found(result: Audit, done: dict[int, str], splits: tuple[str, ...]) -> list[object]:
    """The training images come first in the audit's table, in the order in which they were spoiled."""
    ranked = (each.image for each in result.suspects if result.splits[each.image] in splits)
    found = [done[image] for image in list(dict.fromkeys(ranked))[:FIRST] if image in done]
    return [len(found), *map(found.count, KINDS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a dataset of two or more classes")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--spoil_seed", type=int, default=0)
    parser.add_argument("--folds", type=int, default=DEFAULT_FOLDS, help="0 measures the run's own model only")
    args, training_flags = parser.parse_known_args()
    data, run = args.output_dir / "data", args.output_dir / "run"

    clean = open_dataset(args.data)
    spoiled, done = spoil(clean.split("train"), args.spoil_seed)
    if not data.exists():
        write_coco({"train": spoiled, "val": clean.split("val")}, data, keep_ids=False, model_labelled=False)
    if not run.exists():
        started = time.process_time()
        assert wbdetr(["--cfg", "accurate", *training_flags, "--data", str(data), "--output_dir", str(run)]) == 0
        print(f"Training: {time.process_time() - started:.0f} CPU seconds")

    tables, model, fail = open_dataset(data).splits, cache(lambda: load(run)), Failures().add
    everything = tables["train"].joined(tables["val"])
    views = {"own": kept(args.output_dir / "own.pickle", lambda: predict_table(model(), everything, fail))}
    if args.folds:
        path = args.output_dir / f"folds{args.folds}.pickle"
        views["folds"] = views["own"] | kept(
            path, lambda: cross_predict(model(), tables["train"], args.folds, {}, fail)
        )
    rows = []
    for name, by_path in views.items():
        result = rank(tables, by_path, judges="")
        write_audit(result, args.output_dir / name)
        rows += [
            [name, " and ".join(each), *count_found(result, done, each)] for each in (("train", "val"), ("train",))
        ]
    print_table(["judged by", "ranking", f"of {SPOILED} in the first {FIRST} images", *KINDS], rows)


if __name__ == "__main__":
    main()
