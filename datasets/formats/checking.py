"""From a reader's draft to checked tables. Sizes, clipping and splitting are settled here, once for every format."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...util.console import Progress
from ...util.errors import UserError, some
from ...util.structures import Category
from ..images import opened, upright_size
from ..keypoints import boxes_for_bare_points, read_points
from ..table import AnnotationTable
from .draft import OBJECT_FIELDS, UNSPLIT, Draft

SPLITS = ("train", "val", "test")
VAL_SHARE = 0.2
ROUNDING_PIXELS = 0.51  # Overshooting an edge by less than this is the exporter's rounding, and not worth a word.


@dataclass(frozen=True)
class Dataset:
    description: str  # Its format and place.
    classes: list[Category]
    splits: dict[str, AnnotationTable]
    notes: list[str]
    warnings: list[str]
    errors: dict[str, list[str]]  # By split: why it cannot be used.
    unreadable: dict[str, list[str]]  # By split: images that training skips, and that evaluation cannot do without.
    model_labelled: bool
    has_own_ids: bool  # If not, images go by their file names.

    def problems(self) -> list[str]:
        """All that stands in the way of using every image."""
        by_split = (*self.errors.values(), *self.unreadable.values())
        return list(dict.fromkeys(problem for problems in by_split for problem in problems))

    def split(self, name: str, every_image: bool = True) -> AnnotationTable:
        """The named split, if it is fit for use."""
        if problems := self.errors.get(name, []) + (self.unreadable.get(name, [])[:5] if every_image else []):
            raise UserError("\n".join(problems))
        if name not in self.splits:
            raise UserError(f"{self.description} has no {name} images. Its splits: {', '.join(self.splits) or 'none'}.")
        return self.splits[name]


def check(draft: Draft, description: str, keypoints: int = 0) -> Dataset:
    sizes, unreadable = _measure(draft)
    table, warnings = tabulate(draft, sizes, keypoints)
    splits, notes = _assign_splits(draft)
    stated = draft.sizes()
    disagrees = (stated > 0).all(1) & (stated != sizes).any(1)

    tables, errors, unreadable_in = {}, defaultdict(list), defaultdict(list)
    for name in SPLITS:
        inside = splits == name
        if inside.any():
            tables[name] = _with_ids(table.keep_images(inside), [draft.ids[i] for i in np.flatnonzero(inside)])
        # An image that is missing from an unsplit source could have fallen on either side.
        if missing := draft.missing.get(name, []) + (draft.missing.get(UNSPLIT, []) if name != "test" else []):
            errors[name].append(
                f"{len(missing):,} of the images in {description} cannot be found: {some(missing)}. "
                "If they lie elsewhere, give their folder as --images."
            )
        if len(wrong := np.flatnonzero(inside & disagrees)):
            errors[name].append(_size_message(draft, sizes, wrong))
    for image, problem in unreadable.items():
        unreadable_in[str(splits[image])].append(problem)
    warnings = draft.warnings + warnings
    marks = draft.model_labelled, None not in draft.ids
    return Dataset(description, draft.classes, tables, notes, warnings, errors, unreadable_in, *marks)


def _measure(draft: Draft) -> tuple[np.ndarray, dict[int, str]]:
    """Each image's upright size [images, 2] from its header, and why some could not be opened."""
    sizes, unreadable = draft.sizes().clip(min=1), {}
    with Progress("Checking images") as progress:
        for image, path in enumerate(draft.paths):
            try:
                with opened(path) as picture:
                    sizes[image] = upright_size(picture)
            except UserError as error:
                unreadable[image] = str(error)
            progress.show(image / len(sizes))
    return sizes, unreadable


def tabulate(draft: Draft, sizes: np.ndarray, keypoints: int = 0) -> tuple[AnnotationTable, list[str]]:
    """All splits as one table, with boxes clipped to their images and empty ones dropped."""
    rows = np.frombuffer(draft.objects).reshape(-1, OBJECT_FIELDS)
    order = np.argsort(rows[:, 0], kind="stable")
    rows, points = rows[order], read_points(draft, keypoints)[order] if keypoints else None
    owners, labels = rows[:, 0].astype(np.int64), rows[:, 1].astype(np.int64)
    limits = np.tile(sizes[owners, ::-1], 2)
    written = rows[:, 2:6] * limits if draft.relative else rows[:, 2:6]
    backwards = (written[:, 2:] < written[:, :2]).any(1)
    written = np.sort(written.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    boxes = written.clip(0, limits)
    if points is not None and keypoints == 1:
        written = boxes = boxes_for_bare_points(boxes, points[:, 0], limits)
    extents = boxes[:, 2:] - boxes[:, :2]
    keep = (extents > 0).all(1) & np.isfinite(written).all(1)
    clipped = keep & (np.abs(written - boxes) > ROUNDING_PIXELS).any(1)

    def summary(verb: str, which: np.ndarray, why: str) -> list[str]:
        files = [os.path.basename(draft.paths[image]) for image in np.unique(owners[which])]
        return [f"{verb} {which.sum():,} of the boxes, {why}, in {some(files)}."] if files else []

    parts = summary("Clipped", clipped, "which reach outside") + summary("Dropped", ~keep, "which have no area")
    parts += summary("Turned round", keep & backwards, "which were drawn backwards")
    offsets = np.searchsorted(owners, np.arange(len(sizes) + 1))
    areas = np.where(rows[:, 7] > 0, rows[:, 7], extents.prod(1))
    paths, numbers = np.array(draft.paths), np.arange(1, len(sizes) + 1)
    table = AnnotationTable(draft.classes, paths, numbers, sizes, offsets, boxes, labels, rows[:, 6] > 0, areas)
    printed = np.array([draft.numbers.get(row, "") for row in order.tolist()]) if draft.numbers else None
    outlines = np.fromiter(map(draft.outlines.get, order.tolist()), object) if draft.outlines else None
    return replace(table, points=points, numbers=printed, outlines=outlines).keep_objects(keep), [
        " ".join(parts)
    ] if parts else []


def _with_ids(table: AnnotationTable, ids: list[int | str | None]) -> AnnotationTable:
    """The source's own ids. A format without them goes by file name, or by more of the path where names repeat."""
    if None not in ids:
        own = np.array(ids if all(isinstance(each, int) for each in ids) else list(map(str, ids)))
        if len(set(own.tolist())) == len(own):
            return replace(table, ids=own)
    paths = table.paths.tolist()
    names = [os.path.splitext(os.path.basename(path))[0] for path in paths]
    if len(set(names)) < len(names):
        common = len(os.path.commonpath(paths)) + 1
        names = [path[common:] for path in paths]
    return replace(table, ids=np.array(names)) if len(set(names)) == len(names) else table


def _assign_splits(draft: Draft) -> tuple[np.ndarray, list[str]]:
    """Keeps the source's splits. Without a val split, holds out a share of the training images, chosen by name."""
    splits = np.array([split or "train" for split in draft.splits], dtype="U5")
    train = np.flatnonzero(splits == "train")
    if "val" in splits or "val" in draft.missing or len(train) < 2:
        return splits, []
    chosen = train[held_out([draft.paths[image] for image in train])]
    splits[chosen] = "val"
    return splits, [f"The data has no val split, so {len(chosen):,} of {len(train):,} images are held out, by name."]


def held_out(paths: Sequence[str], share: float = VAL_SHARE) -> np.ndarray:
    """True for a share of the files, at least one. Their names decide, so the choice is the same on every machine."""
    lots = [hashlib.sha256(os.fsencode(os.path.splitext(os.path.basename(path))[0])).digest() for path in paths]
    order = sorted(range(len(paths)), key=lots.__getitem__)
    return np.isin(np.arange(len(paths)), order[: max(1, round(share * len(paths)))])


def _size_message(draft: Draft, sizes: np.ndarray, wrong: np.ndarray) -> str:
    def shown(image: int) -> str:
        (height, width), stated = sizes[image], draft.stated_sizes[image]
        return f"{draft.paths[image]} is {width}x{height}, not {stated[1]}x{stated[0]}"

    turned = any(tuple(sizes[image]) == draft.stated_sizes[image][::-1] for image in wrong)
    cause = "The labelling tool may have ignored EXIF rotation" if turned else "They may have been resized since"
    return (
        f"{len(wrong):,} of the images do not have the size that their annotations state, so their boxes cannot be "
        f"trusted: {some([shown(image) for image in wrong])}. {cause}. Correct the images or the stated sizes."
    )
