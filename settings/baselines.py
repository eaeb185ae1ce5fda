"""The settings of the detectors with anchors."""

import re
from dataclasses import dataclass
from typing import Literal

from ..util.errors import UserError
from .schema import Condition, Section, architecture, setting

EXTRACTOR_KIND = "wheat classifier"  # Of the checkpoints that Wheatlo's extractor starts from.
PRETRAINED = Condition("a run with --pretrained", lambda config: bool(config.pretrained))
TWO_STAGES = Condition("a run with --first_stage", lambda config: config.first_stage > 0)


@dataclass(frozen=True)
class RetinaNetSettings(Section):
    """RetinaNet. For `--model retinanet`."""

    resnet_depth: Literal["18", "50"] = architecture("50", "its ResNet")
    hidden_dim: int = architecture(256, "width of the feature pyramid", low=1)
    anchor_size: float | None = architecture(None, "a typical object's side, in input pixels", low=1)
    pretrained: str = setting("", "the CNN's first weights: imagenet, a hub name or a file; none for random ones")
    lr_backbone: float = setting(1e-5, "peak learning rate of the CNN; 0 freezes it", only=PRETRAINED)


@dataclass(frozen=True)
class WheatloSettings(Section):
    """Wheatlo. For `--model wheatlo`."""

    darknet_width: int = architecture(32, "channels of Darknet-53's first layer", low=1)
    out_stride: int = architecture(32, "pixels between the detection layer's cells: 8, 16 or 32", low=1)
    anchors: str | None = architecture(None, "widths and heights in input pixels, as in 21x24,36x31; auto fits five")
    pretrained: str = setting("", "a run of `wbdetr wheat pretrain`, or a Darknet weights file")
    lr_backbone: float = setting(1e-5, "peak learning rate of the extractor; 0 freezes it", only=PRETRAINED)
    bbox_loss_coef: float = setting(5.0, "weight of the centre and size losses, after the first stage")
    class_loss_coef: float = setting(1.0, "weight of the object loss, after the first stage")
    eos_coef: float = setting(0.1, "weight of the no-object loss, after the first stage", low=1e-6)
    first_stage: float = setting(0.0, "share of the run that is a gentler first stage", high=1)
    first_stage_images: int = setting(1000, "that stage trains on the first this many images", low=1, only=TWO_STAGES)
    first_stage_augment: float = setting(0.5, "that stage's augment_chance", high=1, only=TWO_STAGES)

    def anchor_sides(self) -> list[tuple[float, float]]:
        """`anchors` as widths and heights."""
        words = re.findall(r"[^\sx,;'\[\]()]+", self.anchors or "")
        if len(words) % 2 or not all(re.fullmatch(r"[1-9]\d*(\.\d*)?", word) for word in words):
            raise UserError(f"anchors must be pairs of a width and a height, as in 21x24,36x31, not {self.anchors}.")
        return list(zip(map(float, words[::2]), map(float, words[1::2]), strict=True))
