"""Runs the CUDA tests, then times config.yaml's model beside transformers' DETR-R50 on one GPU. Needs no network.

Both train on the same multi-scale batches from our loader: of --data, or else of generated photos in COCO's shapes.
To try the script itself without a GPU: --device cpu --batch_sizes 2 --steps 1 --image_size 64 --no_compile
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import torch
import workloads
from harness import ROOT, generated_table, median_seconds, print_table
from torchvision.ops import box_convert

from wbdetr import Config, accelerate, build_model
from wbdetr.datasets.formats.discover import load_dataset
from wbdetr.datasets.loading.detection import train_loader
from wbdetr.datasets.table import AnnotationTable
from wbdetr.models.tokeniser import Normalise
from wbdetr.training.optimiser import Optimiser
from wbdetr.util.device import autocast, on_device, pick_device, pick_dtype, send, tune_process
from wbdetr.util.structures import Batch, inside

Step = Callable[[Batch], None]
# COCO's most common shapes, in about its proportion of wide to upright.
COCO_SHAPES = [(480, 640)] * 3 + [(427, 640)] * 3 + [(375, 500), (640, 480), (640, 427), (612, 612)]
GENERATED_IMAGES = 4000


def generated_photos(folder: Path) -> AnnotationTable:
    table = generated_table(GENERATED_IMAGES, workloads.OBJECTS * GENERATED_IMAGES)
    photos = [str(workloads.write_photo(folder / f"{n}.jpg", size, n)) for n, size in enumerate(COCO_SHAPES)]
    turn = np.arange(GENERATED_IMAGES) % len(photos)
    return replace(table, paths=np.array(photos)[turn], sizes=np.array(COCO_SHAPES)[turn])


def our_step(config: Config, device: torch.device) -> Step:
    """Forward, matching, loss after every layer, backward, clipping and AdamW, with all the recipe's dropout."""
    dtype, model = (
        pick_dtype(config.precision, device),
        accelerate(build_model(config, workloads.CLASSES).to(device), config),
    )
    optimiser = Optimiser(model, config, dtype)

    def step(batch: Batch) -> None:
        with autocast(device, dtype):
            raw = model(batch.inputs)
        torch.stack(list(model.loss(raw, batch.targets).values())).sum().backward()
        optimiser.step(1.0)

    return step


def peer_step(config: Config, device: torch.device) -> Step:
    """As it ships: the loss after the last layer only, and no dropout inside attention or the FFNs."""
    dtype, model = pick_dtype(config.precision, device), workloads._peer(str(device)).train()
    if config.compile:  # The network alone, because the matcher runs on the host.
        model.model.compile(dynamic=True)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, normalise = torch.optim.AdamW(parameters, lr=1e-5, fused=True), Normalise().to(device)

    def step(batch: Batch) -> None:
        images = normalise(batch.inputs)
        labels = [
            {
                "class_labels": send(target.labels, device),
                "boxes": send(box_convert(target.boxes, "xyxy", "cxcywh"), device) / size.flip(0).repeat(2),
            }
            for target, size in zip(batch.targets, images.sizes, strict=True)
        ]
        mask = inside(images.sizes, *images.pixels.shape[1:3])
        with autocast(device, dtype):
            loss = model(pixel_values=images.pixels.permute(0, 3, 1, 2), pixel_mask=mask, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return step


TRAINERS = {  # The first is what the others are compared with.
    "DETR-R50": (peer_step, {}),
    "DETR-R50, compiled": (peer_step, {"compile": True}),
    "WB-DETR": (our_step, {}),
    "WB-DETR, --compile": (our_step, {"compile": True}),
    "WB-DETR, --cuda_graphs": (our_step, {"cuda_graphs": True}),
}


def measure(make: Callable[..., Step], config: Config, table: AnnotationTable, steps: int) -> tuple[float, ...]:
    """Images a second, the seconds that a first pass over the same steps took, and the GPU's peak gigabytes.

    That pass compiles and records. As in the recipe, batches are grouped by shape from 32 images.
    """
    device = pick_device(config.device)
    gc.collect()
    torch.compiler.reset()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    step, seconds = make(config, device), []
    with closing(train_loader(table, config, device)) as loader:
        for _ in range(2):
            epochs = chain.from_iterable(loader.steps(epoch, 0, lambda _: 0.0) for epoch in count())
            started, images = time.perf_counter(), 0
            for batch in on_device(islice(chain.from_iterable(epochs), steps), device):
                step(batch)
                images += len(batch.ids)
            torch.get_device_module(device).synchronize()
            seconds.append(time.perf_counter() - started)
    return images / seconds[1], seconds[0], torch.cuda.max_memory_reserved() / 1e9 if device.type == "cuda" else 0.0


def compare_training(config: Config, table: AnnotationTable, steps: int, compiled: bool) -> None:
    results = {
        name: measure(make, replace(config, **settings), table, steps)
        for name, (make, settings) in TRAINERS.items()
        if compiled or "compile" not in settings
    }
    rows = [
        [name, f"{rate:.1f}", f"{rate / results['DETR-R50'][0]:.2f}", f"{first_pass:.0f}", f"{memory:.1f}"]
        for name, (rate, first_pass, memory) in results.items()
    ]
    title = f"Training, batch {config.batch_size}, {config.precision}"
    print_table([title, "Images a second", "Times DETR-R50's", "First pass, s", "Peak GB reserved"], rows)


def compare_prediction(config: Config, photo: Path, repeats: int) -> None:
    makers = workloads.peer_prediction, workloads.our_prediction
    theirs, ours = (median_seconds(make(config, photo), repeats, warmups=3) for make in makers)
    row = [config.precision, f"{1000 * theirs:.1f}", f"{1000 * ours:.1f}", f"{theirs / ours:.1f}"]
    print_table(["From a JPEG to boxes", "DETR-R50, ms", "WB-DETR, ms", "Times faster"], [row])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="COCO, or another dataset of up to 91 classes")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp32"], help="fp32 is TF32 for both sides")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--steps", type=int, default=160, help="batches to time, each with its own update")
    parser.add_argument("--image_size", type=int, default=800)
    parser.add_argument("--no_compile", action="store_true", help="leave out the compiled rows, which take minutes")
    args = parser.parse_args()
    failed = 0
    if args.device.startswith("cuda"):
        if not torch.cuda.is_available():
            sys.exit("This benchmark needs a CUDA GPU.")
        failed = subprocess.call([sys.executable, "-P", "-m", "pytest", "-q", "tests/models/test_cuda.py"], cwd=ROOT)
        print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    tune_process()
    sizes = {"image_size": args.image_size, "max_size": args.image_size * 1333 // 800}
    config = Config(device=args.device, precision=args.precision, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        table = load_dataset(args.data).split("train") if args.data else generated_photos(Path(folder))
        compare_prediction(config, workloads.write_photo(Path(folder, "photo.jpg"), COCO_SHAPES[0]), args.steps)
        for batch_size in args.batch_sizes:
            compare_training(replace(config, batch_size=batch_size), table, args.steps, not args.no_compile)
    return failed


if __name__ == "__main__":
    sys.exit(main())
