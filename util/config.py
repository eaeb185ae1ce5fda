"""Every setting of a detector, with its type, default and meaning."""

import re
from dataclasses import dataclass
from typing import ClassVar, Literal

from .errors import UserError
from .run_config import Launch, Recipe, RunConfig
from .schema import setting, settings_of

SMALLEST_TILE = 32


@dataclass(frozen=True)
class Architecture:
    """Model. A checkpoint always keeps its own."""

    model: str = setting("detr", "detr (WB-DETR, or DETR itself by backbone), retinanet, wheatlo, or a plugin's")
    element: str = setting("box", "what is found: box, point, quad, or a plugin's")
    backbone: Literal["lie_t2t", "t2t", "resnet50"] = setting("lie_t2t", "encoder: t2t is LIE-T2T without the gate")
    N: int = setting(2, "encoder layers that end in LIE-T2T")
    K: int = setting(8, "encoder layers without it")
    patch_size: int = setting(16, "side of a patch, in pixels", low=1)
    patch_step: int = setting(8, "pixels from one patch to the next", low=1)
    hidden_dim: int = setting(256, "width of the K layers and the decoder, or of RetinaNet's pyramid", low=1)
    token_dim: int | None = setting(None, "width of the N layers; auto is hidden_dim", low=1)
    token_growth: float = setting(1.0, "the N layers widen by this factor as the grid shrinks, up to hidden_dim", low=1)
    nheads: int = setting(8, "attention heads at hidden_dim; narrower layers keep the head width", low=1)
    ffn_ratio: float = setting(4.0, "encoder FFN width, as a multiple of the layer's width", low=0.1)
    unfold_kernel: int = setting(3, "side of the neighbourhood that LIE-T2T merges", low=1)
    unfold_padding: int = setting(1, "zero tokens around the grid before unfolding")
    unfold_stride: int = setting(2, "LIE-T2T's stride until tokens are out_stride apart; 1 after that", low=1)
    out_stride: int = setting(32, "pixels between tokens at which the grid stops shrinking", low=1)
    gate_reduction: int = setting(16, "the gate's hidden width is its input's divided by this", low=1)
    token_attention: Literal["performer", "softmax"] = setting("performer", "attention in the N layers")
    encoder_attention: Literal["performer", "softmax"] = setting("softmax", "attention in the K layers")
    feature_ratio: float = setting(2.0, "Performer features, as a multiple of the head width", low=0.1)
    position_embedding: Literal["sine1d", "sine", "learned", "local", "none"] = setting(
        "sine1d", "sine is DETR's 2-D encoding; local is relative, within 3x3 tokens"
    )
    position_at: Literal["both", "input", "attention"] = setting("both", "add position to tokens, queries and keys")
    pre_norm: bool = setting(False, "normalise before attention and FFN, not after")
    enc_layers: int = setting(6, "encoder layers after resnet50")
    decoder: Literal["detr", "box_aware"] = setting("detr", "DETR's decoder, or the one that learns in minutes")
    dec_layers: int = setting(6, "decoder layers", low=1)
    dim_feedforward: int = setting(2048, "FFN width in the decoder, and in resnet50's encoder", low=1)
    num_queries: int | None = setting(100, "most objects found in an image; raised if the data holds more", low=1)
    decoder_levels: int = setting(1, "box_aware: how many of the encoder's last grids propose boxes", low=1)
    anchor_size: float | None = setting(None, "box_aware and retinanet: a usual object's side, in input pixels", low=1)
    point_radius: float | None = setting(None, "element point: how far its object reaches, in input pixels", low=1)
    resnet_depth: Literal["18", "50"] = setting("50", "retinanet: its ResNet")
    anchors: str | None = setting(
        None, "wheatlo: widths and heights in input pixels, as in 21x24,36x31; auto fits five"
    )
    darknet_width: int = setting(32, "wheatlo: channels of Darknet-53's first layer", low=1)


@dataclass(frozen=True)
class InputSize:
    """Input size. A checkpoint keeps its own unless a flag says otherwise."""

    image_size: int | None = setting(800, "short side of an image in evaluation, and the largest in training", low=8)
    max_size: int | None = setting(1333, "limit on the long side", low=8)
    tile: int = setting(0, "cut large images into overlapping tiles of this many pixels; 0 for none")


@dataclass(frozen=True)
class Data:
    """Data."""

    coco_path: str = setting("data/coco", "dataset folder or annotation file")
    images: str = setting("", "folder of the images, when they lie elsewhere")
    classes: str = setting("", "use only these classes: their names, with commas between")
    mix: str = setting("", "a second dataset, such as generated images, to mix into the training split")
    mix_share: float = setting(0.5, "share of the training images that come from it", low=0.01, high=0.99)
    dataset_file: Literal["coco"] = setting("coco", "DETR's flag; the format is recognised from the folder")
    max_dets: int | None = setting(None, "detections scored in an image; auto is 100, or more for crowded data", low=11)
    match_distance: float | None = setting(
        None, "element point: pixels of the original image within which it is found; auto is half its box", low=0.01
    )


@dataclass(frozen=True)
class Learning:
    """Augmentation and losses."""

    pretrained: str = setting("", "a CNN's first weights: imagenet, a hub name or a file; none for random ones")
    lr_backbone: float = setting(1e-5, "peak learning rate of DETR's ResNet or a pretrained CNN; 0 freezes it")
    dropout: float = setting(0.1, "dropout in attention, FFNs and residuals", high=0.99)
    redraw_every: int = setting(1000, "steps between draws of the Performer's features; 0 for never")
    augment: Literal["detr", "mosaic", "none"] = setting("detr", "DETR's flips, scales and crops, or zoomed mosaics")
    augment_chance: float = setting(1.0, "share of images that are augmented at all", high=1)
    mosaic: float | None = setting(None, "augment mosaic: share of samples made of four images", high=1)
    stretch: float = setting(1.0, "augment mosaic: each side of an image grows or shrinks by up to this factor", low=1)
    blend: float | None = setting(0.0, "augment mosaic: another image shows through, up to this strength", high=0.5)
    calm_from: float | None = setting(0.85, "augment mosaic: share of the run after which it is gentle", high=1)
    hflip: float = setting(0.5, "share of images mirrored; 0 where left and right matter", high=1)
    jitter: float = setting(0.4, "range of brightness, contrast and saturation jitter", high=1)
    jitter_hue: float = setting(0.1, "range of hue jitter, in turns", high=0.5)
    jitter_chance: float = setting(0.5, "share of images whose colours are jittered", high=1)
    first_stage: float = setting(0.0, "share of the run that is a gentler first stage, as in Wheatlo", high=1)
    first_stage_images: int = setting(1000, "that stage trains on the first this many images", low=1)
    first_stage_augment: float = setting(0.5, "its augment_chance", high=1)
    no_aux_loss: bool = setting(False, "apply the loss after the last decoder layer only")
    set_cost_class: float = setting(1.0, "weight of the class in matching")
    set_cost_bbox: float = setting(5.0, "weight of the L1 box distance in matching")
    set_cost_giou: float = setting(2.0, "weight of GIoU in matching")
    class_loss_coef: float = setting(1.0, "weight of the class loss")
    bbox_loss_coef: float = setting(5.0, "weight of the L1 box loss")
    giou_loss_coef: float = setting(2.0, "weight of the GIoU loss")
    eos_coef: float = setting(0.1, "weight of no-object, in DETR's decoder and Wheatlo's second stage", low=1e-6)
    grad_checkpoint: bool = setting(False, "recompute the encoder in the backward pass, to save memory")


@dataclass(frozen=True)
class DetectorLaunch(Launch):
    """This launch only. Never stored in a checkpoint."""

    weights: str = setting("", "start a new run from this checkpoint, or from facebook/detr-resnet-50")
    eval: bool = setting(False, "score the checkpoint and stop")
    split: Literal["train", "val", "test"] = setting("val", "the split that --eval scores")
    compile: bool = setting(False, "compile the encoder with torch.compile")
    cuda_graphs: bool = setting(False, "record a training pass once for each padded size, and replay it")
    plugin: str = setting("", "a Python file of yours that defines MODELS or ELEMENTS; a flag only, because it is run")


@dataclass(frozen=True)
class Config(DetectorLaunch, RunConfig, Learning, Data, InputSize, Architecture):
    """All of a detector's settings, checked."""

    KIND: ClassVar[str] = "detector"
    UNSTORED: ClassVar[type] = DetectorLaunch
    PATHS: ClassVar[tuple[str, ...]] = ("coco_path", "images", "mix")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pretrained.lower() == "none":
            object.__setattr__(self, "pretrained", "")
        if self.model == "detr" and self.hidden_dim % self.nheads:
            raise UserError(f"hidden_dim ({self.hidden_dim}) must be a multiple of nheads ({self.nheads}).")
        if self.unfold_padding >= self.unfold_kernel:
            raise UserError(f"unfold_padding must be less than unfold_kernel ({self.unfold_kernel}).")
        if 0 < self.tile < SMALLEST_TILE:
            raise UserError(f"tile is a size in pixels, and must be at least {SMALLEST_TILE}, not {self.tile}.")
        if self.decoder == "box_aware" and self.no_aux_loss:
            raise UserError("no_aux_loss does not suit the box_aware decoder, whose layers each need their own loss.")
        if self.cuda_graphs and (self.compile or self.grad_checkpoint or self.model != "detr"):
            raise UserError("--cuda_graphs is for WB-DETR and DETR, without --compile or --grad_checkpoint.")

    def peak_rate(self, role: str) -> float:
        return self.lr_backbone if role == "backbone" else self.lr

    def anchor_sides(self) -> list[tuple[float, float]]:
        """`anchors` as widths and heights."""
        words = re.findall(r"[^\sx,;'\[\]()]+", self.anchors or "")
        if len(words) % 2 or not all(re.fullmatch(r"[1-9]\d*(\.\d*)?", word) for word in words):
            raise UserError(f"anchors must be pairs of a width and a height, as in 21x24,36x31, not {self.anchors}.")
        return list(zip(map(float, words[::2]), map(float, words[1::2]), strict=True))


SECTIONS = (Data, DetectorLaunch, Recipe, Learning, InputSize, Architecture)
SETTINGS = settings_of(Config)
