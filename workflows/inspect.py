"""`wbdetr inspect`: a dataset in numbers and pictures."""

import os
from contextlib import suppress
from dataclasses import replace
from random import Random

import numpy as np
import torch
from PIL import Image

from ..datasets.copies import comparable, copies, first_of_kind, look_alike, photo_names, stem_of, thumbnail
from ..datasets.dataset import Dataset
from ..datasets.headers import map_files
from ..datasets.loading.augment import Plan, Resize
from ..datasets.loading.detection import build_augment
from ..datasets.loading.render import Renderer
from ..datasets.splits import class_counts, refuse_crowded, require_boxes, unlearnable
from ..datasets.statistics import choose_settings
from ..datasets.table import AnnotationTable
from ..datasets.tiles import cut_into_tiles
from ..inference.drawing import class_colour, draw_objects, sheet
from ..settings.config import Config
from ..util.console import aligned
from ..util.errors import UserError, some

COLUMNS, ROWS, CELL_SIDE = 4, 2, 400
MOST_CAPTIONS = 40
LEAST_TO_LEARN, LEAST_TO_SCORE = 5, 2  # Boxes of a class.


def describe(dataset: Dataset) -> str:
    tables = list(dataset.splits.values())
    if not tables:
        return ""

    def row(title: str, counts: list[int]) -> list[str]:
        return [title, *(f"{count:,}" for count in (*counts, sum(counts)))]

    rows = [
        ["", *dataset.splits, "all"],
        row("images", [len(table) for table in tables]),
        row("  with no objects", [int((table.counts() == 0).sum()) for table in tables]),
        row("boxes", [len(table.labels) for table in tables]),
        row("  crowd regions", [int(table.crowd.sum()) for table in tables]),
    ]
    by_class = np.stack([np.bincount(table.labels, minlength=len(dataset.classes)) for table in tables], axis=1)
    rows += [
        row(f"  {name} (id {id})", counts)
        for (id, name), counts in zip(dataset.classes, by_class.tolist(), strict=True)
    ]

    sides = np.concatenate([table.boxes[:, 2:] - table.boxes[:, :2] for table in tables])
    sizes, counts = np.concatenate([table.sizes for table in tables]), np.concatenate([t.counts() for t in tables])
    spreads = {"image width": sizes[:, 1], "image height": sizes[:, 0], "objects in an image": counts}
    spreads |= {"box width": sides[:, 0], "box height": sides[:, 1]} if len(sides) else {}
    spread_rows = [["", "least", "5%", "median", "95%", "most"]]
    for title, values in spreads.items():
        spread_rows.append([title, *(f"{value:,.0f}" for value in np.percentile(values, [0, 5, 50, 95, 100]))])
    return f"\n{aligned(rows)}\n\n{aligned(spread_rows)}"


def examine(dataset: Dataset, tile: int) -> tuple[list[str], list[str]]:
    """What opening a dataset does not show: what would stop training or scoring, and what would make them worse."""
    paths = list(dict.fromkeys(path for table in dataset.splits.values() for path in table.paths.tolist()))
    decoded = dict(zip(paths, map_files(_decode, paths, "Decoding images"), strict=True))
    damaged = [each for path, each in decoded.items() if isinstance(each, str) and path not in dataset.unreadable]
    problems, warnings = dataset.problems() + damaged, _same_but_for_case(dataset, paths)
    if not dataset.errors:
        try:
            train, val = (dataset.split(name, every_image=False) for name in ("train", "val"))
            require_boxes(train, val, dataset.description)
            refuse_crowded(cut_into_tiles(train, tile), cut_into_tiles(val, tile), tile=tile)
        except UserError as error:
            problems.append(str(error))
        else:
            warnings += unlearnable(train, val) + _too_few_boxes(train, val)
    thumbnails = {path: each for path, each in decoded.items() if not isinstance(each, str)}
    return problems, warnings + _repeats(dataset) + _near_copies(dataset, thumbnails)


def _decode(path: str) -> np.ndarray | str:
    try:
        return thumbnail(path)
    except UserError as error:
        return str(error)


def _same_but_for_case(dataset: Dataset, paths: list[str]) -> list[str]:
    used = {table.classes[label] for table in dataset.splits.values() for label in np.unique(table.labels)}
    kinds = {
        "classes differ only in case, and are kept apart": [each.name for each in sorted(used)],
        "files differ only in case, so one is lost in a copy to Windows or a Mac": paths,
    }
    warnings = []
    for why, names in kinds.items():
        first = first_of_kind(map(comparable, names))
        if pairs := [f"{names[first[i]]} and {names[i]}" for i in np.flatnonzero(first != np.arange(len(names)))]:
            warnings.append(f"These {why}: {some(pairs)}.")
    return warnings


def _too_few_boxes(train: AnnotationTable, val: AnnotationTable) -> list[str]:
    warnings, in_train, in_val = [], class_counts(train), class_counts(val)
    for why, counts, least in (
        ("training boxes to learn", in_train, LEAST_TO_LEARN),
        ("val boxes to score", in_val, LEAST_TO_SCORE),
    ):
        if few := [f"{train.classes[i].name} ({counts[i]})" for i in np.flatnonzero((counts < least) & (in_train > 0))]:
            warnings.append(f"These classes have too few {why}: {some(few, 20)}.")
    if 2 * (empty := int((train.counts() == 0).sum())) > len(train):
        warnings.append(
            f"{empty:,} of the {len(train):,} training images have no objects. If they are unlabelled, remove them."
        )
    return warnings


def _repeats(dataset: Dataset) -> list[str]:
    warnings = []
    for name, table in dataset.splits.items():
        first, names = (
            first_of_kind(copies(table, dataset.marks).tolist()),
            list(map(os.path.basename, table.paths.tolist())),
        )
        if pairs := [f"{names[i]} of {names[first[i]]}" for i in np.flatnonzero(first != np.arange(len(table)))]:
            warnings.append(f"{len(pairs):,} of the {name} images are repeats: {some(pairs)}.")
    return warnings


def _near_copies(dataset: Dataset, thumbnails: dict[str, np.ndarray]) -> list[str]:
    """Leaks that a run leaves in, since they may be other photos."""
    readable = {
        name: [path for path in table.paths.tolist() if path in thumbnails] for name, table in dataset.splits.items()
    }
    train, scored = readable.get("train", []), readable.get("val", []) + readable.get("test", [])
    if not train or not scored:
        return []
    ours, theirs = (
        torch.from_numpy(np.stack([thumbnails[path].ravel() for path in paths])).float() for paths in (train, scored)
    )
    nearest = torch.cat([torch.cdist(part, ours).argmin(1) for part in theirs.split(256)]).tolist()
    twins = {
        path: train[i]
        for path, i in zip(scored, nearest, strict=True)
        if look_alike(thumbnails[path], thumbnails[train[i]])
    }
    names = dict(zip(train + scored, photo_names(train + scored), strict=True))
    by_name = {names[path]: path for path in train}
    twins |= {path: by_name[names[path]] for path in scored if stem_of(by_name.get(names[path], path)) != stem_of(path)}
    pairs = [f"{os.path.basename(path)} of {os.path.basename(twin)}" for path, twin in twins.items()]
    cause = "val and test images look like versions of training images, a leak that would inflate the score"
    return [f"{len(pairs):,} of the {cause}: {some(pairs)}."] if pairs else []


def sample_sheet(dataset: Dataset, config: Config) -> Image.Image | None:
    """Rows of images as they are, each above the same images as training shows them. None if there is none to show."""
    table = next((table for table in dataset.splits.values() if table.counts().any()), None)
    if table is None:
        return None
    table = cut_into_tiles(table, config.tile)
    augment = build_augment(table, replace(config, **choose_settings(config, table)))
    random, plain, renderer = Random(config.seed), Resize(table, CELL_SIDE, CELL_SIDE), Renderer(table)
    pairs = []
    for image in random.sample(range(len(table)), min(len(table), COLUMNS * ROWS)):
        with suppress(UserError):  # `examine` names the image.
            pairs.append([_picture(renderer, table, plan) for plan in (plain(image), augment(image, random, 0.0))])
    columns = min(COLUMNS, len(pairs))
    rows = [pairs[start : start + columns] for start in range(0, len(pairs) - columns + 1, columns or 1)]
    return sheet((pair[kind] for row in rows for kind in (0, 1) for pair in row), columns) if pairs else None


def _picture(renderer: Renderer, table: AnnotationTable, plan: Plan) -> Image.Image:
    pixels, objects = renderer.render(plan)
    scale = CELL_SIDE / max(plan.size)
    picture = Image.fromarray(pixels.numpy()).resize([max(1, round(side * scale)) for side in plan.size[::-1]])
    classes = [table.classes[label] for label in objects.labels.tolist()]
    captions = [category.name if len(classes) <= MOST_CAPTIONS else "" for category in classes]
    points = None if objects.points is None else (objects.points * scale).tolist()
    colours = [class_colour(each.id) for each in classes]
    return draw_objects(picture, (objects.boxes * scale).tolist(), captions, colours, points)
