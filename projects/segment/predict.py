"""`wbdetr segment predict`: boxes in; a PNG for each mask, a drawn picture and COCO's RLE out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ...datasets.formats.writing import UniqueStems
from ...inference.drawing import class_colour, draw_objects
from ...inference.sources import source_picture
from ...util.files import completing
from ...workflows.failures import Failures, each_photo
from ...workflows.predict.outputs import JsonList
from . import masks
from .evaluate import draw_masks
from .segmenter import Segmenter

INDEX = "masks.json"
Objects = list[dict[str, Any]]  # Each has a `box`, and perhaps a `name`. SAM adds its `segmentation`.


def write_masks(
    segmenter: Segmenter,
    paths: Sequence[str],
    find: Callable[[str], Objects],
    folder: Path,
    best_of_three: bool,
    failures: Failures,
) -> int:
    """Returns the number of masks. SAM is slow, so each photo's results are on disk before the next is begun."""
    stems, count = UniqueStems(), 0

    def segment(path: str) -> dict[str, Any]:
        objects = find(path)
        boxes = [each["box"] for each in objects]
        rles = segmenter.segment(segmenter.embed(path), boxes, best_of_three) if objects else []
        objects = [each | {"segmentation": rle} for each, rle in zip(objects, rles, strict=True)]
        return {"file": path} | save_masks(source_picture(path), objects, folder, stems(path))

    with completing(folder), JsonList(folder / INDEX) as index:
        for _, entry in each_photo(paths, segment, "Segmenting", failures):
            index.append(entry)
            count += len(entry["detections"])
    return count


def save_masks(picture: Image.Image, objects: Objects, folder: Path, stem: str) -> dict[str, Any]:
    """Writes one photo's masks and its drawn copy, and returns its entry in the index."""
    (folder / "masks").mkdir(exist_ok=True)
    detections: Objects = [each | {"mask": f"masks/{stem}-{number}.png"} for number, each in enumerate(objects, 1)]
    for each in detections:
        Image.fromarray(masks.decode(each["segmentation"])).convert("L").save(folder / each["mask"])
    draw_segmented(picture, objects).save(folder / f"{stem}.jpg", quality=90)
    return {"picture": f"{stem}.jpg", "width": picture.width, "height": picture.height, "detections": detections}


def draw_segmented(picture: Image.Image, objects: Objects) -> Image.Image:
    """A copy of the picture with each object's mask, box and name or number."""
    tinted = draw_masks(picture.copy(), [each["segmentation"] for each in objects])
    captions = [each.get("name", str(number)) for number, each in enumerate(objects, 1)]
    colours = [class_colour(number) for number in range(1, len(objects) + 1)]
    return draw_objects(tinted, [each["box"] for each in objects], captions, colours)
