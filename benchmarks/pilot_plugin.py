"""The pilot's two variants of WB-DETR that no setting gives."""

from functools import partial

import torch
from torch import Tensor, nn

from wbdetr.models.attention import PerformerAttention, favor_attention
from wbdetr.models.parts import Parts
from wbdetr.models.positions import Sine1D
from wbdetr.models.wbdetr import build_wbdetr
from wbdetr.util.structures import TokenGrid

PITCH = 256  # More than the 167 columns of COCO's widest grid.


class FixedPitchSine(Sine1D):
    """Another reading of "1-D": every row counts as PITCH tokens, so a place does not depend on the image's width."""

    def places(self, grid: TokenGrid) -> Tensor:
        rows, columns = (torch.arange(side, device=grid.tokens.device) for side in grid.tokens.shape[1:3])
        return (rows[:, None] * PITCH + columns).float()[None]


class Fp32Performer(PerformerAttention):
    """The projections stay under autocast. The exponents and their sums do not."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            return favor_attention(q.float(), k.float(), v.float(), self.features, mask).to(q.dtype)


class FixedPitchParts(Parts):
    def position(self, width: int) -> nn.Module:
        return FixedPitchSine(width)


class Fp32Parts(Parts):
    def attention(self, kind: str, width: int, heads: int) -> nn.Module:
        attention = super().attention(kind, width, heads)
        if isinstance(attention, PerformerAttention):
            attention.__class__ = Fp32Performer  # A seed then gives the same first weights as without the change.
        return attention


MODELS = {
    "fixed_pitch": partial(build_wbdetr, parts=FixedPitchParts),
    "fp32_exponents": partial(build_wbdetr, parts=Fp32Parts),
}
