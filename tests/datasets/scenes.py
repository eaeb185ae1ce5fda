"""Small datasets of distinct pictures, for the tests of reading and splitting."""

import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from wbdetr.datasets.formats.discover import open_dataset

SIZE = (80, 40)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def photo(path, seed=None, **options):
    """Smooth blotches, which differ from path to path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(zlib.crc32(ascii(seed or str(path)).encode()))
    Image.fromarray(random.integers(256, size=(4, 8, 3), dtype=np.uint8)).resize(SIZE).save(path, **options)


def coco(path, names, folder=None, classes=("pear",), row=None, **more):
    """One box in each image, of the classes in turn. With `folder`, the photos are made too."""
    for name in names if folder else ():
        photo(f"{folder}/{name}")
    images = [{"id": n, "file_name": name, "width": SIZE[0], "height": SIZE[1]} for n, name in enumerate(names, 1)]
    rows = [
        {"id": n, "image_id": n, "category_id": 1 + n % len(classes), "bbox": [10, 10, 40, 10]} | (row or {})
        for n in range(1, len(names) + 1)
    ]
    categories = [{"id": n, "name": name} for n, name in enumerate(classes, 1)]
    write(path, json.dumps({"images": images, "annotations": rows, "categories": categories} | more))


def yolo(root, names, folder="", text="0 0.5 0.5 0.25 0.5\n"):
    for name in names:
        photo(f"{root}/images/{folder}/{name}.jpg")
        if text is not None:
            write(f"{root}/labels/{folder}/{name}.txt", text)


def voc(path, inside="<bndbox><xmin>10</xmin><ymin>10</ymin><xmax>50</xmax><ymax>20</ymax></bndbox>", head=""):
    write(path, f"<annotation>{head}<object><name>pear</name>{inside}</object></annotation>")


def stems(table):
    return sorted(Path(path).stem for path in table.paths.tolist())


def splits_of(data, **options):
    dataset = open_dataset(data, **options)
    assert not dataset.problems()
    return {name: "".join(stems(table)) for name, table in dataset.splits.items()}


def only_table(data, **options):
    """Of a dataset with one image."""
    dataset = open_dataset(data, **options)
    assert not dataset.problems()
    return dataset.split("train")
