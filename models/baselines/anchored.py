"""What detectors with anchors share: a CNN scores fixed boxes, and non-maximum suppression thins them out."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import batched_nms, nms

from ...util.device import full_precision
from ...util.interface import Role
from ...util.structures import ImageBatch, Instances, Size
from ..boxes import box_scale, to_corners
from ..detector import Detector
from ..tokeniser import Normalise

NMS_IOU = 0.5
SAME_OBJECT_IOU = 0.7  # Across classes. Higher, because a rider and a horse overlap.
LEAST_SCORE = 0.005
CANDIDATES_PER_DETECTION = 10
ONE_COLUMN_PIXELS = 64  # The coarsest grid that is halved again.


@dataclass(frozen=True)
class Candidates:
    changes: Tensor  # [B, A, 4], what the model would do to each anchor
    logits: Tensor  # [B, A, classes]
    anchors: Tensor  # [B, A, 4], in input pixels: the top-left corner of the anchor's cell, then its width and height
    valid: Tensor  # [B, A], false where the cell is padding
    input_sizes: Tensor  # [B, 2]


class AnchorDetector(Detector):
    """A subclass has an `extractor`. Where that is pretrained, it has its own rate and its BatchNorm is left alone."""

    def __init__(self, normalise: Normalise, queries: int, pretrained: bool) -> None:
        super().__init__()
        self.normalise, self.queries, self.pretrained = normalise, queries, pretrained

    @property
    @abstractmethod
    def extractor(self) -> nn.Module: ...

    @abstractmethod
    def predict_anchors(self, planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From normalised images [B, 3, H, W] to changes, logits, and anchors [A, 4]."""

    @abstractmethod
    def boxes(self, changes: Tensor, anchors: Tensor) -> Tensor:
        """[n, 4], centre and size in input pixels."""

    def freeze_extractor(self, trainable: bool) -> None:
        """Freezes a pretrained extractor's BatchNorm, or all of it. The last step of a subclass's constructor."""
        self.to(memory_format=torch.channels_last)
        for module in self.extractor.modules() if self.pretrained else ():
            if not trainable or isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.extractor.train(mode and not self.pretrained)
        return self

    def role_of(self, name: str) -> Role:
        parameter = self.get_parameter(name)
        return "backbone" if self.pretrained and any(parameter is p for p in self.extractor.parameters()) else "other"

    def forward(self, images: ImageBatch) -> Candidates:
        planes = self.normalise(images).pixels.permute(0, 3, 1, 2)
        # Convolutions carry padding into the image. Training can bear that; a result must not depend on its batch.
        if images.padded and not self.training:
            alone = [self._candidates(planes[i : i + 1, :, :h, :w]) for i, (h, w) in enumerate(images.sizes.tolist())]
            changes, logits, anchors = (
                pad_sequence([each[part][0] for each in alone], batch_first=True) for part in range(3)
            )
        else:
            changes, logits, anchors = self._candidates(planes)
        valid = (anchors[..., :2] < images.sizes.flip(1)[:, None]).all(-1) & (anchors[..., 2] > 0)
        return Candidates(changes, logits, anchors, valid, images.sizes)

    def _candidates(self, planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # On a CPU, torch's bf16 gradient of a strided convolution over a single column is unwritten memory.
        risky = self.training and planes.is_cpu and planes.shape[3] <= ONE_COLUMN_PIXELS
        with full_precision(planes) if risky else nullcontext():
            changes, logits, anchors = self.predict_anchors(planes)
        return changes.float(), logits.float(), anchors.expand(len(planes), -1, -1)

    def decode(self, raw: Candidates, original_sizes: Sequence[Size]) -> list[Instances]:
        return [found.best_classes() for found in self.decode_for_scoring(raw, original_sizes)]

    def decode_for_scoring(self, raw: Candidates, original_sizes: Sequence[Size]) -> list[Instances]:
        """NMS within each class, as COCO's protocol has it. A box that a better one repeats is a runner-up."""
        all_scores, classes = (raw.logits.detach().sigmoid() * raw.valid[..., None]).flatten(1), raw.logits.shape[-1]
        best = all_scores.topk(min(CANDIDATES_PER_DETECTION * self.queries, all_scores.shape[1]))
        found = []
        for image, (places, size) in enumerate(zip(best.indices.sort().values, original_sizes, strict=True)):
            scores = all_scores[image, places]  # In the anchors' order, which then settles ties.
            scores, places = scores[scores >= LEAST_SCORE], places[scores >= LEAST_SCORE]
            boxes = self.boxes(raw.changes[image, places // classes].detach(), raw.anchors[image, places // classes])
            boxes = (to_corners(boxes) / box_scale(raw.input_sizes[image])).clamp(0, 1).cpu() * box_scale(
                torch.tensor(size)
            )
            labels, scores = (places % classes).cpu(), scores.cpu()
            order = batched_nms(boxes, scores, labels, NMS_IOU)[: self.queries]
            runner_up = torch.ones(len(order), dtype=torch.bool)
            runner_up[nms(boxes[order], scores[order], SAME_OBJECT_IOU)] = False
            found.append(replace(Instances(boxes, labels, scores)[order], runner_up=runner_up))
        return found
