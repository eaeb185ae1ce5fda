"""Carries out augmentation plans: pixels and boxes in, a batch out."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..util.errors import UserError
from ..util.structures import Batch, ImageBatch, Instances
from .augment import Colour, Placement, Plan
from .images import load_pixels, resize
from .table import AnnotationTable

FILL = (124, 116, 104)  # The colour that normalises to zero, like the world beyond an image's edge.
FILLER_SIZE = (64, 64)
RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
YIQ_TO_RGB = np.linalg.inv(RGB_TO_YIQ)


def recolour(pixels: Tensor, colour: Colour) -> Tensor:
    """[h, w, 3] bytes. All four jitters are linear in RGB, hue as a turn about the grey axis, so they take one pass."""
    cos, sin = (colour.saturation * f(colour.hue * math.tau) for f in (math.cos, math.sin))
    matrix = YIQ_TO_RGB @ np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]]) @ RGB_TO_YIQ
    grey = (pixels.numpy()[::8, ::8] @ RGB_TO_YIQ[0]).mean()
    gain, offset = colour.brightness * colour.contrast, colour.brightness * (1 - colour.contrast) * grey
    values = pixels.reshape(-1, 3).float() @ torch.from_numpy(gain * matrix.T).float()
    return values.add_(offset + 0.5).clamp_(0, 255).byte().view(pixels.shape)


class Renderer(Dataset[Batch]):
    """Indexed by a batch's plans. An image that cannot be decoded is left out, and named in the batch."""

    def __init__(self, table: AnnotationTable, cache_scales: np.ndarray | None = None) -> None:
        """With `cache_scales` [images], each image is decoded once and kept at that share of its size."""
        self.table, self.cache_scales = table, cache_scales
        self._cache: dict[str, Tensor] = {}
        self._latest: tuple[tuple[str, float], Tensor] | None = None

    def __getitem__(self, plans: list[Plan]) -> Batch:
        pictures, targets, images, problems = [], [], [], []
        for plan in plans:
            try:
                picture, target = self.render(plan)
            except UserError as error:
                problems.append(str(error))
                continue
            pictures.append(picture)
            targets.append(target)
            images.append(plan.placements[0].image)
        if not pictures:
            nothing = Instances(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64))
            blank = ImageBatch.of([torch.zeros(*FILLER_SIZE, 3, dtype=torch.uint8)])
            return Batch(blank, [nothing], [], [], filler=True, problems=problems)
        ids, sizes = self.table.ids[images].tolist(), [self.table.size(image) for image in images]
        return Batch(ImageBatch.of(pictures), targets, ids, sizes, problems=problems)

    def render(self, plan: Plan) -> tuple[Tensor, Instances]:
        """[h, w, 3] bytes, and the objects in those pixels."""
        pieces, boxes, labels = zip(*(self._cut(each, plan.least_visible) for each in plan.placements), strict=True)
        canvas = pieces[0]
        if canvas.shape[:2] != plan.size:
            canvas = torch.tensor(FILL * plan.size[1], dtype=torch.uint8).repeat(plan.size[0]).view(*plan.size, 3)
            for piece, placement in zip(pieces, plan.placements, strict=True):
                x1, y1, x2, y2 = placement.place
                canvas[y1:y2, x1:x2] = piece
        return canvas, Instances(
            torch.from_numpy(np.concatenate(boxes)).float(), torch.from_numpy(np.concatenate(labels))
        )

    def _cut(self, placement: Placement, least_visible: float) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """The placement's pixels, and its boxes on the canvas with their labels."""
        origin, whole_file = self.table.window(placement.image)
        source, place = (
            origin + np.reshape(placement.source, (2, 2)),
            np.reshape(placement.place, (2, 2)),
        )  # [corner, xy]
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

        boxes, labels = self.table.objects(placement.image)
        whole = ((origin + boxes.reshape(-1, 2, 2)) * reduction - first) * (extent / (last - first))
        cut = whole.clip(0, extent)
        keep = (cut[:, 1] - cut[:, 0]).prod(1) > least_visible * (whole[:, 1] - whole[:, 0]).prod(1)
        if placement.flip:
            cut[:, :, 0] = extent[0] - cut[:, ::-1, 0]
        return resize(pixels, (int(extent[1]), int(extent[0]))), (cut + place[0]).reshape(-1, 4)[keep], labels[keep]

    def _decode(self, image: int, scale: float) -> Tensor:
        path = str(self.table.paths[image])
        if self.cache_scales is not None:
            if path not in self._cache:
                scale = self.cache_scales[image]
                width, height = (math.ceil(side * scale) for side in self.table.window(image)[1])
                self._cache[path] = resize(load_pixels(path, scale), (height, width))
            return self._cache[path]
        if self._latest is None or self._latest[0] != (path, scale):  # The tiles of one file come in a row.
            self._latest = (path, scale), load_pixels(path, scale)
        return self._latest[1]
