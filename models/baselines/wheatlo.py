"""Wheatlo: YOLOv3 with one class and one detection layer, written for Kaggle's Global Wheat Detection.

Sizes are compared as logarithms of positive numbers, and objectness as logits, so no term can become NaN.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

from ...settings.baselines import EXTRACTOR_KIND, WheatloSettings
from ...settings.config import Config
from ...util.checkpoint import load_checkpoint, locate
from ...util.device import full_precision, send
from ...util.errors import UserError
from ...util.interface import Losses, TrainLoader
from ...util.structures import Instances
from ..boxes import MAX_LOG_GROWTH, to_centred, to_corners
from ..detector import DEFAULT_QUERIES, LoaderFactory
from .anchored import AnchorDetector, Candidates
from .darknet import Darknet53, Unit, unit_range
from .two_stages import TwoStages

PUBLISHED_ANCHORS = [(21.0, 24.0), (36.0, 31.0), (49.0, 34.0), (12.0, 23.0), (76.0, 40.0)]
STRIDES = (32, 16, 8)
IGNORED_IOU = 0.5  # A box that covers an object this well is not told that it is no object.
PRIOR_LOGIT = -4.6
FINE_TUNING_RATE = 1e-5
TERMS = ("loss_centre", "loss_size", "loss_object", "loss_no_object")


def build_wheatlo(config: Config, num_classes: int) -> "Wheatlo":
    if num_classes != 1:
        raise UserError(f"Wheatlo finds one class, and the data has {num_classes}. Choose one with --classes NAME.")
    settings = config.of(WheatloSettings)
    if settings.out_stride not in STRIDES:
        raise UserError(f"Wheatlo's out_stride must be 8, 16 or 32, not {settings.out_stride}.")
    model = Wheatlo(
        settings.darknet_width,
        settings.out_stride,
        anchors=settings.anchor_sides() or PUBLISHED_ANCHORS,
        queries=config.num_queries or DEFAULT_QUERIES,
        pretrained=bool(settings.pretrained),
        loss_weights=[settings.bbox_loss_coef, settings.bbox_loss_coef, settings.class_loss_coef, settings.eos_coef],
        first_stage=settings.first_stage,
    )
    model.freeze_extractor(trainable=settings.lr_backbone > 0)
    return model


def _five_units(inputs: int, width: int) -> nn.Sequential:
    """YOLOv3's block between the extractor and a detection layer."""
    pairs = ((Unit(width, 2 * width, 3), Unit(2 * width, width, 1)) for _ in range(2))
    return nn.Sequential(Unit(inputs, width, 1), *(unit for pair in pairs for unit in pair))


class Wheatlo(AnchorDetector):
    title = "Wheatlo"
    sides: Tensor  # [anchors, 2]

    def __init__(
        self,
        width: int,
        stride: int,
        anchors: Sequence[tuple[float, float]],
        queries: int,
        pretrained: bool,
        loss_weights: Sequence[float],
        first_stage: float,
    ) -> None:
        """The four terms weigh alike for the `first_stage` share of the run, and by `loss_weights` after it."""
        super().__init__(unit_range(), queries, pretrained)
        self.stride, self.loss_weights, self.first_stage, self.progress = stride, loss_weights, first_stage, 1.0
        self.register_buffer("sides", torch.tensor(anchors), persistent=False)
        self.darknet = Darknet53(width)
        coarsest, *finer = self.darknet.widths[::-1][: STRIDES.index(stride) + 1]
        self.first_block = _five_units(coarsest, coarsest // 2)
        self.narrowings = nn.ModuleList(Unit(each, each // 2, 1) for each in finer)
        self.blocks = nn.ModuleList(_five_units(each + each // 2, each // 2) for each in finer)
        last = min([coarsest, *finer])
        outputs, biases = nn.Conv2d(last, 5 * len(anchors), 1), torch.tensor([0, 0, 0, 0, PRIOR_LOGIT])
        nn.init.xavier_uniform_(outputs.weight)
        outputs.bias = nn.Parameter(biases.repeat(len(anchors)))
        self.detect = nn.Sequential(Unit(last // 2, last, 3), outputs)

    @property
    def extractor(self) -> nn.Module:
        return self.darknet

    def load_pretrained(self, source: str) -> None:
        """From a run of `wbdetr wheat pretrain`, or a Darknet weights file."""
        path = locate(source)
        if not path.is_file():
            raise UserError(f"--pretrained {source} is neither a run of `wbdetr wheat pretrain` nor a Darknet file.")
        if path.suffix not in (".pth", ".safetensors"):
            return self.darknet.load_darknet_file(Path(path))
        checkpoint = load_checkpoint(path, EXTRACTOR_KIND)
        if (width := checkpoint.config["darknet_width"]) != self.darknet.widths[0] // 2:
            raise UserError(f"{path} was trained with --darknet_width {width}. Give the same here.")
        weights = {name: each for name, each in checkpoint.model.items() if name.startswith("darknet.")}
        self.load_state_dict(weights, strict=False)

    def train_loader(self, config: Config, make_loader: LoaderFactory) -> TrainLoader:
        if not self.first_stage:
            return make_loader(config, None)
        settings = config.of(WheatloSettings)
        gentle = Config.selected(config.values() | {"augment_chance": settings.first_stage_augment})
        return TwoStages(make_loader(gentle, settings.first_stage_images), make_loader(config, None), self.first_stage)

    def warning_from_scratch(self, config: Config, steps: float) -> str:
        if self.pretrained or config.lr > FINE_TUNING_RATE:
            return ""
        return "This rate is for a trained extractor. Give one as --pretrained, or use --cfg wheatlo_scratch."

    def begin_step(self, step: int, progress: float = 0.0) -> None:
        self.progress = progress

    def predict_anchors(self, planes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        coarsest, *finer = self.darknet(planes)[::-1]
        x = self.first_block(coarsest)
        for narrow, block, features in zip(self.narrowings, self.blocks, finer, strict=False):
            x = block(torch.cat([F.interpolate(narrow(x), features.shape[2:]).to(features.dtype), features], dim=1))
        outputs = self.detect(x).permute(0, 2, 3, 1).reshape(len(x), -1, 5)  # Row by row, then anchor by anchor.
        cells = torch.cartesian_prod(*(torch.arange(count, device=x.device) for count in x.shape[2:])).flip(1)
        corners = (cells * self.stride).repeat_interleave(len(self.sides), dim=0)
        return outputs[..., :4], outputs[..., 4:], torch.cat([corners, self.sides.repeat(len(cells), 1)], dim=1)

    def boxes(self, changes: Tensor, anchors: Tensor) -> Tensor:
        centres = anchors[:, :2] + self.stride * changes[:, :2].sigmoid()
        return torch.cat([centres, anchors[:, 2:] * changes[:, 2:].clamp(max=MAX_LOG_GROWTH).exp()], dim=1)

    def loss(self, raw: Candidates, targets: Sequence[Instances], totals: Sequence[float] | None = None) -> Losses:
        """Each term is a sum over an image's anchors, and a mean over the images."""
        (images,) = totals or self.count(targets)
        with full_precision(raw.input_sizes):
            terms = torch.stack([self._terms(raw, image, target) for image, target in enumerate(targets)]).sum(0)
        weights = [1.0] * len(TERMS) if self.progress < self.first_stage else self.loss_weights
        losses = Losses()
        for name, term, weight in zip(TERMS, terms / max(images, 1), weights, strict=True):
            losses[name], losses.notes[f"{name}_unscaled"] = weight * term, term.detach()
        return losses

    def _terms(self, raw: Candidates, image: int, target: Instances) -> Tensor:
        changes, logits, anchors = raw.changes[image], raw.logits[image, :, 0], raw.anchors[image]
        corners = send(target.boxes, logits.device)
        centres, sides = to_centred(corners).split(2, dim=1)
        sides = sides.clamp(min=1)
        # An object belongs to the cell of its centre, and there to the anchor most like it in shape.
        likeness = box_iou(F.pad(sides, (2, 0)), F.pad(self.sides, (2, 0)))  # As boxes with one corner in common.
        last_cell = anchors[:, :2].amax(0) // self.stride
        column, row = torch.minimum(centres // self.stride, last_cell).long().T
        owners = (row * (last_cell[0].long() + 1) + column) * len(self.sides) + likeness.argmax(1)

        centre = (changes[owners, :2].sigmoid() - (centres - anchors[owners, :2]) / self.stride).square().sum()
        size = (changes[owners, 2:] - (sides / anchors[owners, 2:]).log()).square().sum()
        covers = (box_iou(to_corners(self.boxes(changes.detach(), anchors)), corners) > IGNORED_IOU).any(1)
        empty = (raw.valid[image] & ~covers).index_fill(0, owners, False)
        return torch.stack([centre, size, F.softplus(-logits[owners]).sum(), (F.softplus(logits) * empty).sum()])
