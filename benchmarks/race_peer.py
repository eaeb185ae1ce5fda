"""The peer's side of the race: a YOLO on one thread. `race.py` starts it in the peer's own environment.

Writes `curve.json` into the output folder: a list of {"minutes", "detections"}, the last being the final weights.
"""

import argparse
import copy
import json
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

SNAPSHOTS = 5


def write_yolo_dataset(coco_root: Path, folder: Path) -> Path:
    """Mirrors a COCO layout as YOLO labels beside links to its images, and returns the dataset's YAML file."""
    for split in ("train", "val"):
        coco = json.loads((coco_root / f"annotations/instances_{split}2017.json").read_bytes())
        label_of = {category["id"]: label for label, category in enumerate(coco["categories"])}
        objects = defaultdict(list)
        for row in coco["annotations"]:
            if not row.get("iscrowd"):
                objects[row["image_id"]].append(row)
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for image in coco["images"]:
            source = (coco_root / f"{split}2017" / image["file_name"]).resolve()
            (folder / "images" / split / f"{image['id']}{source.suffix}").symlink_to(source)
            lines = []
            for row in objects[image["id"]]:
                (x, y, w, h), width, height = row["bbox"], image["width"], image["height"]
                box = f"{(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}"
                lines.append(f"{label_of[row['category_id']]} {box}\n")
            (folder / "labels" / split / f"{image['id']}.txt").write_text("".join(lines))
    names = [category["name"] for category in coco["categories"]]
    description = {"path": str(folder), "train": "images/train", "val": "images/val", "names": names}
    (folder / "data.yaml").write_text(json.dumps(description))
    return folder / "data.yaml"


def detect(model: Any, images: Path, category_ids: list[int], size: int) -> list[dict[str, Any]]:
    """COCO results for every image in the folder, with the thresholds of the peer's own validation."""
    rows = []
    for result in model.predict(str(images), imgsz=size, conf=0.001, device="cpu", stream=True, verbose=False):
        for x1, y1, x2, y2, score, label in result.boxes.data.tolist():
            found = {"category_id": category_ids[int(label)], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            rows.append({"image_id": int(Path(result.path).stem), **found})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--weights", required=True)
    parser.add_argument("--image_size", type=int, required=True)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    args = parser.parse_args()
    out = args.output_dir.resolve()

    # Set before the import, which reads them. A font of this name keeps it from downloading one.
    (out / "settings/Ultralytics").mkdir(parents=True)
    (out / "settings/Ultralytics/Arial.ttf").touch()
    os.environ.update(YOLO_OFFLINE="True", YOLO_AUTOINSTALL="False", YOLO_CONFIG_DIR=str(out / "settings"))
    import torch
    from ultralytics import YOLO, settings

    settings.update(sync=False)
    snapshots: list[tuple[float, Path]] = []

    def keep_snapshot(trainer: Any) -> None:
        minutes = (time.time() - trainer.train_time_start) / 60
        if minutes >= args.minutes * (len(snapshots) + 1) / SNAPSHOTS:
            snapshots.append((minutes, out / f"snapshot{len(snapshots)}.pt"))
            torch.save({"model": copy.deepcopy(trainer.ema.ema), "train_args": vars(trainer.args)}, snapshots[-1][1])

    model = YOLO(args.weights)
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(1))
    model.add_callback("on_train_epoch_end", keep_snapshot)
    model.train(
        data=str(write_yolo_dataset(args.data, out / "data")),
        time=args.minutes / 60,
        imgsz=args.image_size,
        batch=8,
        nbs=8,
        optimizer="AdamW",
        lr0=2e-3,
        warmup_epochs=0.5,
        warmup_bias_lr=0,
        cache="ram",
        val=False,
        amp=False,
        plots=False,
        pretrained=not args.weights.endswith(".yaml"),
        device="cpu",
        workers=0,
        project=str(out),
    )
    # The peer's own last.pt stands for the end of the run, in place of any snapshot taken at the same moment.
    points = [point for point in snapshots if point[0] < 0.95 * args.minutes] + [(args.minutes, model.trainer.last)]
    categories = json.loads((args.data / "annotations/instances_val2017.json").read_bytes())["categories"]
    ids = [category["id"] for category in categories]
    curve = [
        {"minutes": at, "detections": detect(YOLO(path), out / "data/images/val", ids, args.image_size)}
        for at, path in points
    ]
    (out / "curve.json").write_text(json.dumps(curve))


if __name__ == "__main__":
    main()
