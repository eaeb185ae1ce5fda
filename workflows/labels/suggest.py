"""`wbdetr suggest`: the unlabelled photos that are most worth labelling next, unsure and unlike each other."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...datasets.dataset import Dataset
from ...datasets.formats.discover import read_dataset
from ...datasets.headers import read_headers
from ...inference.predictor import Predictor
from ...inference.sources import take
from ...models.set_detector import SetDetector
from ...util.console import say
from ...util.errors import UserError
from ..failures import Failures, each_photo
from ..predict.prelabels import PreLabels

MAX_LABELLED = 500  # A sample of this many stands for the labelled images.
BASE_UNCERTAINTY = 0.5  # A photo in which the model sees nothing may hold what it has never seen.


@dataclass(frozen=True)
class Described:
    paths: list[str]
    uncertainty: np.ndarray  # [photos]
    embeddings: np.ndarray  # [photos, D], the mean of the encoder's tokens


def suggest(predictor: Predictor, paths: Sequence[str], count: int, data: str | None, failures: Failures) -> list[str]:
    """Up to `count` of the photos, the most useful first. `data` is what is labelled already; by default the run's."""
    if not isinstance(predictor.model, SetDetector):
        raise UserError("suggest reads the encoder of a WB-DETR or DETR checkpoint, and these weights have none.")
    own, labelled = predictor.checkpoint.config, list[str]()
    if data:
        paths, labelled = _without_labelled(paths, read_dataset(data))
    elif os.path.exists(own.get("coco_path", "")):
        paths, labelled = _without_labelled(paths, read_dataset(own["coco_path"], own.get("images", "")))
    pool, known = describe(predictor, paths, failures), describe(predictor, labelled, failures)
    chosen = choose(pool.uncertainty, pool.embeddings, known.embeddings, count) if pool.paths else []
    if not chosen:
        raise UserError("There is no photo to suggest: each is labelled already, or cannot be read.")
    return [pool.paths[each] for each in chosen]


def write_prelabels(
    predictor: Predictor, paths: Sequence[str], threshold: float | None, folder: Path, layout: str
) -> None:
    """As `predict --format` writes them."""
    prelabels = PreLabels(predictor.classes)
    for found in predictor.stream(paths, threshold):
        prelabels.add(found)
    prelabels.write(folder, layout)


def _without_labelled(paths: Sequence[str], dataset: Dataset) -> tuple[list[str], list[str]]:
    """The photos that the dataset has no copy of in any split, and a sample of its training images."""
    in_use = {dataset.marks[path] for table in dataset.splits.values() for path in table.paths.tolist()} - {0}
    marks = read_headers(paths, np.ones(len(paths), dtype=bool)).marks.tolist()
    new = [path for path, mark in zip(paths, marks, strict=True) if mark not in in_use]
    if len(new) < len(paths):
        say(f"{len(paths) - len(new):,} of the photos are in {dataset.description} already.")
    train = dataset.splits["train"].paths.tolist() if "train" in dataset.splits else []
    return new, train[:: 1 + len(train) // MAX_LABELLED]


def describe(predictor: Predictor, paths: Sequence[str], failures: Failures) -> Described:
    tile_means: list[torch.Tensor] = []

    def keep_tokens(_: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        tile_means.append(inputs[0][-1].tokens.float().mean((1, 2)).cpu())

    def look_at(path: str) -> tuple[float, np.ndarray]:
        tile_means.clear()
        found = predictor.predict(take(path), threshold=predictor.threshold / 2)
        return uncertainty(found.scores.numpy(), found.labels.numpy()), torch.cat(tile_means).mean(0).numpy()

    with predictor.model.decoder.register_forward_pre_hook(keep_tokens):
        seen = dict(each_photo(paths, look_at, "Predicting", failures))
    return Described(list(seen), *(np.array([each[part] for each in seen.values()]) for part in (0, 1)))


def uncertainty(scores: np.ndarray, labels: np.ndarray) -> float:
    """The standard deviation of each class's count, if scores are probabilities, summed over the classes.

    So doubt about several classes outweighs more doubt about one, as AP's mean over the classes asks.
    """
    variances = np.bincount(np.unique(labels, return_inverse=True)[1], scores * (1 - scores))
    return BASE_UNCERTAINTY + float(np.sqrt(variances).sum())


def choose(uncertainty: np.ndarray, embeddings: np.ndarray, labelled: np.ndarray, count: int) -> list[int]:
    """Takes, in turn, the photo with the highest uncertainty times distance to the nearest labelled or chosen one."""
    everything = np.concatenate([embeddings, labelled.reshape(-1, embeddings.shape[1])], dtype=np.float64)
    everything = (everything - everything.mean(0)) / everything.std(0).clip(min=1e-9)
    everything /= np.linalg.norm(everything, axis=1, keepdims=True).clip(min=1e-9)
    points, covered = everything[: len(embeddings)], everything[len(embeddings) :]
    distance = 1 - (points @ covered.T).max(1, initial=-1)  # The cosine distance, from 0 to 2.
    chosen: list[int] = []
    while len(chosen) < count and distance.max() > 1e-6:  # What is left is copies.
        chosen.append(int((uncertainty * distance).argmax()))
        distance = np.minimum(distance, 1 - points @ points[chosen[-1]])
        distance[chosen[-1]] = 0
    return chosen
