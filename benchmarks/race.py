"""Races `--cfg quick` against YOLO11n, both from scratch on one core each, and plots AP against training time.

    python -m venv peer-env && peer-env/bin/pip install ultralytics
    python benchmarks/race.py --peer_python peer-env/bin/python --output_dir runs/race DATASET...

Each DATASET is in the COCO layout. Ultralytics is AGPL, so it runs from its own environment. Finished runs are kept,
so the same command picks up where it stopped. Needs Linux, to pin the cores.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue
from typing import Any

from harness import ROOT, print_table
from matplotlib.figure import Figure
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

Curve = list[tuple[float, float]]  # minutes, AP


def run_on(core: int, *command: object, log: Path) -> None:
    with log.open("a") as file:
        pinned = ["taskset", "-c", str(core), *map(str, command)]
        subprocess.run(pinned, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=file, stderr=file, check=True)


def run_side(side: str, data: Path, args: argparse.Namespace, cores: Queue[int]) -> None:
    folder = args.output_dir / data.name / side
    if (folder / ("curve.json" if side == "peer" else "detections.json")).exists():
        return
    shutil.rmtree(folder, ignore_errors=True)  # What an unfinished run left.
    folder.parent.mkdir(parents=True, exist_ok=True)
    core, log, common = cores.get(), folder.with_suffix(".log"), ["--data", data, "--output_dir", folder]
    try:
        if side == "peer":
            script = ROOT / "benchmarks/race_peer.py"
            run_on(core, args.peer_python, script, *common, "--minutes", args.peer_minutes, log=log)
        else:
            ours = [sys.executable, ROOT / "main.py", *common, "--device", "cpu"]
            run_on(core, *ours, "--cfg", "quick", "--max_minutes", args.minutes, log=log)
            run_on(core, *ours, "--eval", "--resume", folder / "checkpoint.pth", log=log)
    finally:
        cores.put(core)


def coco_ap(data: Path, detections: list[dict[str, Any]]) -> float:
    if not detections:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(data / "annotations/instances_val2017.json")
        scorer = COCOeval(truth, truth.loadRes(detections), "bbox")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return 100 * scorer.stats[0]


def curves(data: Path, folder: Path) -> tuple[Curve, Curve]:
    """Ours and the peer's. Our earlier points come from the log; the last, like all the peer's, from pycocotools."""
    log = [json.loads(line) for line in (folder / "ours/log.txt").read_text().splitlines()]
    ours = [(e["seconds"] / 60, 100 * e["test_coco_eval_bbox"][0]) for e in log if "test_coco_eval_bbox" in e]
    ours[-1] = (ours[-1][0], coco_ap(data, json.loads((folder / "ours/detections.json").read_text())))
    points = json.loads((folder / "peer/curve.json").read_text())
    return ours, [(point["minutes"], coco_ap(data, point["detections"])) for point in points]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", type=Path, metavar="DATASET")
    parser.add_argument("--peer_python", required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--peer_minutes", type=float, default=20)
    args = parser.parse_args()

    cores: Queue[int] = Queue()
    for core in sorted(os.sched_getaffinity(0))[:2]:
        cores.put(core)
    with ThreadPoolExecutor(cores.qsize()) as pool:
        jobs = [pool.submit(run_side, side, data, args, cores) for data in args.datasets for side in ("peer", "ours")]
        for job in jobs:
            job.result()

    figure, rows = Figure(figsize=(3.6 * len(args.datasets), 3), layout="constrained"), []
    for axes, data in zip(figure.subplots(1, len(args.datasets), squeeze=False)[0], args.datasets, strict=True):
        ours, peer = curves(data, args.output_dir / data.name)
        for name, curve in (("WB-DETR quick", ours), ("YOLO11n", peer)):
            axes.plot(*zip(*curve, strict=True), marker="o", markersize=3, label=name)
        axes.set(
            title=data.name,
            xlabel="minutes on one core",
            ylabel="val AP",
            xlim=0,
            ylim=(0, 1.1 * max(ap for _, ap in ours + peer)),
        )
        axes.legend(frameon=False, loc="lower right")
        rows.append([data.name, f"{ours[-1][1]:.1f}", f"{peer[-1][1]:.1f}"])
    figure.savefig(args.output_dir / "race.png", dpi=100)
    print_table(["", f"WB-DETR quick, {args.minutes:g} min", f"YOLO11n, {args.peer_minutes:g} min"], rows)


if __name__ == "__main__":
    main()
