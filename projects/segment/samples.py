"""Photos with masks as training samples: a box around each mask is its prompt."""

from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...datasets.images import load_pixels, resize
from ...datasets.loading.augment import FlipAndJitter
from ...datasets.loading.render import recolour
from ...datasets.loading.samples import Draw, Sample, ScoredSamples
from ...util.structures import ImageBatch, Size
from . import masks
from .data import Photo
from .masks import Rle
from .model import Prompts

MAX_OBJECTS = 8  # of an image, in one training step
MIN_SCALE = 0.6
AUGMENTATION = FlipAndJitter(hflip=0.5, jitter=0.2, jitter_hue=0.05, jitter_chance=0.5)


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

    def too_large_to_copy(self) -> bool:
        return self.embeddings is not None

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
