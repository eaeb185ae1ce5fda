"""An encoder, a decoder and the set loss. WB-DETR and DETR-R50 differ only in the encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..util.device import full_precision
from ..util.seam import Losses, Role
from ..util.structures import ImageBatch, Instances, Size
from .attention import PerformerAttention
from .boxes import box_scale, to_corners
from .cuda_graphs import Recordings
from .detector import Detector
from .encoder import Encoder, EncoderLayer
from .layers import Linear
from .loss import SetLoss
from .normalise import Normalise
from .predictions import RawOutput

SMALLEST_HIDDEN_SIDE = 16


class Detr(Detector):
    class_head = ("decoder.class_head", 1)

    def __init__(
        self,
        title: str,
        encoder: Encoder,
        decoder: nn.Module,
        set_loss: SetLoss,
        queries: int,
        redraw_every: int,
        seed: int,
    ) -> None:
        super().__init__()
        self.normalise = Normalise()
        self.encoder, self.decoder, self.set_loss = encoder, decoder, set_loss
        self.title, self.queries, self.redraw_every, self.seed = title, queries, redraw_every, seed
        self.recordings: Recordings | None = None

    def forward(self, images: ImageBatch) -> RawOutput:
        if self.recordings and self.recordings.can_replay(self, images):
            return self.recordings.replay(self, images)
        images = self.normalise(images)
        return self.decoder(self.encoder(images), images)

    def load_pretrained(self, source: str) -> None:
        getattr(self.encoder.stem, "load_pretrained", super().load_pretrained)(source)

    def compile_encoder(self) -> None:
        """Layer by layer, so that layers of one kind share their code, and for images of any size.

        On a CPU only the Performer's chain of elementwise steps gains. The rest would lose its cache-sized pieces.
        """
        on_cpu = next(self.parameters()).device.type == "cpu"
        for module in self.encoder.modules():
            if on_cpu and isinstance(module, PerformerAttention):
                module.attend = torch.compile(module.attend, dynamic=True)  # type: ignore[method-assign]
            elif not on_cpu and isinstance(module, EncoderLayer):
                module.compile(dynamic=True)

    def count(self, targets: Sequence[Instances]) -> list[float]:
        """Images, and the objects that can be matched."""
        return [len(targets), sum(min(len(target), self.queries) for target in targets)]

    def loss(self, raw: RawOutput, targets: Sequence[Instances], totals: Sequence[float] | None = None) -> Losses:
        images, objects = totals or self.count(targets)
        with full_precision(raw.sizes):
            return self.set_loss(raw, targets, max(images, 1), objects)

    def detections(self, raw: RawOutput) -> list[Tensor]:
        """Best first: xyxy boxes [B, n, 4], scores and labels [B, n], and points [B, n, P, 2] if the element has them.

        Places are fractions of each image. Boxes are clipped to it, and points are not.
        """
        element, scale = self.set_loss.matcher.element, box_scale(raw.sizes)[:, None]
        scores, labels, queries = self.set_loss.matcher.scores.select(raw.layers.logits[-1])
        shapes = raw.layers.shapes[:, -1].gather(2, queries.expand(element.size, -1, -1))
        found = [(to_corners(element.extent(shapes).movedim(0, -1)) / scale).clamp(0, 1), scores, labels]
        if (points := element.points(shapes)) is not None:
            found.append(points.movedim(0, -1).unflatten(-1, (-1, 2)) / scale[..., None, :2])
        return found

    def decode(self, raw: RawOutput, sizes: Sequence[Size]) -> list[Instances]:
        boxes, scores, labels, *points = (values.detach().cpu() for values in self.detections(raw))
        scale = box_scale(torch.tensor(sizes))[:, None]
        columns = (boxes * scale, labels, scores, *(each * scale[..., None, :2] for each in points))
        return [Instances(*image)[image[2] > 0] for image in zip(*columns, strict=True)]

    def begin_step(self, step: int, progress: float = 0.0) -> None:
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
