"""The automatic split: a fifth of the photos, chosen by name, for data that has no val split of its own."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .copies import comparable, copies, first_of_kind, merged, photo_names, stem_of
from .dataset import Dataset, SavedSplit

VAL_SHARE = 0.2
NAME_DIGITS = 12


class Earlier(NamedTuple):
    """What a checkpoint says about the data that it was trained on."""

    split: SavedSplit | None  # None in checkpoints of 0.2.0 and before, which did not record it.
    data: str
    resumed: bool = False


def _lot(name: str) -> bytes:
    return hashlib.sha256(os.fsencode(name)).digest()


def held_out(paths: Sequence[str], share: float = VAL_SHARE, groups: np.ndarray | None = None) -> np.ndarray:
    """True for a share of the files, at least one. Their names decide, so the choice is the same on every machine.

    The versions of one photo stay together, and so do files with the same number in `groups`.
    """
    names = photo_names(paths)
    by_name = first_of_kind(map(comparable, names))
    alone = np.arange(len(paths))
    groups = alone if groups is None else first_of_kind(groups.tolist())
    # Where everything is tied to everything, as when all folders use one file name, some ties must give way.
    groups = next((each for each in (merged(by_name, groups), merged(groups)) if each.any()), alone)
    order = groups[sorted(alone.tolist(), key=lambda index: _lot(names[index]))]
    drawn = order[np.sort(np.unique(order, return_index=True)[1])]  # The groups, by their first lot.
    taken = np.cumsum(np.bincount(groups)[drawn])[:-1]
    count = 1 + np.abs(taken - round(share * len(paths))).argmin() if len(taken) else 1
    return np.isin(groups, drawn[:count])


def with_val(dataset: Dataset, earlier: Earlier | None = None, share: float = VAL_SHARE) -> Dataset:
    """The dataset with a val split, if it lacks one. Images that the `earlier` run knew stay on their side."""
    if dataset.has("val") or len(dataset.splits.get("train", ())) < 2:
        return dataset
    table = dataset.splits["train"]
    paths, keys, groups = table.paths.tolist(), _keys(dataset), copies(table, dataset.marks)
    is_val, how = held_out(paths, share, groups), "by name"
    if earlier and earlier.split is None:
        is_val, how = _split_of_release(paths, dataset.unlabelled, share), "as the checkpoint's release chose them"
    elif earlier and earlier.split and (sides := _sides(keys, earlier.split))["val"].any():
        # A new version of a known photo follows it. A resumed run's other new images train, so that scores compare.
        photos = merged(first_of_kind(groups.tolist()), first_of_kind(map(comparable, photo_names(paths))))
        near_train, near_val = (np.isin(photos, photos[sides[name]]) for name in ("train", "val"))
        is_val = sides["val"] | (~near_train & (near_val | (is_val & (not earlier.resumed))))
        how = "keeping the checkpoint's split"
    parts = {"train": ~is_val, "val": is_val}
    return replace(
        dataset,
        splits={name: table.keep_images(part) for name, part in parts.items() if part.any()}
        | {name: other for name, other in dataset.splits.items() if name != "train"},
        errors=dataset.errors | ({"val": dataset.errors["train"]} if "train" in dataset.errors else {}),
        notes=[
            *dataset.notes,
            f"The data has no val split, so {is_val.sum():,} of {len(paths):,} images are held out, {how}.",
        ],
        automatic_split={name: np.array(keys)[part].tolist() for name, part in parts.items()},
    )


def is_own_data(dataset: Dataset, data: str, earlier: Earlier) -> bool:
    """Whether the earlier run held its val images out of this data, which may have moved or grown since."""
    if "train" not in dataset.splits or earlier.split == {}:
        return False
    ours, theirs = (os.path.realpath(os.path.expanduser(path)) for path in (data, earlier.data))
    folder, file = sorted((ours, theirs), key=len)  # One may name the annotation file, and the other its folder.
    same_place = bool(earlier.data) and (
        folder == file or (os.path.isfile(file) and Path(folder) in Path(file).parents[:2])
    )
    if earlier.split is None:
        return same_place
    keys, val = _keys(dataset), earlier.split["val"]
    marks = {key[NAME_DIGITS:] for key in keys}
    if 2 * sum(key[NAME_DIGITS:] in marks for key in val) > len(val):
        return True
    return same_place and bool(_sides(keys, earlier.split)["val"].any())


def _keys(dataset: Dataset) -> list[str]:
    """For each training image, its name and its content as hashes, so that a checkpoint gives no name away."""
    return [
        f"{_lot(comparable(stem_of(path))).hex()[:NAME_DIGITS]}{dataset.marks[path] % (1 << 64):016x}"
        for path in dataset.splits["train"].paths.tolist()
    ]


def _sides(keys: list[str], saved: SavedSplit) -> dict[str, np.ndarray]:
    """Which images were in train and in val. A renamed file is known by its content, an edited one by its name."""
    present = {key[NAME_DIGITS:] for key in keys}
    known: dict[Hashable, set[str]] = defaultdict(set)
    for side, saved_keys in saved.items():
        for key in saved_keys:
            name, mark = key[:NAME_DIGITS], key[NAME_DIGITS:]
            for clue in (key, mark) if mark in present else (name,):
                known[clue].add(side)
    found = [known.get(key) or known.get(key[NAME_DIGITS:]) or known.get(key[:NAME_DIGITS]) or set() for key in keys]
    is_train = np.array(["train" in sides for sides in found])
    return {"train": is_train, "val": np.array(["val" in sides for sides in found]) & ~is_train}


def _split_of_release(paths: list[str], unlabelled: list[str], share: float) -> np.ndarray:
    """Up to 0.2.0 each file drew its own lot, and images without a label file took part."""
    everything = paths + unlabelled
    order = sorted(range(len(everything)), key=lambda index: _lot(stem_of(everything[index])))
    return np.isin(np.arange(len(paths)), order[: max(1, round(share * len(everything)))])
