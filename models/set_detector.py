"""What WB-DETR and DETR share once the network has run: the set loss, and reading detections from the queries."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..settings.config import Config
from ..util.device import full_precision
from ..util.interface import Losses, Role
from ..util.structures import Instances, Size
from .boxes import box_scale, to_corners
from .class_scores import Selection
from .detector import Detector
from .loss import SetLoss
from .predictions import RawOutput
from .transformer import Decoder

SMALLEST_HIDDEN_SIDE = 16
STEPS_FOR_DETR_DECODER = 50_000  # From scratch. The paper's recipe takes 1.8 million.


class SetDetector(Detector):
    """A subclass's `forward` ends in its `decoder`, and gives a `RawOutput`."""

    class_head = ("decoder.class_head", 1)
    decoder: nn.Module

    def __init__(self, title: str, set_loss: SetLoss, queries: int) -> None:
        super().__init__()
        self.title, self.set_loss, self.queries = title, set_loss, queries

    def count(self, targets: Sequence[Instances]) -> list[float]:
        """Images, and the objects that can be matched."""
        return [len(targets), sum(min(len(target), self.queries) for target in targets)]

    def loss(self, raw: RawOutput, targets: Sequence[Instances], totals: Sequence[float] | None = None) -> Losses:
        images, objects = totals or self.count(targets)
        with full_precision(raw.input_sizes):
            return self.set_loss(raw, targets, max(images, 1), objects)

    def select(self, raw: RawOutput) -> Selection:
        """Each query under its best class, best first."""
        return self.set_loss.matcher.scores.select(raw.layers.logits[-1])

    def detections(self, raw: RawOutput, selection: Selection | None = None) -> list[Tensor]:
        """Best first: xyxy boxes [B, n, 4], scores and labels [B, n], and points [B, n, P, 2] if the element has them.

        Places are fractions of each image. Boxes are clipped to it, and points are not.
        """
        element, scale = self.set_loss.matcher.element, box_scale(raw.input_sizes)[:, None]
        scores, labels, queries = selection or self.select(raw)
        shapes = raw.layers.shapes[:, -1].gather(2, queries.expand(element.size, -1, -1))
        found = [(to_corners(element.extent(shapes).movedim(0, -1)) / scale).clamp(0, 1), scores, labels]
        if (points := element.points(shapes)) is not None:
            found.append(points.movedim(0, -1).unflatten(-1, (-1, 2)) / scale[..., None, :2])
        return found

    def decode(self, raw: RawOutput, original_sizes: Sequence[Size]) -> list[Instances]:
        return to_instances(self.detections(raw), original_sizes)

    def decode_for_scoring(self, raw: RawOutput, original_sizes: Sequence[Size]) -> list[Instances]:
        """Where classes do not compete, COCO's protocol also counts a query's other likely classes."""
        best, others = self.select(raw), self.set_loss.matcher.scores.runners_up(raw.layers.logits[-1])
        if others is None:
            return self.decode(raw, original_sizes)
        joined = [torch.cat(pair, dim=1) for pair in zip(best, others, strict=True)]
        order = joined[0].argsort(dim=1, descending=True, stable=True)
        selection = Selection(*(column.gather(1, order) for column in joined))
        return to_instances(self.detections(raw, selection), original_sizes, runner_up=order >= best.scores.shape[1])

    def role_of(self, name: str) -> Role:
        if name.startswith(self.class_head[0]):
            return "classes"
        owner, _, kind = name.rpartition(".")
        module = self.get_submodule(owner)
        is_matrix = isinstance(module, nn.Linear) and kind == "weight" and "_head." not in name
        return "hidden" if is_matrix and min(self.get_parameter(name).shape) >= SMALLEST_HIDDEN_SIDE else "other"

    def warning_from_scratch(self, config: Config, steps: float) -> str:
        if not isinstance(self.decoder, Decoder) or steps >= STEPS_FOR_DETR_DECODER:
            return ""
        return (
            f"This run has at most {steps:,.0f} steps. From scratch, the paper's recipe needs hundreds of thousands "
            "before AP leaves 0. For a small dataset or a short run, use --cfg accurate or --cfg quick."
        )


def to_instances(
    detections: Sequence[Tensor], original_sizes: Sequence[Size], runner_up: Tensor | None = None
) -> list[Instances]:
    """From what `SetDetector.detections` gives to each original image's pixels, on the host."""
    boxes, scores, labels, *points = (values.detach().cpu() for values in detections)
    scale = box_scale(torch.tensor(original_sizes))[:, None]
    columns = {"boxes": boxes * scale, "labels": labels, "scores": scores}
    if points:
        columns["points"] = points[0] * scale[..., None, :2]
    if runner_up is not None:
        columns["runner_up"] = runner_up.cpu()
    return [
        Instances(**{name: column[image] for name, column in columns.items()})[scores[image] > 0]
        for image in range(len(scores))
    ]
