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
from .boxes import box_scale, compare_boxes, to_centred
from .class_scores import ClassScores
from .predictions import Predictions

FORBIDDEN = 1e6  # The cost of a candidate on padding, and of one that is not finite.


@dataclass(frozen=True)
class Objects:
    """A batch's targets, end to end on the device."""

    boxes: Tensor  # [n, 4], in the frame of `Predictions.boxes`
    labels: Tensor  # [n]
    images: Tensor  # [n], the image that each belongs to
    counts: list[int]  # for each image

    @classmethod
    def pack(cls, targets: Sequence[Instances], sizes: Tensor) -> "Objects":
        counts = [len(target) for target in targets]
        boxes = send(torch.cat([target.boxes for target in targets]), sizes.device)
        labels = send(torch.cat([target.labels for target in targets]), sizes.device)
        images = send(torch.from_numpy(np.repeat(np.arange(len(counts)), counts)), sizes.device)
        return cls(to_centred(boxes) / box_scale(sizes)[images], labels, images, counts)


@dataclass(frozen=True)
class HungarianMatcher:
    scores: ClassScores
    class_weight: float
    l1_weight: float
    giou_weight: float

    def cost(self, predictions: Predictions, objects: Objects) -> Tensor:
        """[L, n, Q]: each object against the candidates of its own image."""
        probability = self.scores.probabilities(predictions.logits).mT[:, objects.images, objects.labels]
        candidates = predictions.boxes.permute(3, 0, 1, 2).contiguous().index_select(2, objects.images)
        l1, iou, giou = compare_boxes(candidates, objects.boxes.T.contiguous()[:, None, :, None])
        cost = (
            self.l1_weight * l1 - self.giou_weight * giou - self.class_weight * self.scores.affinity(probability, iou)
        )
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
                send(assign(part.view(cost.shape).numpy(), objects.counts, group.matches_per_object), cost.device)
                for part, cost, group in zip(flat, costs, groups, strict=True)
            ]


def assign(costs: np.ndarray, counts: list[int], matches_per_object: int) -> Tensor:
    """Solves each layer and image of costs [L, n, Q] by itself."""
    matches = []
    for layer, layer_costs in enumerate(costs):
        for first, last in pairwise([0, *accumulate(counts)]):
            table = layer_costs[first:last].repeat(matches_per_object, axis=0)
            rows, queries = linear_sum_assignment(table)
            found = np.stack([np.full_like(rows, layer), queries, first + rows // matches_per_object])
            matches.append(found[:, table[rows, queries] < FORBIDDEN])
    return torch.from_numpy(np.concatenate(matches, axis=1))
