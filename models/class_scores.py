"""What class logits mean. Each decoder has its own reading, with its matching cost, loss and decoding."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

Index = tuple[Tensor, Tensor, Tensor]  # The layer, image and query of each match.


class ClassScores(Protocol):
    def probabilities(self, logits: Tensor) -> Tensor:
        """[..., classes], of the real classes only."""

    def is_object(self, logits: Tensor) -> Tensor:
        """[...], true where a candidate is more likely an object than not."""

    def affinity(self, probability: Tensor, iou: Tensor) -> Tensor:
        """How well a candidate suits an object, given its probability for that class. Matching maximises it."""

    def loss(
        self, logits: Tensor, matched: Index, labels: Tensor, iou: Tensor, images: float, objects: float
    ) -> Tensor:
        """[L], from logits [L, B, Q, ·] and each match's label and IoU. The counts are those of the whole step."""

    def select(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scores, labels and query numbers [B, Q] of the detections, best first, from logits [B, Q, ·]."""


@dataclass(frozen=True)
class SoftmaxScores:
    """DETR's: a softmax over the classes and "no object", which is last and weighs less in the loss."""

    no_object_weight: float

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)[..., :-1]

    def is_object(self, logits: Tensor) -> Tensor:
        return logits[..., :-1].amax(-1) > logits[..., -1]

    def affinity(self, probability: Tensor, iou: Tensor) -> Tensor:
        return probability

    def loss(
        self, logits: Tensor, matched: Index, labels: Tensor, iou: Tensor, images: float, objects: float
    ) -> Tensor:
        no_object = logits.shape[-1] - 1
        wanted = labels.new_full(logits.shape[:3], no_object).index_put_(matched, labels)
        surprise = -logits.log_softmax(-1).gather(-1, wanted[..., None])[..., 0]
        weights = torch.where(wanted == no_object, self.no_object_weight, 1.0)
        weight_sum = objects + (images * logits.shape[2] - objects) * self.no_object_weight
        return (weights * surprise).sum((1, 2)) / weight_sum

    def select(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, labels = self.probabilities(logits).max(-1)
        scores, queries = scores.topk(logits.shape[1])
        return scores, labels.gather(1, queries), queries


class QualityScores:
    """A sigmoid for each class, trained towards the IoU of the box, so that a score also says how well it fits."""

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def is_object(self, logits: Tensor) -> Tensor:
        return logits.amax(-1) > 0

    def affinity(self, probability: Tensor, iou: Tensor) -> Tensor:
        return probability.sqrt() * iou

    def loss(
        self, logits: Tensor, matched: Index, labels: Tensor, iou: Tensor, images: float, objects: float
    ) -> Tensor:
        """DEIM's matchability-aware loss: a focal loss on the background, and plain cross-entropy on the matches."""
        place = (*matched, labels)
        wanted = torch.zeros_like(logits).index_put_(place, iou)
        weights = logits.detach().sigmoid().square().index_put_(place, torch.ones_like(iou))
        losses = F.binary_cross_entropy_with_logits(logits, wanted, weights, reduction="none")
        return losses.sum((1, 2, 3)) / max(objects, 1)

    def select(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, queries, classes = logits.shape
        best, places = logits.flatten(1).topk(min(queries * classes, max(queries, 100)))
        return best.sigmoid(), places % classes, places // classes
