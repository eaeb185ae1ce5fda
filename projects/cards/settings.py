"""The settings of `wbdetr cards train`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ...settings.data import MIXED
from ...settings.run import RunConfig, with_default
from ...settings.schema import architecture, chosen, setting

WITH_STN = chosen("stn", "projective", "affine")


@dataclass(frozen=True)
class ReaderConfig(RunConfig):
    KIND: ClassVar[str] = "card reader"
    PATHS: ClassVar[tuple[str, ...]] = ("data", "images", "mix")

    epochs: int | None = with_default("epochs", 15)
    batch_size: int = with_default("batch_size", 16)
    effective_batch: int = with_default("effective_batch", 16)
    lr: float = with_default("lr", 2e-3)
    weight_decay: float = with_default("weight_decay", 0.05)
    clip_max_norm: float = with_default("clip_max_norm", 5.0)
    schedule: Literal["step", "cosine", "linear"] = with_default("schedule", "linear")
    warmup_steps: int = with_default("warmup_steps", 100)
    eval_every: int | None = with_default("eval_every", None)

    corner_loss_coef: float = setting(10.0, "weight of the corners' L1 loss, where they are labelled", only=WITH_STN)
    stn_passes: int = architecture(3, "passes of the STN, each of which refines the last", low=1, high=8, only=WITH_STN)
    stn: Literal["projective", "affine", "none"] = architecture("projective", "the STN's transform")
    mix_share: float = setting(0.5, "share of the training photos that come from it", low=0.01, high=0.99, only=MIXED)
    mix: str = setting("", "a second dataset, such as generated photos, to mix into the training split")
    images: str = setting("", "folder of the photos, when they lie elsewhere")
    data: str = setting("", "COCO data whose objects have a `number`, and perhaps four corners as keypoints")

    def trains_grid_sample(self) -> bool:
        return self.stn != "none"
