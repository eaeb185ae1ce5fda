"""The settings of `wbdetr segment train`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ...util.run_config import RunConfig, usual
from ...util.schema import setting

SAM_BASE = "facebook/sam-vit-base"


@dataclass(frozen=True)
class AdapterConfig(RunConfig):
    KIND: ClassVar[str] = "SAM adapter"
    PATHS: ClassVar[tuple[str, ...]] = ("data", "images")

    epochs: int | None = usual("epochs", 30)
    batch_size: int = usual("batch_size", 1)
    effective_batch: int = usual("effective_batch", 1)
    lr: float = usual("lr", 1e-3)
    clip_max_norm: float = usual("clip_max_norm", 1.0)
    schedule: Literal["step", "cosine", "linear"] = usual("schedule", "linear")
    warmup_steps: int = usual("warmup_steps", 5)
    eval_every: int | None = usual("eval_every", None)
    patience: int = usual("patience", 5)

    grad_checkpoint: bool = setting(False, "recompute the image encoder in the backward pass, to save memory")
    box_jitter: float = setting(0.05, "each side of a prompt moves by up to this share of the box", high=0.5)
    augment: bool = setting(True, "mirror, shrink and recolour the images; never with --targets decoder")
    val_share: float = setting(0.2, "share of the images held out if there is no val split; 0 trains on all", high=0.9)
    targets: Literal["encoder", "decoder", "both"] = setting("encoder", "whose query and value projections to adapt")
    rank: int = setting(8, "LoRA's rank", low=1, high=4096)
    base: str = setting(SAM_BASE, "SAM's name on the hub, or its folder")
    images: str = setting("", "folder of a COCO file's images, when they lie elsewhere")
    data: str = setting("", "a folder with images/ and masks/, or COCO JSON with polygons or RLE")
