"""Finds photos with masks, in two folders or in a dataset with outlines."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...datasets.dataset import Dataset
from ...datasets.formats.checking import check
from ...datasets.formats.discover import read_dataset
from ...datasets.formats.draft import UNSPLIT, Draft
from ...datasets.formats.listing import Listing, image_files, walk
from ...datasets.formats.naming import name_key, suffix_of
from ...datasets.formats.subsets import settle_splits
from ...datasets.images import opened, upright_size
from ...datasets.table import AnnotationTable
from ...util.console import Progress
from ...util.errors import UserError, some
from ...util.structures import Category, Size
from . import masks
from .mask_files import ADVICE, edge_of, read_mask
from .masks import Rle

MASK = "segmentation"  # The tables' extra column.
INVERTED_EDGE = 0.6  # One close-up may cover this share of its picture's edge. If most masks do, they are inverted.


@dataclass(frozen=True)
class Photo:
    path: str
    size: Size
    masks: list[Rle]


def open_masks(data: str, images: str = "") -> Dataset:
    """With the splits that the data states. Each object has an RLE, and photos without any are left out."""
    if not data:
        raise UserError("Give --data: a folder with images/ and masks/, or COCO JSON.")
    root = Path(os.path.abspath(Path(data).expanduser()))
    files = image_files(root) if root.is_dir() and not images else []
    if any("masks" in os.path.relpath(path, root).lower().split(os.sep) for path in files):
        dataset = check(_from_folders(root, files), f"{data} (mask files)")
    elif files and not any(suffix_of(path) in (".json", ".xml") for path in walk(root)):
        raise UserError(f"{data} has neither a masks/ folder beside images/, nor a COCO JSON file.")
    else:
        dataset = read_dataset(data, images, extras=(MASK,))
    return _only_masked(dataset)


def photos_in(table: AnnotationTable) -> list[Photo]:
    paths = table.paths.tolist()
    return [Photo(path, table.size(i), table.extra(MASK)[table.rows(i)].tolist()) for i, path in enumerate(paths)]


def _only_masked(dataset: Dataset) -> Dataset:
    splits, bare_photos, bare_objects = {}, [], 0
    for name, table in dataset.splits.items():
        table = table.keep_objects(~table.crowd)
        objects = zip(table.extra(MASK), table.owners(), strict=True)
        rles = [masks.from_coco(outline, table.size(image), table.paths[image]) for outline, image in objects]
        table = table.with_extra(MASK, rles).keep_objects(np.array([rle is not None for rle in rles], dtype=bool))
        bare_objects += rles.count(None)
        bare_photos += table.paths[table.counts() == 0].tolist()
        if table.counts().any():
            splits[name] = table.keep_images(table.counts() > 0)
    if not splits:
        raise UserError("\n".join(dataset.problems()) or f"{dataset.description} has no masks, polygons or RLE.")
    warnings = [f"{bare_objects:,} of the objects have a box and no mask, and are left out."] if bare_objects else []
    if bare_photos:
        warnings.append(f"{len(bare_photos):,} of the photos have no mask, and are left out: {some(bare_photos)}.")
    return replace(dataset, splits=splits, warnings=dataset.warnings + warnings, unlabelled=[])


def _from_folders(root: Path, files: list[str]) -> Draft:
    pairs, along_the_edge = _pair_up(root, files), []
    draft = Draft([Category(1, "object")], extras={MASK: {}})
    with Progress("Reading masks") as progress:
        for number, pair in enumerate(pairs.values()):
            with opened(pair["images"]) as picture:
                size = upright_size(picture)
            mask = read_mask(pair["masks"], pair["images"], size)
            image = draft.add_image(pair["images"], UNSPLIT, size)
            if mask.any():
                rle = masks.encode(mask)
                draft.extras[MASK][draft.add_object(image, 0, masks.box_of(rle))] = rle
            if edge_of(mask).mean() > INVERTED_EDGE:
                along_the_edge.append(pair["masks"])
            progress.show(number / len(pairs))
    if len(along_the_edge) > len(pairs) / 2:
        raise UserError(f"Most masks mark most of their edge, so they seem inverted: {some(along_the_edge)}. {ADVICE}")
    settle_splits(draft, Listing(root))
    return draft


def _pair_up(root: Path, files: list[str]) -> dict[tuple[str, ...], dict[str, str]]:
    """A photo and its mask have the same name and, apart from `images` and `masks`, the same folders."""
    pairs: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for path in files:
        folders = os.path.relpath(path, root).lower().split(os.sep)[:-1]
        if kind := next((name for name in ("masks", "images") if name in folders), None):
            name = re.sub(r"[-_. ]mask$", "", name_key(path))
            key = (*(folder for folder in folders if folder != kind), name)
            if pairs[key].setdefault(kind, path) != path:
                raise UserError(f"{pairs[key][kind]} and {path} have one name, so they cannot be paired. Remove one.")
    if alone := [path for pair in pairs.values() if len(pair) == 1 for path in pair.values()]:
        raise UserError(f"These have no namesake in the other folder, images/ or masks/: {some(alone)}.")
    return pairs
