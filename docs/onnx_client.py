"""Runs an exported model with numpy, Pillow and onnxruntime alone, and gives the detections of `wbdetr predict`.

python onnx_client.py model.onnx photo.jpg [more.jpg ...]
"""

import json
import math
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before the import, or onnxruntime reports its use.

import numpy as np
import onnxruntime
from PIL import ExifTags, Image, ImageOps

GREY = (124, 116, 104)  # What the model takes to lie beyond an image's edge.


class Detector:
    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        texts = self.session.get_modelmeta().custom_metadata_map
        self.facts = {key: json.loads(text) for key, text in texts.items()}
        if "format_version" not in self.facts:
            raise ValueError(f"{path} is from wbdetr 0.2 or before, and repeats objects. Export it again.")
        if self.facts["tile"]:
            raise ValueError(f"{path} was trained on tiles, which this client does not cut. Use wbdetr predict.")

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        if self.facts["size"]:  # As large as fits the fixed input.
            scale = min(self.facts["size"][0] / height, self.facts["size"][1] / width)
            return max(1, round(scale * width)), max(1, round(scale * height))
        (short, long), side, limit = sorted((width, height)), self.facts["image_size"], self.facts["max_size"]
        if long / short * side > limit:
            side = max(1, round(limit * short / long))
        other = int(min(side * long / short, limit))
        return (other, side) if height <= width else (side, other)

    def read(self, path: str) -> tuple[Image.Image, tuple[int, int]]:
        """The upright picture at the input's size, and its own width and height."""
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):
                raise ValueError(f"{path} has more than 8 bits a channel. Use wbdetr predict.")
            turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            width, height = image.size[::-1] if turned else image.size
            size = self.input_size(width, height)
            if (scale := max(size[0] / width, size[1] / height)) <= 0.5:  # A large JPEG is decoded smaller.
                image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
            upright = ImageOps.exif_transpose(image).convert("RGBA")
        picture = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
        # Pillow's filter averages over all the pixels that it replaces. cv2.resize's default does not.
        return picture.resize(size, Image.Resampling.BILINEAR), (width, height)

    def predict(self, path: str, threshold: float | None = None) -> list[dict]:
        """Best first. Boxes are xyxy, in the upright image's pixels."""
        picture, size = self.read(path)
        frame = Image.new("RGB", tuple(self.facts["size"][::-1]) if self.facts["size"] else picture.size, GREY)
        frame.paste(picture)
        boxes, scores, labels, *points = (each[0] for each in self.session.run(None, {"images": np.array(frame)[None]}))

        scale = np.divide(frame.size, picture.size) * size  # From fractions of the frame to the image's pixels.
        corners = boxes.reshape(-1, 2, 2) * scale
        least = self.facts["threshold"] if threshold is None else threshold
        return [
            {"name": self.facts["names"][str(labels[row])], "label": int(labels[row]), "score": float(scores[row])}
            | {"box": np.minimum(corners[row], size).ravel().tolist()}
            | ({"points": (points[0][row] * scale).tolist()} if points else {})
            for row in np.flatnonzero((scores >= least) & (scores > 0) & (corners[:, 0] <= size).all(1))
        ]


if __name__ == "__main__":
    detector = Detector(sys.argv[1])
    for name in sys.argv[2:]:
        print(json.dumps({"file": name, "detections": detector.predict(name)}))
