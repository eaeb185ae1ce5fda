"""The settings of `wbdetr wheat pretrain`."""

from dataclasses import dataclass
from typing import ClassVar

from ...util.run_config import RunConfig, usual
from ...util.schema import setting


@dataclass(frozen=True)
class ClassifierConfig(RunConfig):
    KIND: ClassVar[str] = "wheat classifier"
    PATHS: ClassVar[tuple[str, ...]] = ("wheat", "others")

    epochs: int | None = usual("epochs", 150)
    batch_size: int = usual("batch_size", 16)
    effective_batch: int = usual("effective_batch", 16)
    lr: float = usual("lr", 1e-3)
    lr_drop: int = usual("lr_drop", 10)
    min_lr: float = usual("min_lr", 1e-6)
    clip_max_norm: float = usual("clip_max_norm", 0.0)

    darknet_width: int = setting(32, "channels of Darknet-53's first layer", low=1)
    image_size: int = setting(416, "side of the square that each photo is cropped and resized to", low=64)
    others: str = setting("", "a folder of photos of anything else")
    wheat: str = setting("", "a folder of photos of wheat")
