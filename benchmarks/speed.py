"""Times config.yaml's model beside transformers' DETR-R50 on this CPU, and prints ratios. Use a quiet machine.

Each measurement has a process of its own, so that neither side's memory or settings touch the other's.
"""

import argparse
import contextlib
import io
import multiprocessing
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import workloads
from harness import ROOT, generated_table, median_seconds, peak_gigabytes, print_table
from PIL import Image

from wbdetr import Config, build_model
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.datasets.loading.detection import train_loader
from wbdetr.datasets.scoring.boxes import METRICS, BoxEvaluator
from wbdetr.models.accelerate import kernels
from wbdetr.util.structures import Instances

# The first of each is the size that the targets name. The last was not used while optimising.
PHOTOS = {"800x1066": ((480, 640), 800), "608x911": ((427, 640), 608)}
STEPS = {"2 x 640x864": (2, (640, 864)), "3 x 480x725": (3, (480, 725)), "1 x 736x992": (1, (736, 992))}
FP32, BF16 = {"precision": "fp32"}, {"precision": "bf16"}


def _measure(
    make: Callable[..., workloads.Work], settings: dict[str, Any], repeats: int, *more: Any
) -> tuple[float, float]:
    return median_seconds(make(Config(device="cpu", **settings), *more), repeats, warmups=2), peak_gigabytes()


def measure(*arguments: Any) -> tuple[float, float]:
    """Median seconds and peak gigabytes, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, *arguments).result()


def peak_gmacs(dtype: torch.dtype) -> float:
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in ((2048, 1024), (1024, 1024), (1024,)))
    with torch.no_grad(), torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        return 2048 * 1024 * 1024 / median_seconds(lambda: kernels.linear(x, weight, bias), 20) / 1e9


def inference(folder: Path, _: argparse.Namespace) -> None:
    peaks = {"fp32": peak_gmacs(torch.float32), "bf16": peak_gmacs(torch.bfloat16)}
    print(f"Matrix products peak at {peaks['fp32']:.0f} GMAC/s in fp32 and {peaks['bf16']:.0f} in bf16.\n")
    ours = {
        "fp32": FP32,
        "bf16": BF16,
        "bf16, compiled": BF16 | {"compile": True},
        "bf16, token_dim 64": BF16 | {"token_dim": 64},
    }
    for name, (size, short_side) in PHOTOS.items():
        photo, common = workloads.write_photo(folder / "photo.jpg", size), {"image_size": short_side}
        peer, peer_bf16 = (measure(workloads.peer_prediction, each | common, 3, photo)[0] for each in (FP32, BF16))
        rows = [
            ["DETR-R50, fp32", f"{peer:.3f}", "1", ""],
            ["DETR-R50, bf16", f"{peer_bf16:.3f}", f"{peer / peer_bf16:.1f}", ""],
        ]
        for title, settings in ours.items():
            seconds, _memory = measure(workloads.our_prediction, settings | common, 15, photo)
            model = build_model(Config(token_dim=settings.get("token_dim")), workloads.CLASSES)
            gmacs = workloads.gmacs(model, tuple(map(int, name.split("x"))))
            share = gmacs / seconds / peaks[settings["precision"]]
            rows.append([f"WB-DETR, {title}", f"{seconds:.3f}", f"{peer / seconds:.1f}", f"{share:.0%}"])
        print_table([f"Photo to boxes, {name}", "Seconds", "Times faster", "Share of peak"], rows)


def training(*_: object) -> None:
    for name, shape in STEPS.items():
        sides = {"DETR-R50": workloads.peer_step, "WB-DETR": workloads.our_step}
        results = {
            f"{side}, {settings['precision']}": measure(make, settings, 3, *shape)
            for side, make in sides.items()
            for settings in (FP32, BF16)
        }
        peer = results["DETR-R50, fp32"][0]
        rows = [[title, f"{s:.2f}", f"{peer / s:.1f}", f"{memory:.1f}"] for title, (s, memory) in results.items()]
        print_table([f"Training step, {name}", "Seconds", "Times faster", "Peak GB"], rows)


def scoring(*_: object) -> None:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    table, generator, found = generated_table(5000, 36_000), np.random.default_rng(0), {}
    for image, image_id in enumerate(table.ids.tolist()):  # Near misses of the image's objects, and of others'.
        near = generator.integers(table.offsets[image] - 5, table.offsets[image + 1] + 1, 100) % len(table.labels)
        boxes = np.sort((table.boxes[near] + generator.normal(0, 6, (100, 4))).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        found[image_id] = Instances(*map(torch.from_numpy, (boxes, table.labels[near], generator.random(100))))
    evaluator = BoxEvaluator(table, table.classes)
    truth, detections, numbers = evaluator.ground_truth(), evaluator.results(found), {}

    def theirs() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            coco = COCO()
            coco.dataset = truth
            coco.createIndex()
            scorer = COCOeval(coco, coco.loadRes(detections), "bbox")
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
        numbers["theirs"] = scorer.stats

    ours = median_seconds(lambda: numbers.update(ours=BoxEvaluator(table, table.classes).score(found)), 3)
    peer = median_seconds(theirs, 1, warmups=0)
    gap = np.abs(numbers["theirs"] - [numbers["ours"][name] for name in METRICS]).max()
    row = ["5,000 images x 100", f"{ours:.2f}", f"{peer:.1f}", f"{peer / ours:.0f}", f"{gap:.0e}"]
    print_table(["COCO scoring", "Ours, s", "pycocotools, s", "Times faster", "Largest difference"], [row])


def loading(_: Path, args: argparse.Namespace) -> None:
    from torchvision.transforms import v2

    table, threads = open_dataset(args.data, only="val").split("val"), torch.get_num_threads()
    torch.set_num_threads(1)  # As in a worker.

    def plain() -> None:
        resize = v2.RandomShortestSize(list(range(480, 801, 32)), 1333)
        finish = v2.Compose(
            [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45] * 3, [0.22] * 3)]
        )
        flip_and_jitter = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)])])
        for path in table.paths:
            image = flip_and_jitter(Image.open(path).convert("RGB"))
            if random.random() < 0.5:
                image = v2.Resize(random.choice([400, 500, 600]))(image)
                image = v2.RandomCrop([random.randint(384, min(600, side)) for side in image.size[::-1]])(image)
            finish(resize(image))

    def ours() -> None:
        for _step in train_loader(table, Config(), torch.device("cpu")).steps(0, 0, lambda _: 0.0):
            pass

    our_rate, plain_rate = (len(table) / median_seconds(work, 3) for work in (ours, plain))
    torch.set_num_threads(threads)
    row = ["One worker", f"{our_rate:.0f}", f"{plain_rate:.0f}", f"{our_rate / plain_rate:.1f}"]
    print_table(["Loading and augmenting", "Ours, images/s", "Plain PIL, images/s", "Times faster"], [row])


def start_up(*_: object) -> None:
    command = [sys.executable, str(ROOT / "main.py"), "--help"]
    print(f"--help: {median_seconds(lambda: subprocess.run(command, capture_output=True, check=True), 5):.2f} s\n")


def growth(folder: Path, _: argparse.Namespace) -> None:
    """With K = 0 and one small decoder layer, nearly all the work is the N layers'."""
    rows, settings = [], BF16 | {"K": 0, "dec_layers": 1}
    for times, side in ((0, 32), (1, 512), (4, 1024), (10, 1619)):
        seconds, memory = measure(workloads.our_step, settings, 3, 1, (side, side))
        if not times:
            idle = memory
        else:
            rows.append([f"{times}x", f"{seconds:.2f}", f"{memory - idle:.2f}"])
    print_table(["N layers: pixels", "Step, s", "GB above an empty step"], rows)
    seconds, memory = measure(workloads.our_step, {"patch_step": 4, "grad_checkpoint": True}, 1, 2, (800, 1333))
    print(f"Patch step 4 on 2 x 800x1333 with --grad_checkpoint: {seconds:.1f} s a step, {memory:.1f} GB\n")


PARTS = {part.__name__: part for part in (inference, training, scoring, loading, start_up, growth)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="COCO, or a sample of it, whose val images are loaded")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.only:
            PARTS[part](Path(scratch), arguments)
