"""Generated pictures of shapes, for the demo and the tests. Colour says nothing about the class."""

import math
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image, ImageDraw

from ..util.files import write_json
from .writing import require_empty

NAMES = ("circle", "square", "triangle")
OVERSAMPLING = 2  # Drawn larger and then reduced, for smooth edges.


def generate_shapes(folder: Path, train: int, val: int, size: tuple[int, int] = (192, 256)) -> None:
    require_empty(folder)
    for split, count in (("train", train), ("val", val)):
        (folder / f"{split}2017").mkdir(parents=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            picture, objects = _scene(Random(f"{split} {number}"), *size)
            picture.save(folder / f"{split}2017" / f"{number:05}.jpg", quality=92)
            images.append({"id": number, "file_name": f"{number:05}.jpg", "height": size[0], "width": size[1]})
            for category, box in objects:
                facts = {"category_id": category, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
                annotations.append({"id": len(annotations) + 1, "image_id": number, **facts})
        categories = [{"id": number, "name": name} for number, name in enumerate(NAMES, 1)]
        coco = {"info": {}, "categories": categories, "images": images, "annotations": annotations}
        write_json(folder / "annotations" / f"instances_{split}2017.json", coco)


def _scene(random: Random, height: int, width: int) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    """A picture, and its objects' category ids and xywh boxes."""
    blotches = Image.frombytes("RGB", (4, 3), bytes(random.randint(15, 95) for _ in range(36)))
    picture = blotches.resize((width * OVERSAMPLING, height * OVERSAMPLING), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    objects: list[tuple[int, list[int]]] = []
    for _ in range(random.randint(2, 7)):
        side = round(min(height, width) * random.uniform(0.15, 0.38))
        x, y = random.randint(0, width - side), random.randint(0, height - side)
        centre = (x + side / 2, y + side / 2)
        if any(math.dist(centre, (u + s / 2, v + s / 2)) < 0.6 * (side + s) for _, (u, v, s, _) in objects):
            continue
        category = random.randint(1, len(NAMES))
        colour = tuple(random.sample([random.randint(190, 255), random.randint(60, 255), random.randint(60, 200)], 3))
        x1, y1, x2, y2 = (
            x * OVERSAMPLING,
            y * OVERSAMPLING,
            (x + side) * OVERSAMPLING - 1,
            (y + side) * OVERSAMPLING - 1,
        )
        if NAMES[category - 1] == "triangle":
            pen.polygon([(x1, y2), (x2, y2), ((x1 + x2) / 2, y1)], colour)
        else:
            (pen.ellipse if NAMES[category - 1] == "circle" else pen.rectangle)((x1, y1, x2, y2), colour)
        objects.append((category, [x, y, side, side]))
    return picture.reduce(OVERSAMPLING), objects
