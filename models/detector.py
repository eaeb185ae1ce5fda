"""The detector: an encoder, a decoder and the set loss. WB-DETR and DETR-R50 differ only in the encoder's parts."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ..util.device import full_precision
from ..util.seam import Losses, Role, Trainable
from ..util.structures import ImageBatch, Instances, Size
from .attention import PerformerAttention
from .boxes import box_scale, to_corners
from .encoder import Encoder, EncoderLayer
from .layers import Linear
from .loss import SetLoss
from .normalise import Normalise
from .predictions import RawOutput

SMALLEST_HIDDEN_SIDE = 16


class Detector(Trainable):
    def __init__(
        self, encoder: Encoder, decoder: nn.Module, set_loss: SetLoss, queries: int, redraw_every: int, seed: int
    ) -> None:
        super().__init__()
        self.normalise = Normalise()
        self.encoder, self.decoder, self.set_loss = encoder, decoder, set_loss
        self.queries, self.redraw_every, self.seed = queries, redraw_every, seed

    def forward(self, images: ImageBatch) -> RawOutput:
        images = self.normalise(images)
        return self.decoder(self.encoder(images), images)

    def frozen(self, dtype: torch.dtype) -> Self:
        """For inference only. Casts the matrices now, which autocast would do again on every call."""
        for module in self.modules():
            if isinstance(module, Linear | nn.Conv2d):
                module.to(dtype)
        return self.eval().requires_grad_(False)

    def compile_encoder(self) -> None:
        """Layer by layer, so that layers of one kind share their code, and for images of any size."""
        for module in self.encoder.modules():
            if isinstance(module, EncoderLayer):
                module.compile(dynamic=True)

    def count(self, targets: Sequence[Instances]) -> list[float]:
        """Images, and the objects that can be matched."""
        return [len(targets), sum(min(len(target), self.queries) for target in targets)]

    def loss(self, raw: RawOutput, targets: Sequence[Instances], totals: Sequence[float] | None = None) -> Losses:
        """`targets` are in the pixels of the input images."""
        images, objects = totals or self.count(targets)
        with full_precision(raw.sizes):
            return self.set_loss(raw, targets, max(images, 1), objects)

    def detections(self, raw: RawOutput) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes [B, n, 4], xyxy as fractions of each image and clipped to it, scores and labels [B, n]; best first."""
        scores, labels, queries = self.set_loss.matcher.scores.select(raw.layers.logits[-1])
        boxes = raw.layers.boxes[-1].gather(1, queries[..., None].expand(-1, -1, 4))
        return to_corners(boxes).clamp(0, 1), scores, labels

    def decode(self, raw: RawOutput, sizes: Sequence[Size]) -> list[Instances]:
        boxes, scores, labels = (values.detach().cpu() for values in self.detections(raw))
        boxes = boxes * box_scale(torch.tensor(sizes))[:, None]
        return [Instances(b, c, s)[s > 0] for b, c, s in zip(boxes, labels, scores, strict=True)]

    def begin_step(self, step: int) -> None:
        if self.redraw_every and step and step % self.redraw_every == 0:
            generator = torch.Generator().manual_seed(self.seed + step)
            for module in self.modules():
                if isinstance(module, PerformerAttention):
                    module.redraw(generator)

    def role_of(self, name: str) -> Role:
        owner, _, kind = name.rpartition(".")
        if owner.startswith("encoder.stem.resnet"):
            return "backbone"
        module = self.get_submodule(owner)
        is_matrix = isinstance(module, Linear) and kind == "weight" and min(module.weight.shape) >= SMALLEST_HIDDEN_SIDE
        return "hidden" if is_matrix else "other"
