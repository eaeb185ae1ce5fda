"""The settings that the data pipeline reads, whichever detector it feeds."""

from dataclasses import dataclass
from typing import Literal

from .schema import Condition, Section, chosen, setting

SMALLEST_TILE = 32
MIXED = Condition("a run with --mix", lambda config: bool(config.mix))
AUGMENTED, MOSAIC = chosen("augment", "detr", "mosaic"), chosen("augment", "mosaic")


@dataclass(frozen=True)
class Data(Section):
    """Data."""

    coco_path: str = setting("data/coco", "dataset folder or annotation file")
    images: str = setting("", "folder of the images, when they lie elsewhere")
    classes: str = setting("", "use only these classes: their names, with commas between")
    mix: str = setting("", "a second dataset, such as generated images, to mix into the training split")
    mix_share: float = setting(0.5, "share of the training images that come from it", low=0.01, high=0.99, only=MIXED)
    dataset_file: Literal["coco"] = setting("coco", "DETR's flag; the format is recognised from the folder")


@dataclass(frozen=True)
class InputSize(Section):
    """Input size. A checkpoint keeps its own unless a flag says otherwise."""

    image_size: int | None = setting(800, "short side of an image in evaluation, and the largest in training", low=8)
    max_size: int | None = setting(1333, "limit on the long side", low=8)
    tile: int = setting(0, "cut large images into overlapping tiles of this many pixels; 0 for none")


@dataclass(frozen=True)
class Augmentation(Section):
    """Augmentation."""

    augment: Literal["detr", "mosaic", "none"] = setting("detr", "DETR's flips, scales and crops, or zoomed mosaics")
    augment_chance: float = setting(1.0, "share of images that are augmented at all", high=1, only=AUGMENTED)
    hflip: float = setting(0.5, "share of images mirrored; 0 where left and right matter", high=1, only=AUGMENTED)
    jitter: float = setting(0.4, "range of brightness, contrast and saturation jitter", high=1, only=AUGMENTED)
    jitter_hue: float = setting(0.1, "range of hue jitter, in turns", high=0.5, only=AUGMENTED)
    jitter_chance: float = setting(0.5, "share of images whose colours are jittered", high=1, only=AUGMENTED)
    mosaic: float | None = setting(None, "share of samples made of four images", high=1, only=MOSAIC)
    stretch: float = setting(1.0, "each side of an image grows or shrinks by up to this factor", low=1, only=MOSAIC)
    blend: float | None = setting(0.0, "mixup: the largest weight of a second, unlabelled image", high=0.5, only=MOSAIC)
    crop: int | None = setting(0, "train on crops with at most this side, aimed at objects; 0 for none", only=MOSAIC)
    calm_from: float | None = setting(0.85, "share of the run after which mosaics stop", high=1, only=MOSAIC)
