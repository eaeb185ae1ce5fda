"""Trains Wheatlo's extractor to tell wheat from anything else."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...datasets.dataset import Dataset, SavedSplit
from ...datasets.formats.checking import check
from ...datasets.formats.discover import on_main
from ...datasets.formats.draft import UNSPLIT, Draft
from ...datasets.formats.listing import image_files
from ...datasets.holdout import Earlier, with_val
from ...datasets.images import load_square
from ...datasets.loading.loaders import EvalLoader, TrainLoader
from ...datasets.loading.samples import Draw, Sample, ScoredSamples
from ...datasets.table import AnnotationTable
from ...models.baselines.darknet import Darknet53, unit_range
from ...runner import Job, Resumed, launched, run_job, task_settings
from ...util.errors import UserError
from ...util.interface import Losses, Trainable
from ...util.structures import Category, ImageBatch, Size
from .settings import ClassifierConfig

MIN_CROP = 0.6  # of the photo's short side


class WheatOrNot(Trainable):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.normalise, self.darknet = unit_range(), Darknet53(width)
        self.head = nn.Linear(self.darknet.widths[-1], 1)
        nn.init.xavier_uniform_(self.head.weight)

    def forward(self, images: ImageBatch) -> Tensor:
        """[B], the logit of wheat."""
        features = self.darknet(self.normalise(images).pixels.permute(0, 3, 1, 2))[-1]
        return self.head(features.mean((2, 3)))[:, 0].float()

    def loss(self, raw: Tensor, targets: Sequence[bool], totals: Sequence[float] | None = None) -> Losses:
        (images,) = totals or self.count(targets)
        losses = Losses()
        total = F.binary_cross_entropy_with_logits(raw, raw.new_tensor(targets), reduction="sum")
        losses["loss_ce"] = total / max(images, 1)
        return losses

    def decode(self, raw: Tensor, sizes: Sequence[Size]) -> list[float]:
        return raw.sigmoid().tolist()


class Photos(ScoredSamples):
    """Square crops, so that a photo's proportions cannot give its class away."""

    headline = "accuracy"

    def __init__(self, table: AnnotationTable, side: int) -> None:
        self.paths, self.side = table.paths.tolist(), side
        self.is_wheat = dict(zip(self.paths, (table.counts() > 0).tolist(), strict=True))

    def __len__(self) -> int:
        return len(self.paths)

    def sample(self, plan: Draw) -> Sample:
        path, random = self.paths[plan.item], Random(plan.seed)
        if plan.seed is None:
            pixels = load_square(path, self.side)
        else:
            pixels = load_square(path, self.side, random.uniform(MIN_CROP, 1), (random.random(), random.random()))
            pixels = pixels.flip(1) if random.random() < 0.5 else pixels
        return Sample(pixels, self.is_wheat[path], path, (self.side, self.side))

    def blank(self) -> Sample:
        return Sample(torch.zeros(self.side, self.side, 3, dtype=torch.uint8), False, None, (self.side, self.side))

    def score(self, predictions: dict[str, float]) -> dict[str, Any]:
        """The mean of the two classes' accuracies, which guessing the commoner cannot raise."""
        right = [
            [(p > 0.5) == kind for path, p in predictions.items() if self.is_wheat[path] == kind] for kind in (0, 1)
        ]
        return {"accuracy": sum(sum(each) / len(each) for each in right) / 2}

    def describe(self, metrics: dict[str, Any]) -> str:
        return f"Balanced accuracy on {len(self):,} held-out photos: {100 * metrics['accuracy']:.1f}"


def _training_data(config: ClassifierConfig, resumed: Resumed | None) -> tuple[Photos, Photos, SavedSplit]:
    """A fifth of each folder is held out."""
    earlier = Earlier(resumed.checkpoint.split, "", resumed=True) if resumed else None
    wheat, others = (with_val(_open_folder(config, name), earlier) for name in ("wheat", "others"))
    if shared := wheat.marks.keys() & others.marks.keys():
        raise UserError(f"{min(shared)} is in both --wheat and --others. Keep the folders apart.")
    train, val = (wheat.split(name).joined(others.split(name)) for name in ("train", "val"))
    split = {name: keys + others.automatic_split[name] for name, keys in wheat.automatic_split.items()}
    return Photos(train, config.image_size), Photos(val, config.image_size), split


def _open_folder(config: ClassifierConfig, name: str) -> Dataset:
    """A dataset in which each photo of wheat has one box, and each other photo none."""
    if not (folder := getattr(config, name)):
        raise UserError(f"Give --{name}, a folder of photos.")
    draft = Draft([Category(1, "wheat")], relative=True)
    for path in image_files(folder):
        image = draft.add_image(os.path.abspath(path), UNSPLIT)
        if name == "wheat":
            draft.add_object(image, 0, (0, 0, 1, 1))
    if len(draft.paths) < 2:
        raise UserError(f"--{name} must be a folder with at least two photos: one to train on and one to hold out.")
    return check(draft, folder)


def pretrain(settings: Mapping[str, Any]) -> Path:
    config, resumed = task_settings(ClassifierConfig, settings)
    with launched(config) as (device, dtype):
        train, val, split = on_main(lambda: _training_data(config, resumed))
        model = WheatOrNot(config.darknet_width)
        if resumed:
            model.load_state_dict(resumed.checkpoint.model)
        loaders = TrainLoader(train, config, device), EvalLoader(val, config, device)
        return run_job(Job("Darknet-53", model, *loaders, val, split=split), config, device, dtype, resumed)
