"""`wbdetr segment demo`: drop a photo, draw boxes, save the masks."""

import io
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...datasets.formats.writing import UniqueStems
from ...inference.demo.server import Demo, Upload, encoded
from ...util.files import write_json
from . import masks
from .masks import Rle
from .predict import INDEX, Objects, draw_segmented, save_masks
from .segmenter import Embedded, Segmenter


@dataclass
class Photo:
    embedded: Embedded
    # By box in pixels: its mask, and the same at the preview's size.
    masks: dict[tuple[int, ...], tuple[Rle, Rle]] = field(default_factory=dict)


class SegmentDemo(Demo[Photo]):
    title = "Boxes to masks"

    def __init__(self, segmenter: Segmenter, adapter: str | None) -> None:
        self.segmenter = segmenter
        self.model = segmenter.base + (f", with the adapter {adapter}" if adapter else ", untuned")
        self.controls = Path(__file__).with_suffix(".html").read_text("utf-8")

    def analyse(self, path: str) -> Photo:
        return Photo(self.segmenter.embed(path))

    def view(self, upload: Upload[Photo], choices: dict[str, Any]) -> tuple[Image.Image, str, list[str]]:
        objects = self._objects(upload, choices)
        on_preview = [
            {
                "box": [value * upload.preview_scale for value in each["box"]],
                "segmentation": upload.result.masks[tuple(each["box"])][1],
            }
            for each in objects
        ]
        lines = [
            f"{number}  box {each['box']}  {masks.area(each['segmentation']):,} pixels"
            for number, each in enumerate(objects, 1)
        ]
        summary = {0: "No masks yet", 1: "1 mask"}.get(len(objects), f"{len(objects)} masks")
        return draw_segmented(upload.preview, on_preview), summary, lines

    def save(self, upload: Upload[Photo], choices: dict[str, Any], kind: str) -> bytes:
        objects = self._objects(upload, choices)
        if kind == "picture":
            return encoded(draw_segmented(upload.picture, objects))
        if kind == "union":
            union = masks.union([each["segmentation"] for each in objects])
            return encoded(Image.fromarray(masks.decode(union)).convert("L"), "PNG")
        with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            folder = Path(name)  # As `segment predict` fills it.
            entry = save_masks(upload.picture, objects, folder, UniqueStems()(upload.name))
            write_json(folder / INDEX, [{"file": upload.name} | entry])
            for path in sorted(folder.rglob("*.*")):
                archive.write(path, path.relative_to(folder))
        return file.getvalue()

    def _objects(self, upload: Upload[Photo], choices: dict[str, Any]) -> Objects:
        """The page's boxes are fractions of the photo. SAM runs only for those that are new."""
        photo = upload.result
        boxes = (np.reshape(choices["boxes"], (-1, 4)) * (upload.picture.size * 2)).round().astype(int).tolist()
        new = [box for box in boxes if tuple(box) not in photo.masks]
        for box, rle in zip(new, self.segmenter.segment(photo.embedded, new), strict=True):
            small = Image.fromarray(masks.decode(rle)).resize(upload.preview.size)
            photo.masks[tuple(box)] = rle, masks.encode(np.asarray(small))
        return [{"box": box, "segmentation": photo.masks[tuple(box)][0]} for box in boxes]
