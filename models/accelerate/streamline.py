"""Rewrites a model for export: the same function, from fewer and larger operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..attention import Attention, PerformerAttention
from ..box_aware.decoder import BoxAwareDecoder
from ..box_aware.layer import BoxLayer, OverlapAttention
from ..box_aware.pyramid import DeepPyramid, Pyramid
from ..box_aware.reading import AffinityReader, BoxPatch, BoxReader
from ..elements import Head
from ..lie_t2t import LIET2T, Gate
from ..positions import LocalPosition, Sine2D, Sinusoid
from ..tokeniser import Normalise, PatchTokeniser, Unfold
from ..transformer import DecoderLayer, Encoder, EncoderLayer, FeedForward
from .decoder import StreamlinedDecoder
from .encoder import (
    StreamlinedAttention,
    StreamlinedEncoderLayer,
    StreamlinedLIET2T,
    StreamlinedNormalise,
    StreamlinedSine2D,
    StreamlinedTokeniser,
)


def _with_streamlined_attention(layer: Any) -> nn.Module:
    layer.self_attention, layer.cross_attention = map(
        StreamlinedAttention, (layer.self_attention, layer.cross_attention)
    )
    return layer


def _with_streamlined_pyramid(decoder: BoxAwareDecoder) -> nn.Module:
    streamline(decoder.pyramid)
    return StreamlinedDecoder(decoder)


STREAMLINED: dict[type[nn.Module], Callable[[Any], nn.Module]] = {
    Normalise: StreamlinedNormalise,
    PatchTokeniser: StreamlinedTokeniser,
    EncoderLayer: StreamlinedEncoderLayer,
    Sine2D: StreamlinedSine2D,
    DecoderLayer: _with_streamlined_attention,
    LIET2T: StreamlinedLIET2T,
    BoxAwareDecoder: _with_streamlined_pyramid,
}
# What those know how to rewrite. A module with any other part, such as a plugin's, keeps its own `forward`.
KNOWN_PARTS = {*STREAMLINED, Attention, PerformerAttention, LocalPosition, FeedForward, Unfold, Gate, Pyramid}
KNOWN_PARTS |= {BoxLayer, BoxReader, AffinityReader, BoxPatch, OverlapAttention, DeepPyramid, Encoder, Head, Sinusoid}
KNOWN_PARTS |= {nn.Linear, nn.LayerNorm, nn.Dropout, nn.ReLU, nn.GELU, nn.Sequential, nn.ModuleList, nn.Identity}


@torch.no_grad()
def streamline[M: nn.Module](model: M) -> M:
    """Changes a plain model in place. From then on it only predicts, in fp32, on batches without padding."""
    for name, child in model.named_children():
        if type(child) in STREAMLINED and all(type(part) in KNOWN_PARTS for part in child.modules()):
            setattr(model, name, STREAMLINED[type(child)](child))
        else:
            streamline(child)
    return model.eval().requires_grad_(False)
