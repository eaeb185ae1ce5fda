"""From settings to the parts that WB-DETR and DETR are assembled from."""

from collections.abc import Mapping
from functools import partial

from torch import nn

from ..settings.config import Config
from ..settings.detr import (
    BoxAwareSettings,
    DetrDecoderSettings,
    SetLossSettings,
    TokenEncoderSettings,
    TransformerSettings,
)
from .attention import Attention, PerformerAttention
from .box_aware.decoder import BoxAwareDecoder
from .box_aware.layer import BoxLayer
from .box_aware.pyramid import DeepPyramid, Pyramid
from .class_scores import ClassScores, QualityScores, SoftmaxScores
from .detector import DEFAULT_OBJECT_SIDE, DEFAULT_QUERIES
from .elements import Element
from .lie_t2t import LIET2T
from .loss import SetLoss
from .matcher import HungarianMatcher
from .positions import POSITIONS, LocalPosition
from .transformer import Decoder, DecoderLayer, Encoder, EncoderLayer, FeedForward


class Parts:
    """Each method makes one kind of part. To replace a part, override its method: docs/extending.md shows how."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.transformer, self.tokens = config.of(TransformerSettings), config.of(TokenEncoderSettings)
        self.queries = config.num_queries or DEFAULT_QUERIES

    def attention(self, kind: str, width: int, heads: int) -> nn.Module:
        """An encoder layer's self-attention. `kind` is `performer` or `softmax`."""
        local = LocalPosition(width) if self.transformer.position_embedding == "local" else None
        if kind == "performer":
            return PerformerAttention(width, heads, max(1, round(self.tokens.feature_ratio * width / heads)), local)
        return Attention(width, heads, self.transformer.dropout, local)

    def merge(self, width: int, out_width: int, stride: int) -> nn.Module:
        """What follows each of the N layers: from a `TokenGrid` to one whose tokens are `stride` times as far apart."""
        tokens = self.tokens
        gate_reduction = tokens.gate_reduction if self.transformer.backbone == "lie_t2t" else None
        return LIET2T(width, out_width, tokens.unfold_kernel, stride, tokens.unfold_padding, gate_reduction)

    def position(self, width: int) -> nn.Module | None:
        """The absolute position: from a `TokenGrid` to [B or 1, h, w, width]."""
        name = self.transformer.position_embedding
        return POSITIONS[name](width) if name in POSITIONS else None

    def ffn_width(self, width: int) -> int:
        return max(1, round(self.tokens.ffn_ratio * width))

    def encoder_layer(self, width: int, kind: str) -> EncoderLayer:
        settings = self.transformer
        most_heads = max(1, width * settings.nheads // settings.hidden_dim)  # Narrower layers keep the head width.
        heads = max(count for count in range(1, most_heads + 1) if width % count == 0)
        ffn = FeedForward(width, self.ffn_width(width), settings.dropout)
        return EncoderLayer(width, self.attention(kind, width, heads), ffn, settings.dropout, settings.pre_norm)

    def encoder(self, width: int, depth: int, kind: str, first: bool) -> Encoder:
        """`depth` layers on one grid. The `first` grid's tokens get the position added."""
        settings = self.transformer
        has_attention = depth > 0 or settings.decoder == "detr"
        return Encoder(
            [self.encoder_layer(width, kind) for _ in range(depth)],
            self.position(width),
            position_in_tokens=first and settings.position_at != "attention",
            position_in_attention=has_attention and settings.position_at != "input",
            norm=nn.LayerNorm(width) if settings.pre_norm or not depth else None,
        )

    def pyramid(self, widths: Mapping[int, int]) -> Pyramid:
        settings = self.config.of(BoxAwareSettings)
        if not settings.pyramid_layers:
            return Pyramid(widths, settings.decoder_levels)
        encoder = partial(self.encoder, depth=settings.pyramid_layers, kind=self.tokens.token_attention, first=False)
        return DeepPyramid(widths, settings.decoder_levels, encoder)

    def decoder(self, widths: Mapping[int, int], num_classes: int, element: Element) -> nn.Module:
        """`widths` are those of the encoder's last grid at each stride, finest first."""
        settings = self.transformer
        width, depth = settings.hidden_dim, settings.dec_layers
        shape = width, settings.nheads, settings.dim_feedforward, settings.dropout, settings.pre_norm
        if settings.decoder == "detr":
            return Decoder([DecoderLayer(*shape) for _ in range(depth)], width, self.queries, num_classes, element)
        box_aware = self.config.of(BoxAwareSettings)
        pyramid, affinity_samples = self.pyramid(widths), box_aware.affinity_samples or 0
        layers = [
            BoxLayer(pyramid.detail_width, box_aware.token_samples, affinity_samples, *shape) for _ in range(depth)
        ]
        anchor_size = box_aware.anchor_size or DEFAULT_OBJECT_SIDE
        return BoxAwareDecoder(pyramid, layers, width, self.queries, num_classes, anchor_size, element)

    def set_loss(self, element: Element) -> SetLoss:
        loss, decoder = self.config.of(SetLossSettings), self.config.of(DetrDecoderSettings)
        scores: ClassScores = SoftmaxScores(decoder.eos_coef) if self.transformer.decoder == "detr" else QualityScores()
        matcher = HungarianMatcher(element, scores, loss.set_cost_class, loss.set_cost_bbox, loss.set_cost_giou)
        weights = {"loss_ce": loss.class_loss_coef, "loss_bbox": loss.bbox_loss_coef, "loss_giou": loss.giou_loss_coef}
        return SetLoss(matcher, weights, not decoder.no_aux_loss, self.config.get("near_misses", 0))
