"""Every setting, with its type, default and meaning. Flags, YAML keys and `--help` all derive from here.

`None`, written `auto`, means that the value is worked out from other settings or from the data.
"""

import math
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from .errors import UserError, suggestion

T = TypeVar("T")
SMALLEST_TILE = 32
TRUTH_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def setting(default: T, help: str, low: float = 0, high: float = math.inf) -> T:
    """Declares a setting. A number must lie between `low` and `high`, inclusive."""
    return field(default=default, metadata={"help": help, "range": (low, high)})


@dataclass(frozen=True)
class Architecture:
    """Model. A checkpoint always keeps its own."""

    backbone: Literal["lie_t2t", "t2t", "resnet50"] = setting("lie_t2t", "encoder: t2t is LIE-T2T without the gate")
    N: int = setting(2, "encoder layers that end in LIE-T2T")
    K: int = setting(8, "encoder layers without it")
    patch_size: int = setting(16, "side of a patch, in pixels", low=1)
    patch_step: int = setting(8, "pixels from one patch to the next", low=1)
    hidden_dim: int = setting(256, "width of the K layers and the decoder", low=1)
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
    anchor_size: float | None = setting(None, "box_aware: side of the box that proposals start from, in pixels", low=1)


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
    dataset_file: Literal["coco"] = setting("coco", "DETR's flag; the format is recognised from the folder")
    max_dets: int | None = setting(None, "detections scored in an image; auto is 100, or more for crowded data", low=11)


@dataclass(frozen=True)
class Recipe:
    """Training."""

    epochs: int | None = setting(500, "passes over the data; auto suits the data's size or fills max_minutes", low=1)
    max_minutes: float | None = setting(None, "fit the whole schedule into this many minutes", low=0.001)
    batch_size: int = setting(4, "images that a process holds at once", low=1)
    effective_batch: int = setting(32, "accumulate gradients up to this many images, over all processes", low=1)
    optimizer: Literal["adamw", "muon"] = setting("adamw", "muon updates the hidden matrices, and AdamW the rest")
    lr: float = setting(1e-4, "peak learning rate")
    lr_backbone: float = setting(1e-5, "the same for resnet50; 0 freezes it")
    weight_decay: float = setting(1e-3, "decoupled weight decay; with muon, on its matrices only")
    clip_max_norm: float = setting(0.1, "limit on the gradient's norm; 0 for none")
    schedule: Literal["step", "cosine", "linear"] = setting("step", "how the rate falls")
    lr_drop: int = setting(400, "step schedule: cut the rate tenfold every this many epochs", low=1)
    warmup_steps: int = setting(0, "steps over which the rate rises from zero")
    dropout: float = setting(0.1, "dropout in attention, FFNs and residuals", high=0.99)
    redraw_every: int = setting(1000, "steps between draws of the Performer's features; 0 for never")
    augment: Literal["detr", "mosaic", "none"] = setting("detr", "DETR's flips, scales and crops, or zoomed mosaics")
    mosaic: float | None = setting(None, "augment mosaic: share of samples made of four images", high=1)
    hflip: float = setting(0.5, "share of images mirrored; 0 where left and right matter", high=1)
    jitter: float = setting(0.4, "range of brightness, contrast and saturation jitter", high=1)
    jitter_hue: float = setting(0.1, "range of hue jitter, in turns", high=0.5)
    jitter_chance: float = setting(0.5, "share of images whose colours are jittered", high=1)
    no_aux_loss: bool = setting(False, "apply the loss after the last decoder layer only")
    set_cost_class: float = setting(1.0, "weight of the class in matching")
    set_cost_bbox: float = setting(5.0, "weight of the L1 box distance in matching")
    set_cost_giou: float = setting(2.0, "weight of GIoU in matching")
    class_loss_coef: float = setting(1.0, "weight of the class loss")
    bbox_loss_coef: float = setting(5.0, "weight of the L1 box loss")
    giou_loss_coef: float = setting(2.0, "weight of the GIoU loss")
    eos_coef: float = setting(0.1, "weight of the no-object class in DETR's decoder", low=1e-6)
    eval_every: int | None = setting(1, "epochs between evaluations; auto is ten times in a run", low=1)
    patience: int = setting(0, "stop after this many evaluations without a new best; 0 for never")
    save_minutes: float = setting(10.0, "minutes between checkpoints inside an epoch")
    grad_checkpoint: bool = setting(False, "recompute the encoder in the backward pass, to save memory")
    precision: Literal["auto", "fp32", "bf16"] = setting("auto", "auto is bf16 where the hardware has it natively")
    seed: int = setting(42, "seeds the weights, the order of the data, augmentation and dropout", high=2**32 - 1)


@dataclass(frozen=True)
class Launch:
    """This launch only. Never stored in a checkpoint."""

    output_dir: str = setting("", "where to save; by default a new folder under runs/")
    resume: str = setting("", "checkpoint to continue or evaluate; auto continues the run in output_dir, if any")
    weights: str = setting("", "start a new run from this checkpoint, or from facebook/detr-resnet-50")
    eval: bool = setting(False, "score the checkpoint and stop")
    split: Literal["train", "val", "test"] = setting("val", "the split that --eval scores")
    start_epoch: int = setting(0, "epoch of the schedule at which a new run starts")
    device: str = setting("auto", "cuda, cuda:N, mps or cpu; auto takes the first of them that is present")
    num_workers: int | None = setting(None, "loader processes; auto is none on a CPU and up to 8 on a GPU")
    compile: bool = setting(False, "compile the encoder with torch.compile")
    profile: bool = setting(False, "print where a step's time goes, and write trace.json")
    tensorboard: bool = setting(False, "also log to TensorBoard, in the run's folder")
    world_size: int | None = setting(None, "number of processes; the launcher sets it", low=1)
    dist_url: str = setting("env://", "where the processes meet")


@dataclass(frozen=True)
class Config(Launch, Recipe, Data, InputSize, Architecture):
    """All settings, checked. Values may be given as text, as flags and YAML give them."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, parse_value(spec, getattr(self, spec.name)))
        if self.hidden_dim % self.nheads:
            raise UserError(f"hidden_dim ({self.hidden_dim}) must be a multiple of nheads ({self.nheads}).")
        if self.unfold_padding >= self.unfold_kernel:
            raise UserError(f"unfold_padding must be less than unfold_kernel ({self.unfold_kernel}).")
        if 0 < self.tile < SMALLEST_TILE:
            raise UserError(f"tile is a size in pixels, and must be at least {SMALLEST_TILE}, not {self.tile}.")
        if self.decoder == "box_aware" and self.no_aux_loss:
            raise UserError("no_aux_loss does not suit the box_aware decoder, whose layers each need their own loss.")

    def stored(self) -> dict[str, Any]:
        """The settings that describe a run wherever it is launched, as plain values."""
        return {name: getattr(self, name) for name in SETTINGS if name not in names_in(Launch)}


SECTIONS = (Data, Launch, Recipe, InputSize, Architecture)
SETTINGS = {spec.name: spec for spec in fields(Config)}


def names_in(section: type) -> set[str]:
    return {spec.name for spec in fields(section)}


def choices_of(spec: Field[Any]) -> tuple[str, ...]:
    return get_args(spec.type) if get_origin(spec.type) is Literal else ()


def parse_value(spec: Field[Any], value: object) -> Any:
    """Gives the value as the setting's own type, or says why it cannot be one."""
    text = str(value).strip()
    if choices := choices_of(spec):
        if text.lower() not in choices:
            raise UserError(
                f"{spec.name} must be one of {', '.join(choices)}, not {text!r}.{suggestion(text, choices)}"
            )
        return text.lower()
    if spec.type is str:
        return "" if value in (None, "null") else str(value)
    if spec.type is bool:
        if text.lower() not in TRUTH_WORDS:
            raise UserError(f"{spec.name} must be true or false, not {text!r}.")
        return TRUTH_WORDS[text.lower()]
    kind, *optional = get_args(spec.type) or (spec.type,)
    if optional and text.lower() in ("auto", "none", "null", "~"):
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise UserError(f"{spec.name} must be a {'whole ' if kind is int else ''}number, not {text!r}.")
    low, high = spec.metadata["range"]
    if not low <= number <= high:
        limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise UserError(f"{spec.name} must be {limits}, not {text}.")
    return kind(number)
