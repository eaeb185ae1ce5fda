"""The settings of WB-DETR and DETR: one section for what they share, and one for each encoder and decoder."""

from dataclasses import dataclass
from typing import Any, Literal

from ..util.errors import UserError
from .schema import Condition, Section, architecture, chosen, setting


def _has_performer(config: Any) -> bool:
    layers = ((config.N, config.token_attention), (config.K, config.encoder_attention))
    return any(count and attention == "performer" for count, attention in layers)


DINOV2 = "facebook/dinov2-small"
N_LAYERS = Condition("--N 1 or more", lambda config: config.N > 0)
K_LAYERS = Condition("--K 1 or more", lambda config: config.K > 0)
GATE = Condition("--backbone lie_t2t with --N 1 or more", lambda config: config.backbone == "lie_t2t" and config.N > 0)
PERFORMER = Condition("an encoder with Performer attention", _has_performer)
WITH_VIT = chosen("vit", "dinov2")
FROZEN_VIT = Condition("--vit dinov2 with --vit_lr 0", lambda config: config.vit == "dinov2" and not config.vit_lr)
SMALL_START = Condition(
    "--pretrained without --vit", lambda config: bool(config.get("pretrained")) and config.vit == "none"
)
ABSOLUTE = Condition("an absolute position", lambda config: config.position_embedding not in ("local", "none"))


@dataclass(frozen=True)
class TransformerSettings(Section):
    """WB-DETR and DETR. For `--model detr`, the default."""

    backbone: Literal["lie_t2t", "t2t", "resnet50"] = architecture("lie_t2t", "t2t is LIE-T2T without the gate")
    decoder: Literal["detr", "box_aware"] = architecture("detr", "DETR's decoder, or the one that learns in minutes")
    hidden_dim: int = architecture(256, "width of the K layers and the decoder", low=1)
    nheads: int = architecture(8, "attention heads at hidden_dim; narrower layers keep the head width", low=1)
    dec_layers: int = architecture(6, "decoder layers", low=1)
    dim_feedforward: int = architecture(2048, "FFN width in the decoder, and in resnet50's encoder", low=1)
    pre_norm: bool = architecture(False, "normalise before attention and FFN, not after")
    position_embedding: Literal["sine1d", "sine", "learned", "local", "none"] = architecture(
        "sine", "sine is DETR's 2-D encoding, and sine1d the paper's; local is relative, within 3x3 tokens"
    )
    position_at: Literal["both", "input", "attention"] = architecture(
        "both", "add position to the first tokens, to queries and keys, or to both", only=ABSOLUTE
    )
    dropout: float = setting(0.1, "dropout in attention, FFNs and residuals", high=0.99)
    grad_checkpoint: bool = setting(False, "recompute the encoder in the backward pass, to save memory")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_dim % self.nheads:
            raise UserError(f"hidden_dim ({self.hidden_dim}) must be a multiple of nheads ({self.nheads}).")


@dataclass(frozen=True)
class TokenEncoderSettings(Section):
    """WB-DETR's encoder."""

    ONLY = chosen("backbone", "lie_t2t", "t2t")

    N: int = architecture(2, "encoder layers that end in LIE-T2T")
    K: int = architecture(8, "encoder layers without it")
    patch_size: int = architecture(16, "side of a patch, in pixels", low=1)
    patch_step: int = architecture(8, "pixels from one patch to the next", low=1)
    ffn_ratio: float = architecture(4.0, "encoder FFN width, as a multiple of the layer's width", low=0.1)
    token_dim: int | None = architecture(None, "width of the N layers; auto is hidden_dim", low=1, only=N_LAYERS)
    token_growth: float = architecture(
        1.0, "the N layers widen by this factor as the grid shrinks, up to hidden_dim", low=1, only=N_LAYERS
    )
    unfold_kernel: int = architecture(3, "side of the neighbourhood that LIE-T2T merges", low=1, only=N_LAYERS)
    unfold_padding: int = architecture(1, "zero tokens around the grid before unfolding", only=N_LAYERS)
    unfold_stride: int = architecture(
        2, "LIE-T2T's stride until tokens are out_stride apart; 1 after that", low=1, only=N_LAYERS
    )
    out_stride: int = architecture(32, "pixels between tokens at which the grid stops shrinking", low=1, only=N_LAYERS)
    gate_reduction: int = architecture(16, "the gate's hidden width is its input's divided by this", low=1, only=GATE)
    token_attention: Literal["performer", "softmax"] = architecture(
        "performer", "attention in the N layers", only=N_LAYERS
    )
    encoder_attention: Literal["performer", "softmax"] = architecture(
        "softmax", "attention in the K layers", only=K_LAYERS
    )
    feature_ratio: float = architecture(
        2.0, "Performer features, as a multiple of the head width", low=0.1, only=PERFORMER
    )
    redraw_every: int = setting(0, "steps between draws of the Performer's features; 0 for never", only=PERFORMER)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unfold_padding >= self.unfold_kernel:
            raise UserError(f"unfold_padding must be less than unfold_kernel ({self.unfold_kernel}).")


@dataclass(frozen=True)
class ViTSettings(Section):
    """A pretrained start for WB-DETR."""

    ONLY = TokenEncoderSettings.ONLY

    vit: Literal["none", "dinov2"] = architecture("none", "a pretrained ViT whose tokens join LIE-T2T's")
    vit_weights: str = setting(DINOV2, "its name on the hub, or a folder with its model.safetensors", only=WITH_VIT)
    vit_lr: float | None = setting(0.0, "its peak rate; 0 freezes it, and auto does so in a short run", only=WITH_VIT)
    vit_dropout: float | None = setting(0.0, "dropout on its tokens", high=0.99, only=WITH_VIT)
    vit_views: int | None = setting(
        None, "views of each image whose tokens are cached; 0 runs the ViT in every step", high=6, only=FROZEN_VIT
    )
    vit_cache_gb: float = setting(2.0, "limit on that cache, for each process", only=FROZEN_VIT)
    vit_aligned: float = setting(
        0.75, "share of placements that show a cached view as it is, until calm_from", high=1, only=FROZEN_VIT
    )
    pretrained: str = setting(
        "", "first weights for all but the ViT: starter, a file like it, or none", only=chosen("decoder", "box_aware")
    )
    pretrained_lr_factor: float = setting(
        0.25, "multiplies lr, so that what those weights know is not forgotten", low=1e-6, only=SMALL_START
    )


@dataclass(frozen=True)
class ResNetEncoderSettings(Section):
    """DETR's encoder."""

    ONLY = Condition(
        "--backbone resnet50. WB-DETR has no CNN: its depth is --N and --K, and its rate --lr",
        lambda config: config.backbone == "resnet50",
    )

    enc_layers: int = architecture(6, "encoder layers after the ResNet")
    pretrained: str = setting("", "the CNN's first weights: imagenet, a hub name or a file; none for random ones")
    lr_backbone: float = setting(1e-5, "peak learning rate of the CNN; 0 freezes it")


@dataclass(frozen=True)
class DetrDecoderSettings(Section):
    """DETR's decoder."""

    ONLY = chosen("decoder", "detr")

    eos_coef: float = setting(0.1, "weight of the no-object class in the loss", low=1e-6)
    no_aux_loss: bool = setting(False, "apply the loss after the last decoder layer only")


@dataclass(frozen=True)
class BoxAwareSettings(Section):
    """The box-aware decoder."""

    ONLY = chosen("decoder", "box_aware")

    decoder_levels: int = architecture(1, "how many of the encoder's last grids propose boxes", low=1)
    token_samples: int = architecture(3, "tokens that a query samples along each side of its box", low=2)
    affinity_samples: int | None = architecture(
        None, "the same for its map of the tokens that belong to its object; auto is the starter's, or 0 for no map"
    )
    pyramid_layers: int | None = architecture(
        None, "encoder layers on each finer level, with a sharper grid for the queries; auto is the starter's, or 0"
    )
    near_misses: int = setting(0, "unmatched candidates on each object that also learn its box")
    anchor_size: float | None = architecture(None, "a typical object's side, in input pixels", low=1)
    class_boost: float | None = setting(
        None, "the class head's rate as a multiple of lr, with no warm-up; 0 for none, and auto is 3 for new classes"
    )


@dataclass(frozen=True)
class SetLossSettings(Section):
    """Matching and the set loss."""

    set_cost_class: float = setting(1.0, "weight of the class in matching")
    set_cost_bbox: float = setting(5.0, "weight of the L1 box distance in matching")
    set_cost_giou: float = setting(2.0, "weight of GIoU in matching")
    class_loss_coef: float = setting(1.0, "weight of the class loss")
    bbox_loss_coef: float = setting(5.0, "weight of the L1 box loss")
    giou_loss_coef: float = setting(2.0, "weight of the GIoU loss")


DETR_SETTINGS = (
    TransformerSettings,
    TokenEncoderSettings,
    ViTSettings,
    ResNetEncoderSettings,
    DetrDecoderSettings,
    BoxAwareSettings,
    SetLossSettings,
)
