"""The types that pass between data, models and the engine. Every size is (height, width)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

Size = tuple[int, int]


class Category(NamedTuple):
    """A class as the user knows it. A model's label is an index into its list of these."""

    id: int
    name: str


def inside(sizes: Tensor, height: int, width: int) -> Tensor:
    """[B, height, width], true on the top-left `sizes` [B, 2] of each item and false on its padding."""
    rows = torch.arange(height, device=sizes.device) < sizes[:, :1]
    columns = torch.arange(width, device=sizes.device) < sizes[:, 1:]
    return rows[:, :, None] & columns[:, None, :]


@dataclass(frozen=True)
class Inputs:
    """What a model's `forward` takes. A subclass declares the fields, and its tensors travel together."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: x.to(device, non_blocking=x.is_pinned()) for name, x in self.tensors().items()})

    def pin_memory(self) -> Self:
        return replace(self, **{name: x.pin_memory() for name, x in self.tensors().items()})


@dataclass(frozen=True)
class ImageBatch(Inputs):
    """Images padded at the bottom and right to one size."""

    pixels: Tensor  # [B, H, W, 3], RGB from 0 to 255 until the model normalises them
    sizes: Tensor  # [B, 2], each image's own
    padded: bool  # Known on the host, so that masks can be left out without asking the device.

    @classmethod
    def of(cls, images: Sequence[Tensor]) -> Self:
        """Batches [h, w, 3] images."""
        sizes = [tuple(image.shape[:2]) for image in images]
        if len(set(sizes)) == 1:
            return cls(torch.stack(list(images)), torch.tensor(sizes), padded=False)
        pixels = images[0].new_zeros(
            len(images), max(h for h, _ in sizes), max(w for _, w in sizes), images[0].shape[2]
        )
        for slot, image in zip(pixels, images, strict=True):
            slot[: image.shape[0], : image.shape[1]] = image
        return cls(pixels, torch.tensor(sizes), padded=True)


@dataclass(frozen=True)
class ImagesWithFeatures(ImageBatch):
    """Images whose pass through a frozen ViT is already done."""

    features: Tensor  # [B, h, w, channels], on the ViT's grid


torch.export.register_dataclass(ImageBatch, serialized_type_name="wbdetr.ImageBatch")


@dataclass(frozen=True)
class TokenGrid:
    """Tokens in their places on the image. Token (i, j) is centred on pixel `origin + stride * (i, j)`."""

    tokens: Tensor  # [B, h, w, D]
    extents: Tensor  # [B, 2], each image's own rows and columns
    padded: bool
    stride: int
    origin: float
    position: Tensor | None = None  # [B or 1, h, w, D], to add to queries and keys

    def valid(self) -> Tensor | None:
        """[B, h * w], true on each image's own tokens; None if nothing is padded."""
        return inside(self.extents, *self.tokens.shape[1:3]).flatten(1) if self.padded else None

    def zero_padded(self) -> Tensor:
        """The tokens, with zeros on the padding: just what lies beyond the edge of a grid that is alone."""
        if not self.padded:
            return self.tokens
        return self.tokens * inside(self.extents, *self.tokens.shape[1:3])[..., None].to(self.tokens.dtype)

    def centres(self) -> tuple[Tensor, Tensor]:
        """The columns' x [w] and the rows' y [h], in pixels."""
        y, x = (torch.arange(count, device=self.tokens.device) for count in self.tokens.shape[1:3])
        return x * self.stride + self.origin, y * self.stride + self.origin


@dataclass(frozen=True)
class Instances:
    """The objects in one image: targets, or predictions if they have scores."""

    boxes: Tensor  # [n, 4], xyxy in pixels
    labels: Tensor  # [n]
    scores: Tensor | None = None  # [n]
    points: Tensor | None = None  # [n, P, 2], x and y in pixels, for elements that have them
    runner_up: Tensor | None = None  # [n], true where a query comes again under a less likely class

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, keep: Tensor | slice) -> "Instances":
        return replace(self, **{name: column[keep] for name, column in vars(self).items() if column is not None})

    def best_classes(self) -> "Instances":
        """Each object once, as a user sees them. Only COCO's AP also counts the runners-up."""
        return self if self.runner_up is None else replace(self, runner_up=None)[~self.runner_up]


@dataclass(frozen=True)
class Batch:
    """What a loader hands to the engine, which passes the inputs and targets on without looking inside."""

    inputs: Inputs
    targets: list[Any]
    ids: list[Any]  # The user's own, for messages and results.
    original_sizes: list[Size]  # Of the images as they are on disk, upright.
    filler: bool = False  # Keeps a process that has no images in step with the others, and counts for nothing.
    problems: list[str] = field(default_factory=list)  # Why images were left out.

    def pin_memory(self) -> Self:
        return replace(self, inputs=self.inputs.pin_memory())
