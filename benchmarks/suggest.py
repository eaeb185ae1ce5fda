"""From 15 labelled images, labels 30 more by `suggest` or at random, and compares the models' AP on val.

    python benchmarks/suggest.py DATASET... --output_dir runs/suggest-bench [training flags, such as --epochs 20]

Each seed draws its own first images. The dataset's own labels stand in for the labelling, and the last weights are
scored. Finished runs are kept, so the same command picks up where it stopped.
"""

import argparse
import io
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from harness import print_table

from wbdetr import load
from wbdetr.commands.dispatch import main as wbdetr
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.datasets.formats.writing import write_coco
from wbdetr.datasets.table import AnnotationTable
from wbdetr.training.run_folder import LOG, read_log
from wbdetr.workflows.failures import Failures
from wbdetr.workflows.labels.suggest import suggest

FIRST, MORE = 15, 30


def train(table: AnnotationTable, val: AnnotationTable, folder: Path, flags: list[str]) -> float:
    data, run = folder / "data", folder / "run"
    if not data.exists():
        write_coco({"train": table, "val": val}, data, keep_ids=False, model_labelled=False)
    started = time.process_time()
    with redirect_stdout(io.StringIO()):
        places = ["--data", str(data), "--output_dir", str(run), "--resume", "auto"]
        assert wbdetr(["--cfg", "accurate", "--eval_every", "9999", *flags, *places]) == 0
    score = 100 * read_log(run / LOG)[-1]["test_coco_eval_bbox"][0]
    print(f"{folder}: AP {score:.1f} after {time.process_time() - started:.0f} CPU seconds", flush=True)
    return score


def compare(data: str, seed: int, pool_size: int | None, folder: Path, flags: list[str]) -> list[float]:
    """AP with the random images and with the suggested ones, then the boxes that each added."""
    dataset, flags = open_dataset(data), [*flags, "--seed", str(seed)]
    table, val = dataset.split("train"), dataset.split("val")
    order = np.random.default_rng(seed).permutation(len(table))
    first, pool = order[:FIRST], order[FIRST:][:pool_size]
    if not (picks := folder / "suggested.npy").exists():
        # Four val images set the first model's threshold, since a user has few to spare yet.
        train(table.take(first), val.take(np.flatnonzero(val.counts())[:4]), folder / "first", flags)
        chosen = suggest(load(folder / "first/run"), table.paths[pool].tolist(), MORE, None, Failures())
        np.save(picks, np.flatnonzero(np.isin(table.paths, chosen)))
    added = {"random": pool[:MORE], "suggested": np.load(picks)}
    scores = [train(table.take(np.r_[first, more]), val, folder / name, flags) for name, more in added.items()]
    return [*scores, *(table.counts()[more].sum() for more in added.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", metavar="DATASET")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pool", type=int, help="choose among this many unlabelled images (default: all)")
    args, flags = parser.parse_known_args()
    rows = []
    for data in args.datasets:
        name = Path(data).name
        results = [compare(data, n, args.pool, args.output_dir / name / f"seed{n}", flags) for n in range(args.seeds)]
        for seed, result in (*enumerate(results), ("mean", np.mean(results, axis=0))):
            rows.append([name, seed, *(f"{ap:.1f}" for ap in result[:2]), *(f"{boxes:.0f}" for boxes in result[2:])])
    print_table(["data", "seed", "AP, random", "AP, suggest", "boxes, random", "boxes, suggest"], rows)


if __name__ == "__main__":
    main()
