"""What a format's reader fills in: annotations as written, not yet checked against the images."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...util.structures import Category, Size
from ..table import ImageId

UNSPLIT = ""
OBJECT_FIELDS = 8
MODEL_LABELLED = "model-labelled"  # In the description of a dataset whose boxes a model drew.


@dataclass
class Draft:
    """A whole dataset. Objects go into typed arrays, because there may be a million."""

    classes: list[Category] = field(default_factory=list)
    relative: bool = False  # Boxes are fractions of the image, not pixels.
    model_labelled: bool = False
    paths: list[str] = field(default_factory=list)
    ids: list[ImageId | None] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    stated_sizes: list[Size] = field(default_factory=list)  # (0, 0) where the source states none.
    objects: "array[float]" = field(default_factory=lambda: array("d"))  # image, label, xyxy, crowd, area
    keypoints: dict[int, list[float]] = field(default_factory=dict)  # By object: COCO's x, y and visibility in turn.
    numbers: dict[int, str] = field(default_factory=dict)  # By object: the text printed on it.
    outlines: dict[int, object] = field(default_factory=dict)  # By object: COCO's segmentation.
    missing: dict[str, list[str]] = field(default_factory=dict)  # By split: images that are listed but not there.
    warnings: list[str] = field(default_factory=list)

    def add_image(self, path: str, split: str, size: Size = (0, 0), image_id: ImageId | None = None) -> int:
        self.paths.append(path)
        self.ids.append(image_id)
        self.splits.append(split)
        self.stated_sizes.append(size)
        return len(self.paths) - 1

    def add_object(self, image: int, label: int, xyxy: Sequence[float], crowd: bool = False, area: float = 0) -> int:
        x1, y1, x2, y2 = xyxy
        self.objects.extend((image, label, x1, y1, x2, y2, crowd, area))
        return len(self.objects) // OBJECT_FIELDS - 1

    def add_missing(self, name: str, split: str) -> None:
        self.missing.setdefault(split, []).append(name)

    def sizes(self) -> np.ndarray:
        """[images, 2], as stated."""
        return np.array(self.stated_sizes, dtype=np.int64).reshape(-1, 2)
