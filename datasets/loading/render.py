"""Carries out augmentation plans: pixels and boxes in, a batch out."""

import math
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...util.structures import Instances
from ..images import load_pixels, resize
from ..keypoints import mirror_order
from ..table import AnnotationTable
from .augment import Colour, Placement, Plan
from .cache import DecodedImages
from .samples import Sample, Samples

FILL = (124, 116, 104)  # The colour that normalises to zero, like the world beyond an image's edge.
FILLER_SIZE = (64, 64)
RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
YIQ_TO_RGB = np.linalg.inv(RGB_TO_YIQ)


def _from_arrays(columns: dict[str, np.ndarray]) -> Instances:
    return Instances(**{name: torch.from_numpy(column) for name, column in columns.items()})


def _as_arrays(objects: Instances) -> tuple[Any, ...]:
    return _from_arrays, ({name: each.numpy(force=True) for name, each in vars(objects).items() if each is not None},)


# Or a worker would hand over each small tensor through a shared file of its own, while the GPU waits.
ForkingPickler.register(Instances, _as_arrays)


def recolour(pixels: Tensor, colour: Colour) -> Tensor:
    """[h, w, 3] bytes. All four jitters are linear in RGB, hue as a turn about the grey axis, so they take one pass."""
    cos, sin = (colour.saturation * f(colour.hue * math.tau) for f in (math.cos, math.sin))
    matrix = YIQ_TO_RGB @ np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]]) @ RGB_TO_YIQ
    grey = (pixels.numpy()[::8, ::8] @ RGB_TO_YIQ[0]).mean()
    gain, offset = colour.brightness * colour.contrast, colour.brightness * (1 - colour.contrast) * grey
    values = pixels.reshape(-1, 3).float() @ torch.from_numpy(gain * matrix.T).float()
    return values.add_(offset + 0.5).clamp_(0, 255).byte().view(pixels.shape)


class Renderer(Samples):
    """A detector's samples: [h, w, 3] bytes, and the objects in those pixels."""

    def __init__(self, table: AnnotationTable, cache: DecodedImages | None = None) -> None:
        self.table, self.cache, self.mirror_order = table, cache, mirror_order(table)
        self._latest: tuple[tuple[str, float], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.table)

    def sample(self, plan: Plan) -> Sample:
        image = plan.placements[0].image
        return Sample(*self.render(plan), self.table.ids[image].item(), self.table.size(image))

    def blank(self) -> Sample:
        nothing = self._instances(
            np.zeros(0, dtype=np.int64), np.zeros((0, 4)), self._points(np.zeros(0, dtype=np.int64))
        )
        return Sample(torch.zeros(*FILLER_SIZE, 3, dtype=torch.uint8), nothing, None, FILLER_SIZE)

    def render(self, plan: Plan) -> tuple[Tensor, Instances]:
        pieces, *objects = zip(*(self._cut(each, plan.least_visible) for each in plan.placements), strict=True)
        canvas = pieces[0]
        if canvas.shape[:2] != plan.size:
            canvas = torch.tensor(FILL * plan.size[1], dtype=torch.uint8).repeat(plan.size[0]).view(*plan.size, 3)
            for piece, placement in zip(pieces, plan.placements, strict=True):
                x1, y1, x2, y2 = placement.place
                canvas[y1:y2, x1:x2] = piece
        if plan.mixup:
            placement, strength = plan.mixup
            canvas = canvas.float().lerp_(self._cut(placement, 1)[0].float(), strength).add_(0.5).byte()
        return canvas, self._instances(*map(np.concatenate, objects))

    def _points(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros((len(rows), 0, 2)) if self.table.points is None else self.table.points[rows]

    def _instances(self, rows: np.ndarray, boxes: np.ndarray, points: np.ndarray) -> Instances:
        spots = None if self.table.points is None else torch.from_numpy(points).float()
        return Instances(torch.from_numpy(boxes).float(), torch.from_numpy(self.table.labels[rows]), points=spots)

    def _cut(self, placement: Placement, least_visible: float) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
        """The placement's pixels; and its objects' rows in the table, with their boxes and points on the canvas."""
        origin, whole_file = self.table.window(placement.image)
        # Each is [corner, xy].
        source, place = origin + np.reshape(placement.source, (2, 2)), np.reshape(placement.place, (2, 2))
        extent = place[1] - place[0]
        pixels = self._decode(placement.image, scale=(extent / (source[1] - source[0])).max())
        decoded = np.array(pixels.shape[1::-1])
        reduction = decoded / whole_file
        # The crop snaps to whole decoded pixels, and the boxes follow the snapped crop.
        first = np.minimum((source[0] * reduction).round(), decoded - 1).astype(int)
        last = np.clip((source[1] * reduction).round(), first + 1, decoded).astype(int)
        pixels = pixels[first[1] : last[1], first[0] : last[0]]
        if placement.colour:
            pixels = recolour(pixels, placement.colour)
        if placement.flip:
            pixels = pixels.flip(1)

        rows = self.table.rows(placement.image)
        whole, points = (
            ((origin + places) * reduction - first) * (extent / (last - first))
            for places in (self.table.boxes[rows].reshape(-1, 2, 2), self._points(rows))
        )
        cut = whole.clip(0, extent)
        keep = (cut[:, 1] - cut[:, 0]).prod(1) > least_visible * (whole[:, 1] - whole[:, 0]).prod(1)
        if points.shape[1] == 1:  # A lone point is in view or it is not.
            keep = ((points >= 0) & (points <= extent)).all((1, 2))
        if placement.flip:
            cut[:, :, 0] = extent[0] - cut[:, ::-1, 0]
            if points.size:
                points = points[:, self.mirror_order] * [-1, 1] + [extent[0], 0]
        boxes = (cut + place[0]).reshape(-1, 4)
        return resize(pixels, (int(extent[1]), int(extent[0]))), rows[keep], boxes[keep], (points + place[0])[keep]

    def _decode(self, image: int, scale: float) -> Tensor:
        if self.cache is not None:
            return self.cache[image]
        path = str(self.table.paths[image])
        if self._latest is None or self._latest[0] != (path, scale):  # The tiles of one file come in a row.
            self._latest = (path, scale), load_pixels(path, scale)
        return self._latest[1]
