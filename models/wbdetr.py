"""WB-DETR (Liu et al., ICCV 2021), from pixels to a set of boxes. The steps are numbered as in docs/method.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..settings.config import Config
from ..settings.detr import TokenEncoderSettings, TransformerSettings
from ..util.structures import ImageBatch, TokenGrid
from .attention import PerformerAttention
from .elements import Element
from .loss import SetLoss
from .parts import Parts
from .predictions import RawOutput
from .set_detector import SetDetector
from .tokeniser import Normalise, PatchTokeniser
from .transformer import Encoder


class WBDETR(SetDetector):
    """WB-DETR(N-K): DETR with no backbone. LIE-T2T gives the transformer the local detail that a CNN would."""

    def __init__(
        self,
        tokeniser: PatchTokeniser,
        n_layers: Sequence[Encoder],
        merges: Sequence[nn.Module],
        k_layers: Encoder,
        decoder: nn.Module,
        set_loss: SetLoss,
        queries: int,
        redraw_every: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__(f"WB-DETR({len(n_layers)}-{len(k_layers.layers)})", set_loss, queries)
        self.normalise = Normalise()
        self.tokeniser = tokeniser
        self.n_layers = nn.ModuleList(n_layers)
        self.k_layers = k_layers
        self.merges = nn.ModuleList(merges)
        self.decoder = decoder
        self.redraw_every, self.seed = redraw_every, seed

    def forward(self, images: ImageBatch) -> RawOutput:
        """RGB bytes [B, H, W, 3] to each decoder layer's class logits and boxes. Step 5, the loss, is `self.loss`."""
        images = self.normalise(images)
        return self.decoder(self.encode(images), images)  # 4. DETR's decoder

    def encode(self, images: ImageBatch) -> list[TokenGrid]:
        """The tokens after each of the N layers, and last those after the K layers."""
        grid, grids = self.tokeniser(images), []  # 1. Image to tokens
        for layer, merge in zip(self.n_layers, self.merges, strict=True):  # 2. N layers, each followed by LIE-T2T
            grids.append(layer(grid))
            grid = merge(grids[-1])
        return [*grids, self.k_layers(grid)]  # 3. K layers without it

    def begin_step(self, step: int, progress: float = 0.0) -> None:
        """With `redraw_every`, draws the Performer's random features anew, alike on every process."""
        if self.redraw_every and step and step % self.redraw_every == 0:
            generator = torch.Generator().manual_seed(self.seed + step)
            for module in self.modules():
                if isinstance(module, PerformerAttention):
                    module.redraw(generator)


def build_wbdetr(config: Config, num_classes: int, element: Element, parts: type[Parts] = Parts) -> WBDETR:
    """To change the attention, the merge or the position, give a subclass of `Parts`."""
    return WBDETR(**assemble(config, num_classes, element, parts))


def assemble(config: Config, num_classes: int, element: Element, parts: type[Parts]) -> dict[str, Any]:
    """The arguments of `WBDETR`."""
    make, tokens = parts(config), config.of(TokenEncoderSettings)
    N, K = tokens.N, tokens.K
    widths, strides = grid_plan(tokens, config.of(TransformerSettings).hidden_dim)
    return dict(
        tokeniser=PatchTokeniser(tokens.patch_size, tokens.patch_step, widths[0]),
        n_layers=[make.encoder(widths[n], 1, tokens.token_attention, first=n == 0) for n in range(N)],
        merges=[make.merge(widths[n], widths[n + 1], strides[n + 1] // strides[n]) for n in range(N)],
        k_layers=make.encoder(widths[N], K, tokens.encoder_attention, first=N == 0),
        decoder=make.decoder(dict(zip(strides, widths, strict=True)), num_classes, element),
        set_loss=make.set_loss(element),
        queries=make.queries,
        redraw_every=tokens.redraw_every,
        seed=config.seed,
    )


def grid_plan(tokens: TokenEncoderSettings, hidden_dim: int) -> tuple[list[int], list[int]]:
    """The width of each of the N + 1 grids, and the pixels between its tokens. The paper's: 256, at 8, 16 and 32."""
    widths, strides = [tokens.token_dim or hidden_dim], [tokens.patch_step]
    for _ in range(tokens.N):
        shrinks = strides[-1] < tokens.out_stride and tokens.unfold_stride > 1
        grown = max(widths[-1], min(round(widths[-1] * tokens.token_growth), hidden_dim))
        widths.append(grown if shrinks else widths[-1])
        strides.append(strides[-1] * tokens.unfold_stride if shrinks else strides[-1])
    return [*widths[:-1], hidden_dim], strides
