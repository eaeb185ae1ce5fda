"""The settings of `wbdetr segment train`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ...settings.run import RunConfig, with_default
from ...settings.schema import architecture, chosen, setting

SAM_BASE = "facebook/sam-vit-base"
ENCODER_ADAPTED = chosen("targets", "encoder", "both")


@dataclass(frozen=True)
class AdapterConfig(RunConfig):
    KIND: ClassVar[str] = "SAM adapter"
    PATHS: ClassVar[tuple[str, ...]] = ("data", "images")

    epochs: int | None = with_default("epochs", 30)
    batch_size: int = with_default("batch_size", 1)
    effective_batch: int = with_default("effective_batch", 1)
    lr: float = with_default("lr", 1e-3)
    clip_max_norm: float = with_default("clip_max_norm", 1.0)
    schedule: Literal["step", "cosine", "linear"] = with_default("schedule", "linear")
    warmup_steps: int = with_default("warmup_steps", 5)
    eval_every: int | None = with_default("eval_every", None)
    patience: int = with_default("patience", 5)

    grad_checkpoint: bool = setting(False, "recompute the image encoder in the backward pass", only=ENCODER_ADAPTED)
    box_jitter: float = setting(0.05, "each side of a prompt moves by up to this share of the box", high=0.5)
    augment: bool = setting(True, "mirror, shrink and recolour the images", only=ENCODER_ADAPTED)
    val_share: float = setting(0.2, "share of the images held out if there is no val split; 0 trains on all", high=0.9)
    targets: Literal["encoder", "decoder", "both"] = architecture(
        "encoder", "whose query and value projections to adapt"
    )
    rank: int = architecture(8, "LoRA's rank", low=1, high=4096)
    base: str = architecture(SAM_BASE, "SAM's name on the hub, or its folder")
    images: str = setting("", "folder of a COCO file's images, when they lie elsewhere")
    data: str = setting("", "a folder with images/ and masks/, or COCO JSON with polygons or RLE")
