"""Photos with masks: finding them, and turning them into prompts."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...datasets.formats.discover import announce, open_dataset
from ...datasets.formats.listing import image_files, name_key, split_in, suffix_of, walk
from ...datasets.images import load_pixels, opened, resize, upright_size
from ...datasets.loading.augment import FlipAndJitter
from ...datasets.loading.render import recolour
from ...datasets.loading.samples import Draw, Sample, ScoredSamples
from ...util.console import Progress, warn
from ...util.errors import UserError, some
from ...util.structures import ImageBatch, Size
from . import masks
from .mask_files import ADVICE, edge_of, read_mask
from .masks import Rle
from .model import Prompts

MAX_OBJECTS = 8  # of an image, in one training step
MIN_SCALE = 0.6
INVERTED_EDGE = 0.6  # One close-up may cover this share of its picture's edge. If most masks do, they are inverted.
AUGMENTATION = FlipAndJitter(hflip=0.5, jitter=0.2, jitter_hue=0.05, jitter_chance=0.5)


@dataclass(frozen=True)
class Photo:
    path: str
    size: Size
    masks: list[Rle]


def open_photos(data: str, images: str = "") -> dict[str, list[Photo]]:
    """By split. Photos without any mask are left out."""
    if not data:
        raise UserError("Give --data: a folder with images/ and masks/, or COCO JSON.")
    root = Path(os.path.abspath(Path(data).expanduser()))
    files = image_files(root) if root.is_dir() and not images else []
    has_masks = any("masks" in os.path.relpath(path, root).lower().split(os.sep) for path in files)
    if files and not has_masks and not any(suffix_of(path) == ".json" for path in walk(root)):
        raise UserError(f"{data} has neither a masks/ folder beside images/, nor a COCO JSON file.")
    splits = _from_folders(root, files) if has_masks else _from_coco(data, images)
    if bare := [photo.path for photos in splits.values() for photo in photos if not photo.masks]:
        if len(bare) == sum(map(len, splits.values())):
            raise UserError(f"{data} has no masks: neither images/ and masks/ folders, nor COCO polygons or RLE.")
        warn(f"{len(bare):,} of the photos have nothing masked, and are left out: {some(bare)}.")
    return {name: kept for name, photos in splits.items() if (kept := [photo for photo in photos if photo.masks])}


def _from_folders(root: Path, files: list[str]) -> dict[str, list[Photo]]:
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
    splits, along_the_edge = defaultdict(list), []
    with Progress("Reading masks") as progress:
        for number, (key, pair) in enumerate(pairs.items()):
            with opened(pair["images"]) as image:
                size = upright_size(image)
            mask = read_mask(pair["masks"], pair["images"], size)
            if edge_of(mask).mean() > INVERTED_EDGE:
                along_the_edge.append(pair["masks"])
            photo = Photo(pair["images"], size, [masks.encode(mask)] if mask.any() else [])
            splits[split_in("/".join(key[:-1]))].append(photo)
            progress.show(number / len(pairs))
    if len(along_the_edge) > len(pairs) / 2:
        raise UserError(f"Most masks mark most of their edge, so they seem inverted: {some(along_the_edge)}. {ADVICE}")
    return splits


def _from_coco(data: str, images: str) -> dict[str, list[Photo]]:
    dataset, splits = announce(open_dataset(data, images, outlines=True)), defaultdict(list)
    for name in dataset.errors | dataset.splits:
        table = dataset.split(name)
        for image, path in enumerate(table.paths.tolist()):
            outlines = [] if table.outlines is None else table.outlines[table.rows(image)]
            found = (masks.from_coco(outline, table.size(image), path) for outline in outlines)
            splits[name].append(Photo(path, table.size(image), [rle for rle in found if rle]))
    return splits


def input_size(size: Size, side: int) -> Size:
    """SAM's rule: the long side becomes `side`."""
    height, width = (max(1, int(length * side / max(size) + 0.5)) for length in size)
    return height, width


def scaled_boxes(boxes: Sequence[Sequence[float]], size: Size, to: Size) -> Tensor:
    return torch.tensor(boxes, dtype=torch.float32) * torch.tensor([to[1] / size[1], to[0] / size[0]] * 2)


def score(photos: list[Photo], found: dict[str, list[Rle]]) -> dict[str, Any]:
    """Means over the objects, at each photo's own size. `found` goes by path."""
    pairs = [pair for photo in photos for pair in zip(found[photo.path], photo.masks, strict=True)]
    dice, iou = np.mean([masks.overlap(*pair) for pair in pairs], axis=0).tolist()
    return {"Dice": dice, "IoU": iou}


class Prompted(ScoredSamples):
    """A sample is a photo, a box around each of its masks, and those masks."""

    headline = "Dice"

    def __init__(self, photos: list[Photo], side: int, jitter: float = 0.0, augment: bool = False) -> None:
        self.photos, self.side, self.jitter, self.augment = photos, side, jitter, augment
        self.embeddings: np.ndarray | None = None  # [photos, D, h, w], which then stand in for the pixels.

    def __len__(self) -> int:
        return len(self.photos)

    def pixels(self, photo: Photo, size: Size) -> Tensor:
        return resize(load_pixels(photo.path, size[0] / photo.size[0]), size)

    def sample(self, plan: Draw) -> Sample:
        photo, random, training = self.photos[plan.item], Random(plan.seed), plan.seed is not None
        changed = training and self.augment and self.embeddings is None
        size = input_size(photo.size, round(self.side * (min(1, random.uniform(MIN_SCALE, 1.2)) if changed else 1)))
        image = self.pixels(photo, size) if self.embeddings is None else torch.from_numpy(self.embeddings[plan.item])
        rles = random.sample(photo.masks, min(MAX_OBJECTS, len(photo.masks))) if training else photo.masks
        planes = [resize(torch.from_numpy(masks.decode(rle))[..., None].byte() * 255, size)[..., 0] for rle in rles]
        wanted, boxes = torch.stack(planes), scaled_boxes(list(map(masks.box_of, rles)), photo.size, size)
        flip, colour = AUGMENTATION.draw(random) if changed else (False, None)
        if colour:
            image = recolour(image, colour)
        if flip:
            image, wanted = image.flip(1), wanted.flip(2)
            boxes[:, 0::2] = size[1] - boxes[:, [2, 0]]
        if training:
            shifts = torch.tensor([[random.uniform(-1, 1) for _ in range(4)] for _ in rles])
            boxes += self.jitter * shifts * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        return Sample((image, size, boxes), wanted, photo.path, photo.size)

    def blank(self) -> Sample:
        image, size = torch.zeros(1, 1, 3, dtype=torch.uint8), (1, 1)
        image = image if self.embeddings is None else torch.from_numpy(self.embeddings[0])
        return Sample((image, size, torch.zeros(1, 4)), torch.zeros(1, *size, dtype=torch.uint8), None, size)

    def collate(self, inputs: Sequence[tuple[Tensor, Size, Tensor]]) -> Prompts:
        images, sizes, boxes = zip(*inputs, strict=True)
        owners = torch.arange(len(boxes)).repeat_interleave(torch.tensor(list(map(len, boxes))))
        joined = ImageBatch.of(images).pixels if self.embeddings is None else torch.stack(images)
        return Prompts(joined, torch.tensor(sizes), torch.cat(boxes), owners)

    def score(self, predictions: dict[str, list[Rle]]) -> dict[str, Any]:
        return score(self.photos, predictions)

    def describe(self, metrics: dict[str, Any]) -> str:
        return f"Dice {metrics['Dice']:.3f}  IoU {metrics['IoU']:.3f}, on {len(self):,} photos"
