"""A set element of your own: circles, learned from boxes.

wbdetr --cfg quick --plugin circles.py --element circle --data DIR --output_dir RUN
wbdetr predict --plugin circles.py --weights RUN photo.jpg
"""

import torch
from torch import Tensor

from wbdetr.models.elements import Element, Fit
from wbdetr.util.structures import Instances


class Circle(Element):
    size = 3  # x, y and radius, in input pixels

    def encode(self, objects: Instances) -> Tensor:
        x1, y1, x2, y2 = objects.boxes.T
        return torch.stack([(x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1 + y2 - y1) / 4])

    def start(self, box: Tensor) -> Tensor:
        x, y, width, height = box
        return torch.stack([x, y, (width + height) / 4])

    def move(self, shape: Tensor, change: Tensor) -> Tensor:
        (x, y, radius), (dx, dy, growth) = shape, change
        return torch.stack([x + 2 * radius * dx, y + 2 * radius * dy, radius * growth.clamp(-6, 6).exp()])

    def extent(self, shape: Tensor) -> Tensor:
        x, y, radius = shape
        return torch.stack([x, y, 2 * radius, 2 * radius])

    def compare(self, found: Tensor, wanted: Tensor, image: Tensor) -> Fit:
        """Optional. Without it, the extents are compared as boxes."""
        gap = (found - wanted).abs().sum(0)
        quality = torch.exp(-gap / wanted[2])
        return Fit(distance=gap / image.amax(0), mismatch=1 - quality, quality=quality)

    def points(self, shape: Tensor) -> Tensor:
        """Optional. An outline, which `predict` draws and writes."""
        x, y, radius = shape[:, None]
        angles = torch.arange(24, device=shape.device).view(-1, *[1] * (shape.ndim - 1)) * torch.pi / 12
        return torch.stack([x + radius * angles.cos(), y + radius * angles.sin()], dim=1).flatten(0, 1)


ELEMENTS = {"circle": lambda config: Circle()}
