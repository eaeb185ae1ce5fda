"""Do the choices of the paper's run learn? Trains grids/pilot.yaml on generated scenes, and writes table.md.

    python benchmarks/pilot.py --output_dir runs/pilot

A run takes under two minutes on one core, and there are fifteen. The same command picks up where it stopped. Any other
flag goes to every run.
"""

import sys
from pathlib import Path
from random import Random

import numpy as np
from ablate import Run, mean_and_spread, plan, study_parser, train_all
from harness import ROOT, markdown_table
from PIL import Image, ImageDraw
from scipy.optimize import linear_sum_assignment

import wbdetr
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.training.run_folder import LAST, LOG, read_log
from wbdetr.util.files import read_yaml, write_json, write_text

GRID, PLUGIN = ROOT / "benchmarks/grids/pilot.yaml", ROOT / "benchmarks/pilot_plugin.py"
IMAGES = {"train": 6400, "val": 500}
SIZES = ((72, 96), (64, 96), (96, 72), (72, 72))  # Heights and widths, in COCO's usual proportions.
PLACING_ATTEMPTS = 50
COLUMNS = {"AP": 1, "AP50": 1, "Centre error, x": 3, "Centre error, y": 3}  # With their decimal places.


def draw_scene(random: Random) -> tuple[Image.Image, list[list[int]]]:
    """Two or three bright rectangles that do not touch, on dark blotches. Boxes are x, y, width and height.

    `wbdetr shapes` is too hard: its objects are smaller and in three classes, and DETR's decoder is slow to start.
    """
    height, width = random.choice(SIZES)
    blotches = Image.frombytes("RGB", (4, 3), bytes(random.randint(15, 95) for _ in range(36)))
    picture = blotches.resize((width, height), Image.Resampling.BILINEAR)
    pen, wanted = ImageDraw.Draw(picture), random.randint(2, 3)
    boxes: list[list[int]] = []
    for _ in range(PLACING_ATTEMPTS):
        w, h = (round(min(height, width) * random.uniform(0.25, 0.5)) for _ in range(2))
        x, y = random.randint(0, width - w), random.randint(0, height - h)
        if all(x > x2 + w2 or x2 > x + w or y > y2 + h2 or y2 > y + h for x2, y2, w2, h2 in boxes):
            boxes.append([x, y, w, h])
            pen.rectangle((x, y, x + w - 1, y + h - 1), tuple(random.randint(150, 255) for _ in range(3)))
        if len(boxes) == wanted:
            break
    return picture, boxes


def write_scenes(folder: Path, split: str) -> None:
    """One split in COCO's layout, unless it is there already."""
    labels = folder / "annotations" / f"instances_{split}2017.json"
    if labels.exists():
        return
    (folder / f"{split}2017").mkdir(parents=True, exist_ok=True)
    images, objects = [], []
    for number in range(1, IMAGES[split] + 1):
        picture, boxes = draw_scene(Random(f"{split} {number}"))
        name = f"{number:05}.jpg"
        picture.save(folder / f"{split}2017" / name, quality=92)
        images.append({"id": number, "file_name": name, "height": picture.height, "width": picture.width})
        objects += [{"image_id": number, "category_id": 1, "bbox": box, "area": box[2] * box[3]} for box in boxes]
    annotations = [{"id": number, "iscrowd": 0, **each} for number, each in enumerate(objects, 1)]
    write_json(labels, {"categories": [{"id": 1, "name": "rectangle"}], "images": images, "annotations": annotations})


def centre_errors(run: Run) -> list[float]:
    """Mean errors in x and y on val, as shares of the side. An image's n objects are paired with its n best boxes."""
    table = open_dataset(run.data).split("val")
    detections = wbdetr.load(run.folder / LAST, plugin=PLUGIN).predict(table.paths.tolist(), threshold=0)
    errors = []
    for image, found in enumerate(detections):
        wanted = table.objects(image)[0]
        corner_gaps = wanted[:, None] - found.boxes[: len(wanted)].numpy()  # [n, n, xyxy]
        gaps = np.abs(corner_gaps[..., :2] + corner_gaps[..., 2:]) / 2 / found.size[::-1]
        errors.append(gaps[linear_sum_assignment(gaps.sum(-1))])
    return np.concatenate(errors).mean(0).tolist()


def measure(run: Run) -> list[float]:
    """The COLUMNS, for the run's last weights."""
    ap, ap50 = read_log(run.folder / LOG)[-1]["test_coco_eval_bbox"][:2]
    return [100 * ap, 100 * ap50, *centre_errors(run)]


def summarise(runs: list[Run], seeds: int) -> str:
    rows: dict[str, list[list[float]]] = {}
    for run in runs:
        if run.result_file.exists():
            rows.setdefault(run.row, []).append(measure(run))
    table = []
    for row, results in rows.items():
        columns = np.transpose(results).tolist()
        cells = [mean_and_spread(each, seeds, digits) for each, digits in zip(columns, COLUMNS.values(), strict=True)]
        table.append([row, *cells, ", ".join(f"{ap:.1f}" for ap in columns[0])])
    return markdown_table(["", *COLUMNS, "AP by seed"], table)


def main() -> None:
    args, more_flags = study_parser(__doc__).parse_known_args()
    args.data = [args.output_dir / "scenes"]
    for split in IMAGES:
        write_scenes(args.data[0], split)
    runs = plan(read_yaml(GRID), args)
    train_all(runs, args, ["--plugin", str(PLUGIN), *more_flags])
    table = summarise(runs, args.seeds)
    write_text(args.output_dir / "table.md", table)
    print(table)


if __name__ == "__main__":
    try:
        main()
    except wbdetr.UserError as error:
        sys.exit(f"error: {error}")
