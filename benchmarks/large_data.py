"""Start-up time and memory on generated data of real size: COCO train, and a large YOLO folder."""

import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from harness import generated_table, peak_gigabytes, print_table
from workloads import write_photo

from wbdetr import Config
from wbdetr.datasets import headers
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.datasets.loading.detection import train_loader
from wbdetr.datasets.scoring.boxes import BoxEvaluator

LINKS_TO_A_FILE = 50_000  # File systems limit them.


def link_photos(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True)
    for number, name in enumerate(names):
        if number % LINKS_TO_A_FILE == 0:
            original = write_photo(folder / name, (480, 640))
        else:
            os.link(original, folder / name)


def write_coco(folder: Path) -> None:
    table = generated_table(118_000, 860_000)
    coco = BoxEvaluator(table, table.classes).ground_truth()
    for image, name in zip(coco["images"], table.paths.tolist(), strict=True):
        image["file_name"] = name
    for row in coco["annotations"]:  # Outlines of COCO's mean length, which are most of its file.
        row["bbox"] = [round(value, 2) for value in row["bbox"]]
        row["segmentation"] = [row["bbox"] * 13]
    link_photos(folder / "train2017", table.paths.tolist())
    (folder / "instances_train2017.json").write_text(json.dumps(coco))


def private_megabytes(process: int) -> float:
    """Memory that the process shares with no other."""
    return int(Path(f"/proc/{process}/smaps_rollup").read_text().partition("Private_Dirty:")[2].split()[0]) / 1024


def coco_train(folder: Path) -> None:
    writer = multiprocessing.Process(target=write_coco, args=(folder,))  # So that its memory is not counted.
    writer.start()
    writer.join()
    started = time.perf_counter()
    table = open_dataset(folder).split("train")
    megabytes = (folder / "instances_train2017.json").stat().st_size / 1e6
    print(
        f"118,000 images, 860,000 boxes, {megabytes:.0f} MB of JSON: {time.perf_counter() - started:.0f} s to open, ",
        end="",
    )
    print(f"{peak_gigabytes():.1f} GB at the peak.\n")
    loader, rows = train_loader(table, Config(num_workers=2, image_size=160), torch.device("cpu")), []
    with closing(loader.workers):
        for epoch in range(4):
            for _ in islice(loader.steps(epoch, 0, lambda _: 0.0), 40):
                pass
            processes = [os.getpid(), *sorted(child.pid or 0 for child in multiprocessing.active_children())]
            rows.append([epoch, *(f"{private_megabytes(process):.0f}" for process in processes)])
    print_table(["After 1,280 images of epoch", "Main process, private MB", "Worker 1", "Worker 2"], rows)


def yolo_folder(folder: Path) -> None:
    link_photos(folder / "images", [f"{number}.jpg" for number in range(100_000)])
    (folder / "labels").mkdir()
    for number in range(100_000):
        rows = (f"0 {random.random():.6f} {random.random():.6f} 0.212345 0.112345\n" for _ in range(1 + number % 13))
        (folder / f"labels/{number}.txt").write_text("".join(rows))
    (folder / "classes.txt").write_text("thing\n")
    started = time.perf_counter()
    open_dataset(folder)
    print(f"A YOLO folder of 100,000 images and 700,000 boxes: {time.perf_counter() - started:.0f} s to open.\n")


def slow_disk(folder: Path) -> None:
    """COCO's number of images, on a file system where each open takes 20 ms and each stat 2 ms."""
    names = [f"{number}.jpg" for number in range(123_000)]
    link_photos(folder / "images", names)
    paths = [str(folder / "images" / name) for name in names]
    time.sleep(headers.SETTLED_SECONDS)

    def delayed(call: Callable, seconds: float) -> Callable:
        return lambda *arguments, **options: time.sleep(seconds) or call(*arguments, **options)

    with patch("builtins.open", delayed(open, 0.02)), patch("os.stat", delayed(os.stat, 0.002)):
        for launch in ("first launch", "requeue"):
            started = time.perf_counter()
            headers.read_headers(paths, np.ones(len(paths), dtype=bool))
            print(f"123,000 headers on a slow disk, {launch}: {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    for part in (coco_train, yolo_folder, slow_disk):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = os.path.join(scratch, ".cache")
            part(Path(scratch))
