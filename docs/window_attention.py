"""One part replaced: in the N layers, each token attends only to those in its own window, as in Swin.

wbdetr --cfg quick --plugin window_attention.py --model windowed --window 4 --data DIR
"""

from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from wbdetr.models.attention import Attention, key_mask
from wbdetr.models.parts import Parts
from wbdetr.models.wbdetr import build_wbdetr
from wbdetr.settings.detr import DETR_SETTINGS
from wbdetr.settings.schema import Section, architecture


@dataclass(frozen=True)
class WindowSettings(Section):
    """Window attention."""

    window: int = architecture(7, "side of a window, in tokens", low=1)


class WindowAttention(nn.Module):
    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.attention, self.window = Attention(width, heads), window

    def cut(self, grid: Tensor) -> Tensor:
        """[B, h, w, D] to [B * windows, tokens, D]."""
        grid = F.pad(grid, (0, 0, 0, -grid.shape[2] % self.window, 0, -grid.shape[1] % self.window))
        return rearrange(grid, "b (y i) (x j) d -> (b y x) (i j) d", i=self.window, j=self.window)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Grids [B, h, w, D] to the same. `mask` [B, 1, 1, h * w] is false on a batch's padding."""
        batch, rows, columns, _ = values.shape
        real = values.new_ones(batch, rows, columns, 1).bool() if mask is None else mask.view(batch, rows, columns, 1)
        real = self.cut(real)[..., 0]
        real = real | ~real.any(1, keepdim=True)  # A window of padding alone must still attend to something.
        x = self.attention(self.cut(queries), self.cut(keys), self.cut(values), key_mask(real))
        x = rearrange(x, "(b y x) (i j) d -> b (y i) (x j) d", b=batch, y=-(-rows // self.window), i=self.window)
        return x[:, :rows, :columns]


class WindowParts(Parts):
    def attention(self, kind: str, width: int, heads: int) -> nn.Module:
        if kind == "performer":
            return WindowAttention(width, heads, self.config.of(WindowSettings).window)
        return super().attention(kind, width, heads)


MODELS = {"windowed": partial(build_wbdetr, parts=WindowParts)}
SETTINGS = {"windowed": (*DETR_SETTINGS, WindowSettings)}
