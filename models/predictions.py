"""What a decoder hands to the loss."""

from dataclasses import dataclass

from torch import Tensor

ABSENT = -1e4  # The logit of a candidate that stands on padding: a score of exactly 0.


@dataclass(frozen=True)
class Predictions:
    """Sets of Q candidate objects, one set for each of L layers."""

    logits: Tensor  # [L, B, Q, classes], fp32
    boxes: Tensor  # [L, B, Q, 4], centre x, centre y, width, height, as fractions of each image's own size
    valid: Tensor | None = None  # [B, Q], false where a candidate stands on padding
    matches_per_object: int = 1


@dataclass(frozen=True)
class RawOutput:
    layers: Predictions  # The last layer is the answer.
    proposals: Predictions | None  # From the encoder's tokens, where the decoder makes them.
    sizes: Tensor  # [B, 2], the input images' own heights and widths
