"""Generated pictures of shapes, for the demo and the tests. Colour says nothing about the class."""

import math
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image, ImageDraw

from ..util.files import completing, write_json
from .formats.writing import require_empty
from .scoring.evaluator import as_keypoints

NAMES = ("circle", "square", "triangle")
OVERSAMPLING = 2  # Drawn larger and then reduced, for smooth edges.


def generate_shapes(
    folder: Path, train: int, val: int, size: tuple[int, int] = (192, 256), quads: bool = False
) -> None:
    """With `quads`, every object is a tilted quadrilateral with its corners as keypoints, clockwise from top left."""
    require_empty(folder)
    with completing(folder):
        _write_splits(folder, train, val, size, quads)


def _write_splits(folder: Path, train: int, val: int, size: tuple[int, int], quads: bool) -> None:
    for split, count in (("train", train), ("val", val)):
        (folder / f"{split}2017").mkdir(parents=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            picture, objects = _scene(Random(f"{split} {number}"), *size, quads)
            picture.save(folder / f"{split}2017" / f"{number:05}.jpg", quality=92)
            images.append({"id": number, "file_name": f"{number:05}.jpg", "height": size[0], "width": size[1]})
            for facts in objects:
                area = facts["bbox"][2] * facts["bbox"][3]
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": number, **facts, "area": area, "iscrowd": 0}
                )
        categories = [{"id": number, "name": name} for number, name in enumerate(["quad"] if quads else NAMES, 1)]
        coco = {"info": {}, "categories": categories, "images": images, "annotations": annotations}
        write_json(folder / "annotations" / f"instances_{split}2017.json", coco)


def _scene(random: Random, height: int, width: int, quads: bool) -> tuple[Image.Image, list[dict[str, Any]]]:
    """A picture, and its objects' COCO fields."""
    blotches = Image.frombytes("RGB", (4, 3), bytes(random.randint(15, 95) for _ in range(36)))
    picture = blotches.resize((width * OVERSAMPLING, height * OVERSAMPLING), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    places: list[tuple[int, int, int]] = []
    objects = []
    for _ in range(random.randint(2, 7)):
        side = round(min(height, width) * random.uniform(0.15, 0.38))
        x, y = random.randint(0, width - side), random.randint(0, height - side)
        centre = (x + side / 2, y + side / 2)
        if any(math.dist(centre, (u + s / 2, v + s / 2)) < 0.6 * (side + s) for u, v, s in places):
            continue
        places.append((x, y, side))
        category = random.randint(1, len(NAMES))
        colour = tuple(random.sample([random.randint(190, 255), random.randint(60, 255), random.randint(60, 200)], 3))
        if quads:
            objects.append(_quad(pen, random, centre, side / 2, colour))
            continue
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
        objects.append({"category_id": category, "bbox": [x, y, side, side]})
    return picture.reduce(OVERSAMPLING), objects


def _quad(
    pen: ImageDraw.ImageDraw, random: Random, centre: tuple[float, float], radius: float, colour: tuple[int, ...]
) -> dict[str, Any]:
    tilt, corners = random.uniform(-20, 20), []
    for direction in (225, 315, 45, 135):
        angle, reach = math.radians(direction + tilt + random.uniform(-15, 15)), radius * random.uniform(0.75, 1)
        corners.append([round(centre[0] + reach * math.cos(angle), 2), round(centre[1] + reach * math.sin(angle), 2)])
    pen.polygon([(x * OVERSAMPLING, y * OVERSAMPLING) for x, y in corners], colour)
    xs, ys = zip(*corners, strict=True)
    return {"category_id": 1, "bbox": [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)], **as_keypoints(corners)}
