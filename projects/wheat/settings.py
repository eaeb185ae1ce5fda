"""The settings of `wbdetr wheat pretrain`."""

from dataclasses import dataclass
from typing import ClassVar

from ...settings.baselines import EXTRACTOR_KIND
from ...settings.run import RunConfig, with_default
from ...settings.schema import architecture, setting


@dataclass(frozen=True)
class ClassifierConfig(RunConfig):
    KIND: ClassVar[str] = EXTRACTOR_KIND
    PATHS: ClassVar[tuple[str, ...]] = ("wheat", "others")

    epochs: int | None = with_default("epochs", 150)
    batch_size: int = with_default("batch_size", 16)
    effective_batch: int = with_default("effective_batch", 16)
    lr: float = with_default("lr", 1e-3)
    lr_drop: int = with_default("lr_drop", 10)
    min_lr: float = with_default("min_lr", 1e-6)
    clip_max_norm: float = with_default("clip_max_norm", 0.0)

    darknet_width: int = architecture(32, "channels of Darknet-53's first layer", low=1)
    image_size: int = setting(416, "side of the square that each photo is cropped and resized to", low=64)
    others: str = setting("", "a folder of photos of anything else")
    wheat: str = setting("", "a folder of photos of wheat")
