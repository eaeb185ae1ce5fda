"""The settings of `wbdetr cards train`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ...util.run_config import RunConfig, usual
from ...util.schema import setting


@dataclass(frozen=True)
class ReaderConfig(RunConfig):
    KIND: ClassVar[str] = "card reader"
    PATHS: ClassVar[tuple[str, ...]] = ("data", "images", "mix")

    epochs: int | None = usual("epochs", 15)
    batch_size: int = usual("batch_size", 16)
    effective_batch: int = usual("effective_batch", 16)
    lr: float = usual("lr", 2e-3)
    weight_decay: float = usual("weight_decay", 0.05)
    clip_max_norm: float = usual("clip_max_norm", 5.0)
    schedule: Literal["step", "cosine", "linear"] = usual("schedule", "linear")
    warmup_steps: int = usual("warmup_steps", 100)
    eval_every: int | None = usual("eval_every", None)

    corner_loss_coef: float = setting(10.0, "weight of the corners' L1 loss, where they are labelled")
    stn_passes: int = setting(3, "times that the STN looks again at its own result", low=1, high=8)
    stn: Literal["projective", "affine", "none"] = setting("projective", "the STN's transform")
    mix_share: float = setting(0.5, "share of the training photos that come from it", low=0.01, high=0.99)
    mix: str = setting("", "a second dataset, such as generated photos, to mix into the training split")
    images: str = setting("", "folder of the photos, when they lie elsewhere")
    data: str = setting("", "COCO data whose objects have a `number`, and perhaps four corners as keypoints")
