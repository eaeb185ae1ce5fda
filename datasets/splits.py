"""From a run's settings to its tables: what it trains on, and what it is scored on."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..settings.config import Config
from ..util.console import say, warn
from ..util.errors import UserError, some, suggestion
from ..util.structures import Category
from .copies import comparable, copies, photo_names, stem_of
from .dataset import SPLITS, Dataset, SavedSplit
from .formats.discover import announce, load_dataset, on_main, read_dataset
from .holdout import Earlier as Earlier
from .holdout import is_own_data, with_val
from .keypoints import with_whole_points
from .table import AnnotationTable

MOST_OBJECTS = 2000  # In one input. Each needs a query, and the queries' attention costs their number squared.


class RunData(NamedTuple):
    train: AnnotationTable  # With `--mix` mixed in, and its new classes after the data's own.
    val: AnnotationTable
    split: SavedSplit  # For a checkpoint to keep, and to hand back as `Earlier`. Empty if the data has its own val.
    fingerprint: str  # Changes with val's images or labels, and not with their place or order.


def training_data(
    config: Config, keypoints: int, earlier: Earlier | None = None, dataset: Dataset | None = None
) -> RunData:
    """`dataset` is what `read_dataset` gave for these settings, if the caller has needed it already."""
    return on_main(lambda: _training_data(config, keypoints, earlier, dataset))


def _training_data(config: Config, keypoints: int, earlier: Earlier | None, dataset: Dataset | None) -> RunData:
    dataset = dataset or read_dataset(config.coco_path, config.images, keypoints=keypoints)
    if earlier and not earlier.resumed and not is_own_data(dataset, config.coco_path, earlier):
        earlier = None
    dataset = announce(with_val(dataset, earlier))
    other = announce(read_dataset(config.mix, keypoints=keypoints)) if config.mix else None
    if other:
        dataset = _with_classes_of(dataset, other.split("train", every_image=False))
    narrow = narrowed(dataset, config.classes)
    train, val = narrow.split("train", every_image=False), narrow.split("val")
    if other:
        extra = not_scored(other, dataset).relabelled(narrow.classes)
        train = train.mixed_with(with_whole_points(extra, other.description), config.mix_share)
    require_boxes(train, val, dataset.description)
    for sentence in unlearnable(train, val):
        warn(sentence)
    learned = {train.classes[label].name for label in np.unique(np.concatenate([train.labels, val.labels]))}
    if unused := [category.name for category in train.classes if category.name not in learned]:
        say(f"These classes have no boxes, so the model will never find them: {some(unused, 20)}.")
    return RunData(train, val, dataset.automatic_split, fingerprint(val, dataset.marks))


def scored_table(config: Config, keypoints: int, earlier: Earlier) -> AnnotationTable:
    """The split that `config` names. Data that is not split is scored whole, unless the model was trained on it."""
    return on_main(lambda: _scored_table(config, keypoints, earlier))


def _scored_table(config: Config, keypoints: int, earlier: Earlier) -> AnnotationTable:
    only = "" if earlier.split and config.split == "val" else config.split
    dataset = read_dataset(config.coco_path, config.images, only, keypoints)
    dataset, name = for_scoring(dataset, config.coco_path, config.split, earlier)
    return narrowed(announce(dataset), config.classes).split(name)


def for_scoring(dataset: Dataset, data: str, name: str, earlier: Earlier) -> tuple[Dataset, str]:
    """What `read_dataset` gave for `data`, with a val split if it needs one, and the split that stands for `name`."""
    if is_own_data(dataset, data, earlier):
        return with_val(dataset, earlier._replace(resumed=True)), name
    if dataset.has(name):
        return dataset, name
    if len(stated := list(filter(dataset.has, SPLITS))) == 1:
        return replace(dataset, notes=[*dataset.notes, "The data is not split, so all of it is used."]), stated[0]
    return with_val(dataset), name


def load_data(config: Config, keypoints: int, only: str = "") -> Dataset:
    return narrowed(load_dataset(config.coco_path, config.images, only, keypoints), config.classes)


def narrowed(dataset: Dataset, names: str) -> Dataset:
    """The dataset as a detector sees it: every object with its points, and only the named classes, if any are named."""
    known = [category.name for category in dataset.classes]
    wanted = [name.strip(" '[]") for name in names.split(",") if name.strip()]  # A YAML list arrives as its text.
    for name in wanted:
        if name.casefold() not in map(str.casefold, known):
            hint = suggestion(name, known)
            raise UserError(f"--classes names {name}, and {dataset.description} has {some(known, 20)}.{hint}")
    if wanted:
        classes = [each for each in dataset.classes if each.name.casefold() in map(str.casefold, wanted)]
        dataset = _with_classes(dataset, classes)
    tables = {
        name: with_whole_points(table, f"the {name} split of {dataset.description}")
        for name, table in dataset.splits.items()
    }
    return replace(dataset, splits=tables)


def _with_classes(dataset: Dataset, classes: Sequence[Category]) -> Dataset:
    tables = {name: table.relabelled(classes) for name, table in dataset.splits.items()}
    return replace(dataset, classes=list(classes), splits=tables)


def _with_classes_of(dataset: Dataset, mix: AnnotationTable) -> Dataset:
    """The dataset, also knowing the classes that only `mix` has. Their ids follow its own."""
    new = list({name.casefold(): name for name in mix.names_missing_from(dataset.classes)}.values())
    if new:
        say(f"--mix brings the classes {some(new, 20)}. Where the other images show them, they count as background.")
    first_id = max((category.id for category in dataset.classes), default=0) + 1
    return _with_classes(dataset, dataset.classes + [Category(*pair) for pair in enumerate(new, first_id)])


def not_scored(other: Dataset, dataset: Dataset) -> AnnotationTable:
    """The other's training images, less the copies and augmented variants of the dataset's val and test images."""
    mix = other.split("train", every_image=False)
    table = mix.relabelled(dataset.classes)
    for name in ("val", "test"):
        table = table.joined(dataset.splits[name]) if name in dataset.splits else table
    scored, paths = np.arange(len(table)) >= len(mix), table.paths.tolist()
    groups = copies(table, dataset.marks | other.marks, across=scored)
    # Two datasets may well both have a 001.jpg, so a name counts only where it says that it is a variant.
    names = np.array(list(map(comparable, photo_names(paths))))
    is_variant = names != [comparable(stem_of(path)) for path in paths]
    leaks = (np.isin(groups, groups[scored]) | (is_variant & np.isin(names, names[scored])))[~scored]
    if leaks.all():
        raise UserError(f"--mix {other.description} holds nothing but the val and test images of --data.")
    if leaks.any():
        files = list(map(os.path.basename, mix.paths[leaks].tolist()))
        warn(f"Left out {len(files):,} of the images of --mix, which are also in val or test: {some(files)}.")
    return mix.keep_images(~leaks)


def require_boxes(train: AnnotationTable, val: AnnotationTable, description: str) -> None:
    if not train.counts().any():
        raise UserError(f"The training images of {description} have no boxes to learn from.")
    if not val.counts().any():
        raise UserError(f"The val images of {description} have no boxes to score against. Label some of them.")


def class_counts(table: AnnotationTable) -> np.ndarray:
    """[classes], the objects of each, crowds left out."""
    return np.bincount(table.labels[~table.crowd], minlength=len(table.classes))


def unlearnable(train: AnnotationTable, val: AnnotationTable) -> list[str]:
    """A sentence that names the classes which are in use and have nothing to train on, if there are any."""
    used = np.isin(np.arange(len(train.classes)), np.concatenate([train.labels, val.labels]))
    names = [train.classes[label].name for label in np.flatnonzero(used & (class_counts(train) == 0))]
    cause = "the training images have no boxes of them, or only crowd regions"
    return [f"These classes cannot be learned, because {cause}: {some(names, 20)}."] if names else []


def refuse_crowded(*tables: AnnotationTable, tile: int) -> None:
    """Takes the tables as the model sees them, after tiling."""
    for table in tables:
        if (most := int((counts := table.counts()).max())) > MOST_OBJECTS:
            image = int(counts.argmax())
            # A tile that holds an eighth of the limit if the objects are spread evenly, which they seldom are.
            side = max(32, 32 * int(np.sqrt(table.sizes[image].prod() * MOST_OBJECTS / 8 / most) / 32))
            raise UserError(
                f"{'A tile of ' if tile else ''}{table.paths[image]} holds {most:,} objects, and the model can take "
                f"{MOST_OBJECTS:,} at once. Cut the images into {'smaller ' if tile else ''}tiles: try --tile {side}."
            )


def fingerprint(table: AnnotationTable, marks: Mapping[str, int]) -> str:
    """A hash of the images' content and their labels."""
    by_name = table.relabelled(sorted(table.classes[label] for label in np.unique(table.labels)))
    images = np.array([marks[path] for path in table.paths.tolist()], dtype=np.int64) ^ (table.sizes @ [1 << 32, 1])
    objects = (by_name.box_hashes() + by_name.crowd) ^ images[by_name.owners()]
    if by_name.points is not None:
        places = np.arange(1, 1 + 2 * by_name.points.shape[1]).reshape(-1, 2) ** 3
        objects += (np.nan_to_num(100 * by_name.points).round().astype(np.int64) * places).sum((1, 2))
    names = ascii([category.name for category in by_name.classes]).encode()
    return hashlib.sha256(names + np.sort(images).tobytes() + np.sort(objects).tobytes()).hexdigest()[:16]
