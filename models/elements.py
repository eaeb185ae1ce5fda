"""What a set is made of. An element owns its head, matching cost, loss and decoding, and both decoders take any.

An element's `shape` is a tensor [size, ...] in input pixels, and a `box` is [4, ...]: centre x and y, width, height.
The numbers come first, so `x, y, width, height = box` unpacks one, and every formula broadcasts over the rest.
"""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..util.structures import Instances
from .boxes import compare_boxes, move_box, to_centred


class Head(nn.Module):
    """An MLP in fp32 whatever the precision: bf16 would place a box only to one part in 256."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))

    def start_at(self, value: float) -> "Head":
        """Makes every output begin near `value`."""
        weight, bias = self.layers[-1].parameters()
        nn.init.normal_(weight, std=1e-3)
        nn.init.constant_(bias, value)
        return self

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            x = self.layers[0](x.float())
            for layer in self.layers[1:]:
                x = layer(x.relu())
        return x


class Fit(NamedTuple):
    """How a candidate compares with an object. The matching cost and the loss are weighted sums of the first two."""

    distance: Tensor  # As a share of the image. Weighted by set_cost_bbox and bbox_loss_coef.
    mismatch: Tensor  # Whatever the object's size. Weighted by set_cost_giou and giou_loss_coef.
    quality: Tensor  # From 0 to 1, like IoU: what the box-aware decoder's score learns to predict.


class Element(ABC):
    size: int  # The numbers that describe one, and the outputs of its head.
    keypoints = 0  # How many it needs in each label.
    scored_as = "box"  # Or "point" or "quad", if `points` gives one or four.

    @abstractmethod
    def encode(self, objects: Instances) -> Tensor:
        """The labelled objects' shapes, [size, n]."""

    @abstractmethod
    def start(self, box: Tensor) -> Tensor:
        """A first guess at the shape that fills a box."""

    @abstractmethod
    def move(self, shape: Tensor, change: Tensor) -> Tensor:
        """The shape after a head's correction [size, ...]. Zero changes nothing, and 1 is a large change."""

    @abstractmethod
    def extent(self, shape: Tensor) -> Tensor:
        """The box around the shape."""

    def points(self, shape: Tensor) -> Tensor | None:
        """What a detection gives beside its box: x and y in turn, [2 * points, ...]."""
        return None

    def compare(self, found: Tensor, wanted: Tensor, image: Tensor) -> Fit:
        """`image` is [2, ...], its width and height. By default the two extents are compared, as DETR does boxes."""
        gaps, iou, giou = compare_boxes(self.extent(found), self.extent(wanted))
        return Fit((gaps / image).sum(0), 1 - giou, iou)

    def head(self, *widths: int) -> Head:
        return Head(*widths, self.size)

    def place(self, outputs: Tensor, image: Tensor) -> Tensor:
        """The shape that a head means with no first guess, as in DETR's decoder."""
        return self.move(self.start(torch.cat([image / 2, image / 2])), outputs)


class Box(Element):
    size = 4

    def encode(self, objects: Instances) -> Tensor:
        return to_centred(objects.boxes).T

    def start(self, box: Tensor) -> Tensor:
        return box

    def move(self, shape: Tensor, change: Tensor) -> Tensor:
        return move_box(shape, change)

    def extent(self, shape: Tensor) -> Tensor:
        return shape

    def place(self, outputs: Tensor, image: Tensor) -> Tensor:
        return outputs.sigmoid() * torch.cat([image, image])


class Point(Element):
    """x and y. It stands for an object that reaches `radius` pixels each way."""

    size, keypoints, scored_as = 2, 1, "point"

    def __init__(self, radius: float) -> None:
        self.side = 2 * radius

    def encode(self, objects: Instances) -> Tensor:
        assert objects.points is not None
        return objects.points[:, 0].T

    def start(self, box: Tensor) -> Tensor:
        return box[:2]

    def move(self, shape: Tensor, change: Tensor) -> Tensor:
        return shape + change * self.side

    def extent(self, shape: Tensor) -> Tensor:
        return torch.cat([shape, torch.full_like(shape, self.side)])

    def points(self, shape: Tensor) -> Tensor:
        return shape

    def place(self, outputs: Tensor, image: Tensor) -> Tensor:
        return outputs.sigmoid() * image


class Quad(Element):
    """Four corners in order, x and y in turn."""

    size, keypoints, scored_as = 8, 4, "quad"
    IOU_FALL = 3.0  # A polygon's IoU falls about this fast with its corners' mean error, as a share of its size.

    def encode(self, objects: Instances) -> Tensor:
        assert objects.points is not None
        return objects.points.flatten(1).T

    def start(self, box: Tensor) -> Tensor:
        (left, top), (right, bottom) = box[:2] - box[2:] / 2, box[:2] + box[2:] / 2
        return torch.stack([left, top, right, top, right, bottom, left, bottom])

    def move(self, shape: Tensor, change: Tensor) -> Tensor:
        return shape + change * torch.cat([self.extent(shape)[2:]] * 4)

    def extent(self, shape: Tensor) -> Tensor:
        corners = shape.unflatten(0, (4, 2))
        low, high = corners.amin(0), corners.amax(0)
        return torch.cat([(low + high) / 2, (high - low).clamp(min=1)])

    def points(self, shape: Tensor) -> Tensor:
        return shape

    def compare(self, found: Tensor, wanted: Tensor, image: Tensor) -> Fit:
        gaps = (found - wanted).abs().unflatten(0, (4, 2)).mean(0)  # [2, ...]
        quality = torch.exp(-self.IOU_FALL * (gaps / self.extent(wanted)[2:]).mean(0))
        return Fit(2 * (gaps / image).sum(0), 1 - quality, quality)
