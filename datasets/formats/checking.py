"""From a reader's draft to checked tables. Sizes, boxes and leaks are settled here, once for every format."""

import os
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ...util.errors import UserError, some
from ..copies import copies, first_of_kind, stem_of
from ..dataset import SPLITS, Dataset
from ..headers import Headers, read_headers
from ..keypoints import boxes_for_bare_points, read_points
from ..table import HASH_FACTORS, AnnotationTable
from .draft import LEFT_OUT, OBJECT_FIELDS, Draft

ROUNDING_PIXELS = 0.51  # Overshooting an edge by less than this is the exporter's rounding, and not worth a word.
MOST_FRACTION = 2  # No box in fractions reaches further, and no box in pixels ends so soon.


def check(draft: Draft, description: str, keypoints: int = 0) -> Dataset:
    _refuse_wrong_numbers(draft)
    headers = read_headers(draft.paths, wanted=np.array(draft.splits) != LEFT_OUT)
    sizes = np.where(headers.sizes > 0, headers.sizes, draft.sizes().clip(min=1))
    table, warnings = tabulate(draft, sizes, keypoints)
    if (repeated := _repeated_objects(table)).any():
        warnings.append(_summary("Dropped", table, repeated, "which repeat another"))
        table = table.keep_objects(~repeated)
    marks = dict(zip(draft.paths, headers.marks.tolist(), strict=True))
    splits = _without_leaks(draft, table, marks, warnings)
    wrong_size = _wrong_sizes(draft, headers)

    tables, errors = {}, defaultdict(list)
    for split, missing in draft.missing.items():
        errors[split or "train"].append(
            f"{len(missing):,} of the images in {description} cannot be found: {some(missing)}. "
            "If they lie elsewhere, give their folder as --images."
        )
    for name in SPLITS:
        if (inside := splits == name).any():
            tables[name] = _with_ids(table.keep_images(inside), [draft.ids[i] for i in np.flatnonzero(inside)])
        if len(wrong := np.flatnonzero(inside & wrong_size)):
            errors[name].append(_size_message(draft, sizes, wrong))
    return Dataset(
        description,
        draft.classes,
        tables,
        marks,
        draft.warnings + warnings,
        dict(errors),
        headers.unreadable,
        draft.unlabelled,
        draft.model_labelled,
        has_own_ids=None not in draft.ids,
        notes=draft.notes,
    )


def _rows(draft: Draft) -> tuple[np.ndarray, np.ndarray]:
    """The objects [n, OBJECT_FIELDS], and the image that each is in."""
    rows = np.frombuffer(draft.objects).reshape(-1, OBJECT_FIELDS)
    return rows, rows[:, 0].astype(np.int64)


def _refuse_wrong_numbers(draft: Draft) -> None:
    rows, owners = _rows(draft)
    boxes = rows[:, 2:6]

    def refuse(images: np.ndarray, cause: str) -> None:
        if len(images):
            raise UserError(f"{draft.sources[images[0]]}: {cause.format(os.path.basename(draft.paths[images[0]]))}.")

    refuse(owners[~np.isfinite(rows).all(1)], "a box in {} has a number that is not finite")
    if not draft.relative:
        tiny = np.abs(boxes).max(1) <= MOST_FRACTION
        only_tiny = np.setdiff1d(owners[tiny][(boxes[tiny] % 1).any(1)], owners[~tiny]) if tiny.any() else owners[:0]
        refuse(only_tiny, "the boxes of {} look like fractions of the image, and this format wants pixels")


def tabulate(draft: Draft, sizes: np.ndarray, keypoints: int = 0) -> tuple[AnnotationTable, list[str]]:
    """All splits as one table, with boxes clipped to their images and empty ones dropped."""
    rows, owners = _rows(draft)
    order = np.argsort(owners, kind="stable")
    rows, owners = rows[order], owners[order]
    limits = np.tile(sizes[owners, ::-1], 2)
    units = limits if draft.relative else np.ones((1, 4))
    written = rows[:, 2:6] * units
    points = read_points(draft, keypoints)[order] * units[:, None, :2] if keypoints else None
    backwards = (written[:, 2:] < written[:, :2]).any(1)
    written = np.hstack([np.minimum(written[:, :2], written[:, 2:]), np.maximum(written[:, :2], written[:, 2:])])
    boxes = written.clip(0, limits)
    if points is not None and keypoints == 1:
        written = boxes = boxes_for_bare_points(boxes, points[:, 0], limits)
    extents = boxes[:, 2:] - boxes[:, :2]
    keep = (extents > 0).all(1)
    clipped = keep & (np.abs(written - boxes) > ROUNDING_PIXELS).any(1)

    table = AnnotationTable(
        draft.classes,
        paths=np.array(draft.paths),
        ids=np.arange(1, len(sizes) + 1),
        sizes=sizes,
        offsets=np.searchsorted(owners, np.arange(len(sizes) + 1)),
        boxes=boxes,
        labels=rows[:, 1].astype(np.int64),
        crowd=rows[:, 6] > 0,
        areas=np.where(rows[:, 7] > 0, rows[:, 7], extents.prod(1)),
        points=points,
    )
    for name, values in draft.extras.items():
        table = table.with_extra(name, map(values.get, order.tolist()))
    repairs = (
        ("Clipped", clipped, "which reach outside"),
        ("Dropped", ~keep, "which have no area"),
        ("Turned round", keep & backwards, "which were drawn backwards"),
    )
    summary = " ".join(_summary(verb, table, which, why) for verb, which, why in repairs if which.any())
    return table.keep_objects(keep), [summary] if summary else []


def _summary(verb: str, table: AnnotationTable, which: np.ndarray, why: str) -> str:
    files = list(map(os.path.basename, table.paths[np.unique(table.owners()[which])].tolist()))
    return f"{verb} {which.sum():,} of the boxes, {why}, in {some(files)}."


def _repeated_objects(table: AnnotationTable) -> np.ndarray:
    """[objects], true for all but the first of those in one image that agree in everything."""
    details = np.column_stack([table.owners(), table.crowd, (100 * table.areas).round()]).astype(np.int64)
    keys = table.box_hashes() ^ (details @ HASH_FACTORS[:3])
    if columns := [column.tolist() for column in (table.points, table.extras) if column is not None]:
        _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
        rows = np.flatnonzero(counts[groups] > 1)
        keys[rows] += first_of_kind(repr([column[row] for column in columns]) for row in rows)
    repeated = np.ones(len(keys), dtype=bool)
    repeated[np.unique(keys, return_index=True)[1]] = False
    return repeated


def _without_leaks(draft: Draft, table: AnnotationTable, marks: dict[str, int], warnings: list[str]) -> np.ndarray:
    """[images], each one's split, or LEFT_OUT for a second mention and for a training image that is also scored."""
    splits = np.array([split or "train" for split in draft.splits], dtype="U5")
    labels, first = table.label_hashes(), first_of_kind(draft.paths)
    labelled = np.isin(splits, np.unique(splits[labels != 0]))  # A test split may come without its answers.
    if len(clashes := np.flatnonzero((labels != labels[first]) & labelled & labelled[first])):
        sources = " and ".join(dict.fromkeys(draft.sources[image] for image in (first[clashes[0]], clashes[0])))
        raise UserError(
            f"{draft.paths[clashes[0]]} has two different sets of boxes, in {sources}. If two images had this name, "
            "one has overwritten the other: export them again under names of their own."
        )

    def leave_out(which: np.ndarray, why: str) -> None:
        if names := list(map(os.path.basename, table.paths[which].tolist())):
            warnings.append(f"Left out {len(names):,} of the {why}: {some(names)}.")
            splits[which] = LEFT_OUT

    mentions = first_of_kind(zip(draft.paths, splits.tolist(), strict=True))
    leave_out((mentions != np.arange(len(splits))) & (splits != LEFT_OUT), "entries, which list an image a second time")
    if (train := splits == "train").any() and np.isin(splits, ("val", "test")).any():
        photos = copies(table, marks, across=train)
        for name in ("val", "test"):
            if np.isin(photos[train], photos[splits == name]).all():  # As with `val: images/train`: it says nothing.
                leave_out(
                    (splits == name) & np.isin(photos, photos[train]), f"{name} images, which repeat all of train"
                )
        scored = photos[(splits == "val") | (splits == "test")]
        leave_out(train & np.isin(photos, scored), "training images, which are also in val or test")
    return splits


def _wrong_sizes(draft: Draft, headers: Headers) -> np.ndarray:
    """[images], true where the stated size is not the upright one, so that the boxes cannot be trusted."""
    stated, sizes = draft.sizes(), headers.sizes
    wrong = (stated > 0).all(1) & (sizes > 0).all(1) & (stated != sizes).any(1)
    as_stored = wrong & headers.sideways & (stated == sizes[:, ::-1]).all(1)
    # Boxes that fit the upright pictures, and not the stored ones, were drawn upright whatever size is stated.
    rows, owners = _rows(draft)
    ends, images = rows[as_stored[owners], 4:6] - ROUNDING_PIXELS, owners[as_stored[owners]]
    drawn_upright = (ends <= sizes[images, ::-1]).all() and (ends > sizes[images]).any()
    return wrong & ~as_stored if draft.states_stored_sizes or drawn_upright else wrong


def _with_ids(table: AnnotationTable, ids: list[int | str | None]) -> AnnotationTable:
    """The source's own ids. A format without them goes by file name, or by more of the path where names repeat."""
    if None not in ids:
        own = np.array(ids if all(isinstance(each, int) for each in ids) else list(map(str, ids)))
        if len(set(own.tolist())) == len(own):
            return replace(table, ids=own)
    paths = table.paths.tolist()
    names = list(map(stem_of, paths))
    if len(set(names)) < len(names):
        common = len(os.path.commonpath(paths)) + 1
        names = [path[common:] for path in paths]
    return replace(table, ids=np.array(names))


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
