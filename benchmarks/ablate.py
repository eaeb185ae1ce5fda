"""Trains a grid of settings and seeds, and writes table.md and plot.png. The same command picks up where it stopped.

    python benchmarks/ablate.py benchmarks/grids/small.yaml --data DIR DIR --output_dir runs/study --jobs 2
    python benchmarks/ablate.py benchmarks/grids/coco.yaml --data data/coco --output_dir runs/coco --processes 8

Any other flag goes to every run. A grid names a preset (`cfg`), and has `rows` of settings. It may
add `settings` that all rows share, and a number of `steps` for each run.
"""

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
import workloads
from harness import ROOT, markdown_table, median_seconds
from matplotlib.figure import Figure

from wbdetr import Config, UserError, build_model
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.settings.resolve import checked, read_settings
from wbdetr.training.run_folder import LOG, read_log
from wbdetr.util.files import read_json, read_yaml, write_json, write_text

COST_CLASSES, COST_PROPORTION = 7, 0.75


@dataclass(frozen=True)
class Run:
    row: str
    data: Path
    seed: int
    settings: dict[str, Any]
    folder: Path

    @property
    def result_file(self) -> Path:
        return self.folder / "result.json"


def plan(grid: dict[str, Any], args: argparse.Namespace) -> list[Run]:
    """Seed by seed, so that a study that is cut short still has every row."""
    images = {data: len(open_dataset(data).split("train")) for data in args.data} if "steps" in grid else {}
    runs = []
    for seed, data, (row, changes) in product(range(args.seeds), args.data, grid["rows"].items()):
        changed = checked(grid.get("settings", {}) | changes)
        settings = {"cfg": grid["cfg"], **changed, "seed": seed}
        if images:
            step = Config(**read_settings(grid["cfg"]) | changed).effective_batch
            epochs = max(1, round(int(grid["steps"]) / math.ceil(images[data] / step)))
            settings |= {"epochs": epochs, "eval_every": epochs}
        folder = args.output_dir / data.name / re.sub(r"\W+", "_", row).strip("_") / f"seed{seed}"
        runs.append(Run(row, data, seed, settings, folder))
    if len({run.folder for run in runs}) < len(runs):
        raise UserError("Two rows or two datasets have names too alike to get folders of their own.")
    return runs


def train(run: Run, args: argparse.Namespace, more_flags: list[str]) -> None:
    flags = [str(word) for name, value in run.settings.items() for word in (f"--{name}", value)] + more_flags
    claim = run.folder / "flags.json"
    if claim.exists() and read_json(claim) != flags:
        raise UserError(f"{run.folder} was run with other settings. Choose another --output_dir.")
    if run.result_file.exists():
        return
    write_json(claim, flags)
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={args.processes}"]
    command = [sys.executable, *(launcher if args.processes > 1 else []), ROOT / "main.py", *flags, "--data", run.data]
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // (args.jobs * args.processes)))}
    with (run.folder / "output.txt").open("a") as file:
        place = ["--output_dir", run.folder, "--resume", "auto"]
        code = subprocess.run([*command, *place], stdout=file, stderr=file, env=threads | os.environ).returncode
    if code:
        raise UserError(f"{run.folder} ended with code {code}. See its output.txt.")
    last = read_log(run.folder / LOG)[-1]  # The last weights, not the best of many.
    result = {"AP": 100 * last["test_coco_eval_bbox"][0], "seconds": last["seconds"]}
    write_json(run.result_file, result)
    print(f"{run.data.name}, {run.row}, seed {run.seed}: AP {result['AP']:.1f}", flush=True)


def train_all(runs: list[Run], args: argparse.Namespace, more_flags: list[str]) -> None:
    if not args.table_only:
        with ThreadPoolExecutor(args.jobs) as pool:
            list(pool.map(lambda run: train(run, args, more_flags), runs))


def mean_and_spread(values: list[float], seeds: int, digits: int = 1) -> str:
    """Mean ± standard deviation. It says so when some of the seeds are missing."""
    spread = f" ± {statistics.stdev(values):.{digits}f}" if values[1:] else ""
    partial = f" ({len(values)} of {seeds})" if len(values) < seeds else ""
    return f"{statistics.mean(values):.{digits}f}{spread}{partial}" if values else ""


def costs(run: Run) -> list[str]:
    """Parameters, GFLOPs for one image, and a training step's time here, at the size that the run used."""
    config = Config(**read_settings(run.folder / "config.yaml"))
    width = min(config.max_size, round(config.image_size / COST_PROPORTION))
    size, model = (round(width * COST_PROPORTION), width), build_model(config, COST_CLASSES)
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    step = workloads.our_step(Config(**config.stored(), device=device), config.batch_size, size)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return [
        f"{parameters / 1e6:.2f}M",
        f"{2 * workloads.gmacs(model, size):.2f}",
        f"{1000 * median_seconds(step, 5):.0f}",
    ]


def summarise(runs: list[Run], args: argparse.Namespace) -> None:
    done = [(run, read_json(run.result_file)) for run in runs if run.result_file.exists()]
    rows, table = list(dict.fromkeys(run.row for run, _ in done)), []
    figure = Figure(figsize=(1.6 + 3 * len(args.data), 0.9 + 0.28 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(args.data), sharey=True, squeeze=False)[0]
    for place, row in enumerate(rows):
        own, cells = [(run, result) for run, result in done if run.row == row], []
        for data, axes in zip(args.data, panels, strict=True):
            scores = [result["AP"] for run, result in own if run.data == data]
            cells.append(mean_and_spread(scores, args.seeds))
            axes.barh(place, statistics.mean(scores or [0]), color="#b8cce4")
            axes.plot(scores, [place] * len(scores), "k.")
            axes.set(title=data.name, xlabel="val AP; a dot is a seed")
        minutes = statistics.mean(result["seconds"] for _, result in own) / 60
        table.append([row, *cells, *costs(own[0][0]), f"{minutes:.1f}"])
    panels[0].set_yticks(range(len(rows)), rows)
    panels[0].invert_yaxis()
    figure.savefig(args.output_dir / "plot.png", dpi=100)
    columns = ["", *(f"{data.name} AP" for data in args.data), "Parameters", "GFLOPs", "Step, ms", "Run, min"]
    write_text(args.output_dir / "table.md", markdown_table(columns, table))
    print(markdown_table(columns, table))


def study_parser(description: str | None) -> argparse.ArgumentParser:
    """The flags that `plan` and `train_all` read, apart from `--data`."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--processes", type=int, default=1, help="processes, one for each GPU, in a run")
    parser.add_argument("--table_only", action="store_true", help="train nothing, and tabulate what is done")
    return parser


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("grid", type=Path)
    parser.add_argument("--data", nargs="+", type=Path, required=True)
    args, more_flags = parser.parse_known_args()
    runs = plan(read_yaml(args.grid), args)
    train_all(runs, args, more_flags)
    summarise(runs, args)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
