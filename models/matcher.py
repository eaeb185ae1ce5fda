"""Hungarian matching of predictions to objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ..util.device import send
from ..util.structures import Instances
from .class_scores import ClassScores
from .elements import Element, Fit
from .predictions import Predictions

FORBIDDEN = 1e6  # The cost of a candidate on padding, and of one that is not finite.


@dataclass(frozen=True)
class Objects:
    """A batch's targets, end to end on the device."""

    shapes: Tensor  # [element's size, n], in input pixels
    frames: Tensor  # [2, n], the width and height of each one's image
    labels: Tensor  # [n]
    images: Tensor  # [n], the image that each belongs to
    counts: list[int]  # for each image

    @classmethod
    def pack(cls, targets: Sequence[Instances], sizes: Tensor, element: Element) -> "Objects":
        counts = [len(target) for target in targets]
        shapes = send(torch.cat([element.encode(target) for target in targets], dim=1), sizes.device)
        labels = send(torch.cat([target.labels for target in targets]), sizes.device)
        images = send(torch.from_numpy(np.repeat(np.arange(len(counts)), counts)), sizes.device)
        return cls(shapes, sizes.flip(1)[images].T.float(), labels, images, counts)


@dataclass(frozen=True)
class HungarianMatcher:
    element: Element
    scores: ClassScores
    class_weight: float
    l1_weight: float
    giou_weight: float

    def compare(self, candidates: Tensor, objects: Objects) -> Fit:
        """Each object with its own `candidates` [element's size, L, n, any number]."""
        return self.element.compare(candidates, objects.shapes[:, None, :, None], objects.frames[:, None, :, None])

    def cost(self, predictions: Predictions, objects: Objects) -> Tensor:
        """[L, n, Q]: each object against the candidates of its own image."""
        probability = self.scores.probabilities(predictions.logits).mT[:, objects.images, objects.labels]
        fit = self.compare(predictions.shapes.contiguous().index_select(2, objects.images), objects)
        cost = self.l1_weight * fit.distance + self.giou_weight * fit.mismatch
        cost -= self.class_weight * self.scores.affinity(probability, fit.quality)
        if predictions.valid is not None:
            cost = cost.masked_fill(~predictions.valid[objects.images], FORBIDDEN)
        return cost.nan_to_num(FORBIDDEN, FORBIDDEN, FORBIDDEN)

    @torch.no_grad()
    def __call__(self, groups: Sequence[Predictions], objects: Objects) -> list[Tensor]:
        """For each group, [3, matches]: the layer, query and object of every match."""
        with torch.profiler.record_function("matching"):
            costs = [self.cost(group, objects) for group in groups]
            # Every layer's costs cross to the host together: the step's one wait for the device.
            flat = torch.cat([cost.flatten() for cost in costs]).cpu().split([cost.numel() for cost in costs])
            return [
                send(assign(part.view(cost.shape).numpy(), objects.counts), cost.device)
                for part, cost in zip(flat, costs, strict=True)
            ]


def assign(costs: np.ndarray, counts: list[int]) -> Tensor:
    """Solves each layer and image of costs [L, n, Q] by itself."""
    matches = []
    for layer, layer_costs in enumerate(costs):
        for first, last in pairwise([0, *accumulate(counts)]):
            table = layer_costs[first:last]
            rows, queries = linear_sum_assignment(table)
            found = np.stack([np.full_like(rows, layer), queries, first + rows])
            matches.append(found[:, table[rows, queries] < FORBIDDEN])
    return torch.from_numpy(np.concatenate(matches, axis=1))
