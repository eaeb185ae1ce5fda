"""The annotation table: one split of a dataset, whatever format it came in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..util.structures import Category, Size

ImageId = int | str
IMAGE_COLUMNS = ("paths", "ids", "sizes", "windows")
OBJECT_COLUMNS = ("boxes", "labels", "crowd", "areas", "points", "extras")
HASH_FACTORS = np.random.default_rng(0).integers(1 << 62, size=5) | 1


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
    points: np.ndarray | None = None  # [objects, P, 2], x and y in upright pixels; NaN where they are not labelled
    extras: np.ndarray | None = None  # [objects], a record of the source's fields that were asked for by name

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

    def rows(self, image: int) -> np.ndarray:
        """Where one image's objects stand in the columns, crowds left out."""
        rows = np.arange(*self.offsets[image : image + 2])
        return rows[~self.crowd[rows]]

    def objects(self, image: int) -> tuple[np.ndarray, np.ndarray]:
        """One image's boxes and labels, crowds left out."""
        rows = self.rows(image)
        return self.boxes[rows], self.labels[rows]

    def owners(self) -> np.ndarray:
        """[objects], the image that each belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def counts(self) -> np.ndarray:
        """[images], the objects in each, crowds left out."""
        return np.bincount(self.owners()[~self.crowd], minlength=len(self))

    def relative_sides(self) -> np.ndarray:
        """Each object's side (the root of its box's area) as a share of its image's long side, crowds left out."""
        sides = np.sqrt((self.boxes[:, 2:] - self.boxes[:, :2]).prod(1)) / self.sizes.max(1)[self.owners()]
        return sides[~self.crowd]

    def box_hashes(self) -> np.ndarray:
        """[objects], equal for objects that have the same label and box, to a hundredth of a pixel."""
        return np.column_stack([self.labels, (100 * self.boxes).round()]).astype(np.int64) @ HASH_FACTORS

    def label_hashes(self) -> np.ndarray:
        """[images], equal for images that have the same labels and boxes in any order, and 0 for those with none."""
        hashes = self.box_hashes()
        return np.diff(np.concatenate([[0], np.cumsum(hashes ^ (hashes >> 29))])[self.offsets])

    def columns(self, names: Sequence[str], rows: np.ndarray) -> dict[str, Any]:
        return {name: getattr(self, name)[rows] for name in names if getattr(self, name) is not None}

    def extra_names(self) -> tuple[str, ...]:
        return () if self.extras is None else self.extras.dtype.names or ()

    def extra(self, name: str) -> np.ndarray:
        """[objects], a field that was asked for, as Python objects. None where an object lacks it."""
        assert self.extras is not None, f"open the dataset with extras=({name!r},)"
        return self.extras[name]

    def with_extra(self, name: str, values: Iterable[object]) -> "AnnotationTable":
        columns = {each: self.extra(each) for each in self.extra_names()} | {name: np.fromiter(values, object)}
        extras = np.empty(len(self.labels), [(each, object) for each in columns])
        for each, column in columns.items():
            extras[each] = column
        return replace(self, extras=extras)

    def keep_objects(self, keep: np.ndarray) -> "AnnotationTable":
        offsets = np.concatenate([[0], np.cumsum(keep)])[self.offsets]
        return replace(self, offsets=offsets, **self.columns(OBJECT_COLUMNS, keep))

    def take(self, images: np.ndarray) -> "AnnotationTable":
        """The images at these indices, which may repeat."""
        counts = np.diff(self.offsets)[images]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        rows = np.repeat(self.offsets[images] - offsets[:-1], counts) + np.arange(offsets[-1])
        return replace(
            self, offsets=offsets, **self.columns(IMAGE_COLUMNS, images) | self.columns(OBJECT_COLUMNS, rows)
        )

    def keep_images(self, keep: np.ndarray) -> "AnnotationTable":
        return self.take(np.flatnonzero(keep))

    def joined(self, other: "AnnotationTable") -> "AnnotationTable":
        """Our images and then the other's. Both tables must have the same classes and columns."""
        names = [name for name in IMAGE_COLUMNS + OBJECT_COLUMNS if getattr(self, name) is not None]
        columns: dict[str, Any] = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in names}
        return replace(self, offsets=np.concatenate([self.offsets, self.offsets[-1] + other.offsets[1:]]), **columns)

    def mixed_with(self, other: "AnnotationTable", share: float) -> "AnnotationTable":
        """Every image of both tables, the scarcer repeated so that `share` are the other's. The classes are ours."""
        total = max(len(self) / (1 - share), len(other) / share)
        ours, theirs = (
            table.take(np.arange(round(total * part)) % len(table))
            for table, part in ((self, 1 - share), (other.relabelled(self.classes), share))
        )
        return ours.joined(theirs)

    def labels_in(self, classes: Sequence[Category]) -> np.ndarray:
        """For each of our classes, its index in `classes` by name, or -1. Ids only settle ties between equal names."""

        def find(ours: Category) -> int:
            same = [index for index, theirs in enumerate(classes) if theirs.name.casefold() == ours.name.casefold()]
            # DETR's own files have ids and no names.
            same = same or [index for index, theirs in enumerate(classes) if theirs == (ours.id, f"class {ours.id}")]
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
