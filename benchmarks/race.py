"""Trains a preset for some minutes on one core, beside a YOLO if there is one, and plots AP against training time.

    python benchmarks/race.py --cfg accurate --seeds 2 --output_dir runs/race raccoon:1 raccoon:0.5:15 aquarium:5

    python -m venv peer-env && peer-env/bin/pip install ultralytics
    python benchmarks/race.py --peer_python peer-env/bin/python --peer_weights yolo11n.pt --output_dir runs/race bccd:5

Each entry is a folder in the COCO layout, our minutes and, if it is to train on only the first few, that many images.
The peer gets twice our time. Ultralytics is AGPL, so it runs from its own environment. Finished runs are kept, so the
same command picks up where it stopped. Needs Linux, to pin the cores.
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
from typing import Any, NamedTuple

from harness import ROOT, print_table
from matplotlib.figure import Figure
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

Curve = list[tuple[float, float]]  # minutes, AP


class Entry(NamedTuple):
    data: Path
    minutes: float
    images: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Entry":
        data, minutes, *images = text.split(":")
        return cls(Path(data).resolve(), float(minutes), *map(int, images))

    @property
    def name(self) -> str:
        return f"{self.data.name}{f', {self.images} images' if self.images else ''}, {self.minutes:g} min"


def training_data(entry: Entry, folder: Path) -> Path:
    """The entry's dataset, or a copy of its annotations with fewer training images."""
    if entry.images is None:
        return entry.data
    if not folder.exists():
        shutil.copytree(entry.data / "annotations", folder / "annotations", copy_function=shutil.copyfile)
        for split in ("train2017", "val2017"):
            (folder / split).symlink_to(entry.data / split)
        path = folder / "annotations/instances_train2017.json"
        coco = json.loads(path.read_text())
        coco["images"] = coco["images"][: entry.images]
        kept = {image["id"] for image in coco["images"]}
        coco["annotations"] = [row for row in coco["annotations"] if row["image_id"] in kept]
        path.write_text(json.dumps(coco))
    return folder


def run_on(core: int, *command: object, log: Path) -> None:
    with log.open("a") as file:
        pinned = ["taskset", "-c", str(core), *map(str, command)]
        subprocess.run(pinned, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=file, stderr=file, check=True)


def our_name(args: argparse.Namespace) -> str:
    return Path(args.cfg).stem + (f" from {Path(args.pretrained).stem}" if args.pretrained else "")


def run_side(seed: int | None, entry: Entry, data: Path, args: argparse.Namespace, cores: Queue[int]) -> None:
    """Ours with this seed, or the peer with None."""
    folder = args.output_dir / entry.name / ("peer" if seed is None else f"{our_name(args)}-{seed}")
    if (folder / ("curve.json" if seed is None else "scores/detections.json")).exists():
        return
    shutil.rmtree(folder, ignore_errors=True)  # What an unfinished run left.
    folder.parent.mkdir(parents=True, exist_ok=True)
    core, log = cores.get(), folder.with_suffix(".log")
    try:
        if seed is None:
            peer = [args.peer_python, ROOT / "benchmarks/race_peer.py", "--weights", args.peer_weights]
            limits = ["--minutes", 2 * entry.minutes, "--image_size", args.peer_size]
            run_on(core, *peer, *limits, "--data", data, "--output_dir", folder, log=log)
        else:
            ours = [sys.executable, ROOT / "main.py", "--data", data, "--device", "cpu"]
            recipe = ["--cfg", args.cfg, "--max_minutes", entry.minutes, "--seed", seed]
            recipe += ["--pretrained", args.pretrained] if args.pretrained else []
            run_on(core, *ours, *recipe, "--output_dir", folder, log=log)
            last = ["--resume", folder / "checkpoint.pth"]
            run_on(core, *ours, "--eval", *last, "--output_dir", folder / "scores", log=log)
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


def our_curve(data: Path, folder: Path) -> Curve:
    """The earlier points come from the log. The last, like all the peer's, is from pycocotools."""
    log = [json.loads(line) for line in (folder / "log.txt").read_text().splitlines()]
    *earlier, last = [(e["seconds"] / 60, 100 * e["test_coco_eval_bbox"][0]) for e in log if "test_coco_eval_bbox" in e]
    return [*earlier, (last[0], coco_ap(data, json.loads((folder / "scores/detections.json").read_text())))]


def peer_curve(data: Path, folder: Path) -> Curve:
    points = json.loads((folder / "curve.json").read_text())
    return [(point["minutes"], coco_ap(data, point["detections"])) for point in points]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("entries", nargs="+", type=Entry.parse, metavar="DATASET:MINUTES[:IMAGES]")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--cfg", default="accurate")
    parser.add_argument("--pretrained", help="in place of the preset's own; `starter` for quick's")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--peer_python", help="without it, only our side runs")
    parser.add_argument(
        "--peer_weights", default="yolo11n.yaml", help="a .pt file of yours; a .yaml starts from scratch"
    )
    parser.add_argument("--peer_size", type=int, default=256, help="the peer's input size")
    args = parser.parse_args()

    cores: Queue[int] = Queue()
    for core in sorted(os.sched_getaffinity(0))[:2]:
        cores.put(core)
    sides = [*range(args.seeds), *([None] if args.peer_python else [])]
    data = {entry: training_data(entry, args.output_dir / entry.name / "data") for entry in args.entries}
    with ThreadPoolExecutor(cores.qsize()) as pool:
        for job in [pool.submit(run_side, side, entry, data[entry], args, cores) for side in sides for entry in data]:
            job.result()

    preset, peer = our_name(args), Path(args.peer_weights).name
    figure, rows = Figure(figsize=(3.6 * len(data), 3), layout="constrained"), []
    for axes, entry in zip(figure.subplots(1, len(data), squeeze=False)[0], data, strict=True):
        folder = args.output_dir / entry.name
        curves = {f"{preset}, seed {n}": our_curve(entry.data, folder / f"{preset}-{n}") for n in range(args.seeds)}
        if args.peer_python:
            curves[f"{peer}, twice the time"] = peer_curve(entry.data, folder / "peer")
        for name, curve in curves.items():
            axes.plot(*zip(*curve, strict=True), marker="o", markersize=3, label=name)
        axes.set(title=entry.name, xlabel="minutes on one core", ylabel="val AP", xlim=0, ylim=0)
        axes.legend(frameon=False, loc="lower right")
        rows.append([entry.name, *(f"{curve[-1][1]:.1f}" for curve in curves.values())])
    figure.savefig(args.output_dir / "race.png", dpi=100)
    print_table(["AP of the last weights", *curves], rows)


if __name__ == "__main__":
    main()
