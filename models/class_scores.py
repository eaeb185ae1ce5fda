"""What class logits mean. Each decoder has its own reading, with its matching cost, loss and decoding."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Index = tuple[Tensor, Tensor, Tensor]  # The layer, image and query of each match.
MOST_RUNNERS_UP = 100


class Selection(NamedTuple):
    """Each is [B, n], best first."""

    scores: Tensor
    labels: Tensor
    queries: Tensor


class ClassScores(ABC):
    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """[..., classes], of the real classes only."""

    @abstractmethod
    def is_object(self, logits: Tensor) -> Tensor:
        """[...], true where a candidate is more likely an object than not."""

    @abstractmethod
    def affinity(self, probability: Tensor, iou: Tensor) -> Tensor:
        """How well a candidate suits an object, given its probability for that class. Matching maximises it."""

    @abstractmethod
    def loss(
        self, logits: Tensor, matched: Index, labels: Tensor, iou: Tensor, images: float, objects: float
    ) -> Tensor:
        """[L], from logits [L, B, Q, ·] and each match's label and IoU. The counts are those of the whole step."""

    def select(self, logits: Tensor) -> Selection:
        """Each query under its best class, from logits [B, Q, ·]."""
        scores, labels = self.probabilities(logits).max(-1)
        scores, queries = scores.topk(logits.shape[1])
        return Selection(scores, labels.gather(1, queries), queries)

    def runners_up(self, logits: Tensor) -> Selection | None:
        """The likeliest pairs of a query and a class that is not its best, where the classes do not compete."""
        return None


@dataclass(frozen=True)
class SoftmaxScores(ClassScores):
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
        negative_log_likelihood = -logits.log_softmax(-1).gather(-1, wanted[..., None])[..., 0]
        weights = torch.where(wanted == no_object, self.no_object_weight, 1.0)
        weight_sum = objects + (images * logits.shape[2] - objects) * self.no_object_weight
        return (weights * negative_log_likelihood).sum((1, 2)) / weight_sum


class QualityScores(ClassScores):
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

    def runners_up(self, logits: Tensor) -> Selection:
        _, queries, classes = logits.shape
        probabilities = self.probabilities(logits)
        others = probabilities.scatter(-1, probabilities.argmax(-1, keepdim=True), 0).flatten(1)
        scores, places = others.topk(min(MOST_RUNNERS_UP, queries * (classes - 1)))
        return Selection(scores, places % classes, places // classes)
