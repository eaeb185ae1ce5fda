"""What a format's reader fills in: annotations as written, not yet checked against the images."""

import math
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...util.errors import some
from ...util.structures import Category, Size
from ..geometry import Polygon, rotated_corners
from ..table import ImageId

UNSPLIT, LEFT_OUT = "", "-"  # In place of a split.
OBJECT_FIELDS = 8
MODEL_LABELLED = "model-labelled"  # In the description of a dataset whose boxes a model drew.


@dataclass
class Draft:
    """A whole dataset. Objects go into typed arrays, because there may be a million."""

    classes: list[Category] = field(default_factory=list)
    relative: bool = False  # Boxes are fractions of the image, not pixels.
    model_labelled: bool = False
    is_unsplit: bool = False  # It says so itself, whatever lists and folders there are.
    has_rotated_boxes: bool = False  # Then the other boxes are rotated ones at an angle of 0.
    states_stored_sizes: bool = False  # Sizes are stated before the EXIF rotation, though boxes are drawn after it.
    paths: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # The file that labels each image, for messages.
    ids: list[ImageId | None] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    stated_sizes: list[Size] = field(default_factory=list)  # (0, 0) where the source states none.
    objects: "array[float]" = field(default_factory=lambda: array("d"))  # image, label, xyxy, crowd, area
    keypoints: dict[int, list[float]] = field(default_factory=dict)  # By object: COCO's x, y and visibility in turn.
    corners: dict[int, Polygon] = field(default_factory=dict)  # By object: of a rotated box or a four-sided outline.
    extras: dict[str, dict[int, object]] = field(default_factory=dict)  # By the field's name, then by object.
    lists: dict[str, list[str]] = field(default_factory=dict)  # By split: the images that a description gives it.
    bare: list[int] = field(default_factory=list)  # Images that have no label file or row: empty, or unlabelled.
    unlabelled: list[str] = field(default_factory=list)  # Those of them that were left out of training.
    missing: dict[str, list[str]] = field(default_factory=dict)  # By split: images that are listed but not there.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _labels: dict[str, int] = field(default_factory=dict)

    def add_image(
        self, path: str, split: str, size: Size = (0, 0), image_id: ImageId | None = None, source: str = ""
    ) -> int:
        self.paths.append(path)
        self.sources.append(source or path)
        self.ids.append(image_id)
        self.splits.append(split)
        self.stated_sizes.append(size)
        return len(self.paths) - 1

    def add_object(self, image: int, label: int, xyxy: Sequence[float], crowd: bool = False, area: float = 0) -> int:
        x1, y1, x2, y2 = xyxy
        self.objects.extend((image, label, x1, y1, x2, y2, crowd, area))
        return len(self.objects) // OBJECT_FIELDS - 1

    def add_outline(self, image: int, label: int, points: Polygon, crowd: bool = False, area: float = 0) -> int:
        """An object whose box is the extent of these points."""
        xs, ys = zip(*points, strict=True)
        # `min` and `max` would pass over a NaN.
        extent = (min(xs), min(ys), max(xs), max(ys)) if math.isfinite(sum(xs + ys)) else [math.nan] * 4
        added = self.add_object(image, label, extent, crowd, area)
        if len(points) == 1:
            self.keypoints[added] = [*points[0], 2]
        if len(points) == 4:
            self.corners[added] = points
        return added

    def add_polygons(self, image: int, label: int, polygons: Sequence[Polygon]) -> None:
        """An object in one or more parts, in pixels. They are kept as COCO's `segmentation` if that was asked for."""
        added = self.add_outline(image, label, [point for polygon in polygons for point in polygon])
        if "segmentation" in self.extras:
            self.extras["segmentation"][added] = [np.ravel(polygon).tolist() for polygon in polygons]

    def add_rotated(
        self,
        image: int,
        label: int,
        xyxy: Sequence[float],
        degrees: float,
        pivot: Sequence[float] = (),
        area: float = 0,
    ) -> int:
        """A box in pixels that is turned clockwise about its centre, or about `pivot`."""
        if not degrees:
            return self.add_object(image, label, xyxy, area=area)
        self.has_rotated_boxes = True
        return self.add_outline(image, label, rotated_corners(xyxy, degrees, pivot), area=area)

    def label_of(self, name: str) -> int:
        """For formats that have names and no ids. `number_classes` gives those at the end."""
        if not (name := unicodedata.normalize("NFC", name.strip())):
            raise ValueError("an object has no class")
        return self._labels.setdefault(name, len(self._labels))

    def number_classes(self) -> None:
        """From 1 and by name, so that the order of the files makes no difference."""
        names = sorted(self._labels)
        self.classes = [Category(number, name) for number, name in enumerate(names, 1)]
        places = np.argsort([self._labels[name] for name in names])
        labels = np.frombuffer(self.objects)[1::OBJECT_FIELDS]
        labels[:] = places[labels.astype(np.int64)]

    def add_missing(self, name: str, split: str) -> None:
        self.missing.setdefault(split, []).append(name)

    def leave_out(self, images: Sequence[str], why: str) -> None:
        if images:
            self.warnings.append(f"{len(images):,} of the images {why}, and are left out: {some(images)}.")

    def warn_once(self, warning: str) -> None:
        if warning not in self.warnings[-20:]:
            self.warnings.append(warning)

    def sizes(self) -> np.ndarray:
        """[images, 2], as stated."""
        return np.array(self.stated_sizes, dtype=np.int64).reshape(-1, 2)
