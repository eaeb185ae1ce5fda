"""Builds WB-DETR, or DETR, from a `Config`."""

from torch import nn

from ..util.config import Config
from .attention import Attention, PerformerAttention
from .box_decoder import BoxAwareDecoder
from .box_layer import BoxLayer
from .class_scores import ClassScores, QualityScores, SoftmaxScores
from .cuda_graphs import Recordings
from .detr import Detr
from .detr_decoder import DecoderLayer, DetrDecoder
from .elements import Element
from .encoder import Encoder, EncoderLayer, Stage
from .lie_t2t import LIET2T
from .loss import SetLoss
from .matcher import HungarianMatcher
from .positions import POSITIONS, LocalPosition
from .pyramid import Pyramid, detail_width
from .tokeniser import PatchTokeniser

# For settings left at `auto` when there is no data to choose them from.
FALLBACK_QUERIES, FALLBACK_ANCHOR = 100, 32.0


def build_detr(config: Config, num_classes: int, element: Element) -> Detr:
    encoder, widths = _resnet_encoder(config) if config.backbone == "resnet50" else _token_encoder(config)
    queries = config.num_queries or FALLBACK_QUERIES
    decoder: nn.Module
    scores: ClassScores
    shape = config.hidden_dim, config.nheads, config.dim_feedforward, config.dropout, config.pre_norm
    depth = range(config.dec_layers)
    if config.decoder == "detr":
        decoder = DetrDecoder([DecoderLayer(*shape) for _ in depth], config.hidden_dim, queries, num_classes, element)
        scores = SoftmaxScores(config.eos_coef)
    else:
        layers = [BoxLayer(detail_width(widths, config.decoder_levels), *shape) for _ in depth]
        pyramid, anchor = Pyramid(widths, config.decoder_levels), config.anchor_size or FALLBACK_ANCHOR
        decoder = BoxAwareDecoder(pyramid, layers, config.hidden_dim, queries, num_classes, anchor, element)
        scores = QualityScores()
    matcher = HungarianMatcher(element, scores, config.set_cost_class, config.set_cost_bbox, config.set_cost_giou)
    weights = {
        "loss_ce": config.class_loss_coef,
        "loss_bbox": config.bbox_loss_coef,
        "loss_giou": config.giou_loss_coef,
    }
    loss = SetLoss(matcher, weights, every_layer=not config.no_aux_loss)
    title = "DETR-R50" if config.backbone == "resnet50" else f"WB-DETR({config.N}-{config.K})"
    model = Detr(title, encoder, decoder, loss, queries, config.redraw_every, config.seed)
    model.recordings = Recordings() if config.cuda_graphs else None
    return model


def _token_encoder(config: Config) -> tuple[Encoder, list[int]]:
    """WB-DETR's encoder, and the widths of the grids that it returns."""
    width = (config.token_dim or config.hidden_dim) if config.N else config.hidden_dim
    stem = PatchTokeniser(config.patch_size, config.patch_step, width)
    gate_reduction = config.gate_reduction if config.backbone == "lie_t2t" else None
    stages, merges, widths = [], [], []
    spacing = config.patch_step
    for index in range(config.N):
        layer = _encoder_layer(config, config.token_attention, width, round(config.ffn_ratio * width))
        stages.append(_stage(config, [layer], width, first=index == 0))
        stride = config.unfold_stride if spacing < config.out_stride else 1
        next_width = width
        if stride > 1:
            widths.append(width)
            next_width = max(width, min(round(width * config.token_growth), config.hidden_dim))
        if index == config.N - 1:
            next_width = config.hidden_dim
        merges.append(LIET2T(width, next_width, config.unfold_kernel, stride, config.unfold_padding, gate_reduction))
        width, spacing = next_width, spacing * stride
    ffn_width = round(config.ffn_ratio * width)
    layers = [_encoder_layer(config, config.encoder_attention, width, ffn_width) for _ in range(config.K)]
    stages.append(_stage(config, layers, width, first=config.N == 0))
    return Encoder(stem, stages, merges, config.grad_checkpoint), [*widths, width]


def _resnet_encoder(config: Config) -> tuple[Encoder, list[int]]:
    from .baselines.resnet import ResNetStem  # torchvision takes a second to import.

    width = config.hidden_dim
    layers = [_encoder_layer(config, "softmax", width, config.dim_feedforward) for _ in range(config.enc_layers)]
    stem = ResNetStem(width, trainable=config.lr_backbone > 0)
    return Encoder(stem, [_stage(config, layers, width, first=True)], [], config.grad_checkpoint), [width]


def _encoder_layer(config: Config, kind: str, width: int, ffn_width: int) -> EncoderLayer:
    wanted_heads = max(1, width * config.nheads // config.hidden_dim)
    heads = max(count for count in range(1, wanted_heads + 1) if width % count == 0)
    attention: Attention
    if kind == "performer":
        attention = PerformerAttention(width, heads, max(1, round(config.feature_ratio * width / heads)))
    else:
        attention = Attention(width, heads, config.dropout)
    local = LocalPosition(width) if config.position_embedding == "local" else None
    return EncoderLayer(attention, local, max(1, ffn_width), config.dropout, config.pre_norm)


def _stage(config: Config, layers: list[EncoderLayer], width: int, first: bool) -> Stage:
    position = POSITIONS[config.position_embedding](width) if config.position_embedding in POSITIONS else None
    has_attention = bool(layers) or config.decoder == "detr"
    return Stage(
        layers,
        position,
        position_in_tokens=first and config.position_at != "attention",
        position_in_attention=has_attention and config.position_at != "input",
        norm=nn.LayerNorm(width) if config.pre_norm or not layers else None,
    )
