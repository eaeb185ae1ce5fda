"""The annotation table: one split of a dataset, whatever format it came in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..util.structures import Category, Size

ImageId = int | str


@dataclass(frozen=True)
class AnnotationTable:
    """Flat arrays and no Python objects, so that loader processes share it without ever copying it."""

    classes: list[Category]
    paths: np.ndarray  # [images], text
    ids: np.ndarray  # [images], the user's own: all whole numbers, or all text
    sizes: np.ndarray  # [images, 2], upright height and width
    offsets: np.ndarray  # [images + 1]: image i owns the objects from offsets[i] to offsets[i + 1]
    boxes: np.ndarray  # [objects, 4], xyxy in upright pixels, float64
    labels: np.ndarray  # [objects], indices into `classes`
    crowd: np.ndarray  # [objects], true for regions that are not trained on and not held against a detector
    areas: np.ndarray  # [objects], of the mask where the source gives that, else of the box
    # [images, 4], where the images are tiles of larger files: the tile's x and y, then the file's width and height.
    windows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def size(self, image: int) -> Size:
        height, width = self.sizes[image].tolist()
        return height, width

    def window(self, image: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the image begins in its file, and the file's extent, both as x and y."""
        if self.windows is None:
            return np.zeros(2), self.sizes[image, ::-1]
        return self.windows[image, :2], self.windows[image, 2:]

    def objects(self, image: int) -> tuple[np.ndarray, np.ndarray]:
        """One image's boxes and labels, crowds left out."""
        rows = slice(*self.offsets[image : image + 2])
        single = ~self.crowd[rows]
        return self.boxes[rows][single], self.labels[rows][single]

    def owners(self) -> np.ndarray:
        """[objects], the image that each belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def counts(self) -> np.ndarray:
        """[images], the objects in each, crowds left out."""
        return np.bincount(self.owners()[~self.crowd], minlength=len(self))

    def keep_objects(self, keep: np.ndarray) -> "AnnotationTable":
        offsets = np.concatenate([[0], np.cumsum(keep)])[self.offsets]
        boxes, labels, crowd, areas = (column[keep] for column in (self.boxes, self.labels, self.crowd, self.areas))
        return replace(self, offsets=offsets, boxes=boxes, labels=labels, crowd=crowd, areas=areas)

    def keep_images(self, keep: np.ndarray) -> "AnnotationTable":
        table = self.keep_objects(keep[self.owners()])
        offsets = table.offsets[np.append(keep, True)]
        table = replace(table, paths=self.paths[keep], ids=self.ids[keep], sizes=self.sizes[keep], offsets=offsets)
        return table if self.windows is None else replace(table, windows=self.windows[keep])

    def labels_in(self, classes: Sequence[Category]) -> np.ndarray:
        """For each of our classes, its index in `classes` by name, or -1. Ids only settle ties between equal names."""

        def find(ours: Category) -> int:
            same = [index for index, theirs in enumerate(classes) if theirs.name.casefold() == ours.name.casefold()]
            # Among equal names the last wins, because Roboflow puts an unused super-category first.
            return max(same, key=lambda i: (classes[i] == ours, classes[i].name == ours.name, i), default=-1)

        return np.array([find(category) for category in self.classes], dtype=np.int64)

    def relabelled(self, classes: Sequence[Category]) -> "AnnotationTable":
        """The same images as a model with these classes knows them. Objects of other classes are left out."""
        labels = self.labels_in(classes)[self.labels]
        return replace(self, classes=list(classes), labels=labels).keep_objects(labels >= 0)

    def names_missing_from(self, classes: Sequence[Category]) -> list[str]:
        """Our classes that have objects and no namesake in `classes`."""
        found = self.labels_in(classes)
        return [self.classes[label].name for label in np.unique(self.labels) if found[label] < 0]
