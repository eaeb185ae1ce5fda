"""`wbdetr segment predict`: boxes in; a PNG for each mask, a drawn picture and COCO's RLE out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ...datasets.formats.writing import UniqueStems
from ...inference.drawing import class_colour, draw_objects
from ...inference.sources import source_picture
from ...util.console import Progress, warn
from ...util.errors import UserError
from ...util.files import write_json
from . import masks
from .evaluate import draw_masks
from .segmenter import Segmenter

BoxFinder = Callable[[str], list[dict[str, Any]]]  # From a path to objects, each with a `box` and perhaps a `name`.


def write_masks(
    segmenter: Segmenter, paths: Sequence[str], find: BoxFinder, folder: Path, best_of_three: bool
) -> tuple[int, int]:
    """Returns the number of masks, and of files that failed."""
    entries, stems = [], UniqueStems()
    (folder / "masks").mkdir(parents=True)
    try:
        with Progress("Segmenting") as progress:
            for number, path in enumerate(paths):
                progress.show(number / len(paths))
                try:
                    entries.append(_one_image(segmenter, path, find(path), folder, stems(path), best_of_three))
                except UserError as error:
                    warn(str(error) if path in str(error) else f"{path}: {error}")
    finally:  # SAM is slow, so what is done is kept.
        write_json(folder / "masks.json", entries)
    return sum(len(entry["detections"]) for entry in entries), len(paths) - len(entries)


def _one_image(
    segmenter: Segmenter, path: str, objects: list[dict[str, Any]], folder: Path, stem: str, best_of_three: bool
) -> dict[str, Any]:
    picture, boxes = source_picture(path), [each["box"] for each in objects]
    rles = segmenter.segment(segmenter.embed(path), boxes, best_of_three) if objects else []
    detections = []
    for number, (facts, rle) in enumerate(zip(objects, rles, strict=True), 1):
        name = f"masks/{stem}-{number}.png"
        Image.fromarray(masks.decode(rle)).convert("L").save(folder / name)
        detections.append(facts | {"mask": name, "segmentation": rle})
    captions, colours = [each.get("name", "") for each in objects], [class_colour(n + 1) for n in range(len(objects))]
    draw_objects(draw_masks(picture, rles), boxes, captions, colours).save(folder / f"{stem}.jpg", quality=90)
    return {
        "file": path,
        "picture": f"{stem}.jpg",
        "width": picture.width,
        "height": picture.height,
        "detections": detections,
    }
