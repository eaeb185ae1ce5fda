"""`wbdetr demo`: drop a photo, move the threshold, save the detections."""

import json
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Any

from PIL import Image

from ...util.errors import some
from ..detections import Detections
from ..predictor import Predictor
from ..sources import take
from .server import Demo, Upload, encoded


class DetectionDemo(Demo[Detections]):
    title = "WB-DETR demo"

    def __init__(self, predictor: Predictor, weights: str) -> None:
        self.predictor = predictor
        self.model = f"{weights}, which finds {some(list(predictor.names.values()), limit=8)}"
        controls = Template(Path(__file__).with_suffix(".html").read_text("utf-8"))
        self.controls = controls.safe_substitute(validated_threshold=predictor.threshold)

    def analyse(self, path: str) -> Detections:
        """All that the model finds. The threshold only filters."""
        return self.predictor.predict(take(path), threshold=0)

    def view(self, upload: Upload[Detections], choices: dict[str, Any]) -> tuple[Image.Image, str, list[str]]:
        found, scale = _above_threshold(upload, choices), upload.preview_scale
        on_preview = replace(
            found,
            boxes=found.boxes * scale,
            points=None if found.points is None else found.points * scale,
            size=(upload.preview.height, upload.preview.width),
            original=take(upload.preview),
        )
        counts = some([f"{count} {name}" for name, count in found.counts().items()], limit=20)
        places = (found.boxes if found.points is None else found.points).round().int().tolist()
        lines = list(map("{:.2f}  {}  {}".format, found.scores.tolist(), found.names, places))
        return on_preview.draw(), f"{len(found)} found" + (f": {counts}" if counts else ""), lines

    def save(self, upload: Upload[Detections], choices: dict[str, Any], kind: str) -> bytes:
        found = _above_threshold(upload, choices)
        if kind == "picture":
            return encoded(replace(found, original=take(upload.picture)).draw())
        return json.dumps([found.to_dict() | {"file": upload.name}], ensure_ascii=False).encode()


def _above_threshold(upload: Upload[Detections], choices: dict[str, Any]) -> Detections:
    return upload.result[upload.result.scores >= choices["threshold"]]
