"""What a decoder hands to the loss."""

from typing import NamedTuple

from torch import Tensor

ABSENT = -1e4  # The logit of a candidate that stands on padding: a score of exactly 0.


class Predictions(NamedTuple):
    """Sets of Q candidate objects, one set for each of L layers."""

    logits: Tensor  # [L, B, Q, classes], fp32
    shapes: Tensor  # [element's size, L, B, Q], in input pixels
    valid: Tensor | None = None  # [B, Q], false where a candidate stands on padding


class RawOutput(NamedTuple):
    layers: Predictions  # The last layer is the answer.
    proposals: Predictions | None  # From the encoder's tokens, where the decoder makes them.
    input_sizes: Tensor  # [B, 2], each input image's own height and width
    extra: Tensor | None = None  # For a plugin's own loss. Under `cuda_graphs`, gradients pass through outputs alone.
