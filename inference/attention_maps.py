"""`predict --attention`: where the decoder looked for each detection, and how open the LIE gate was."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from ..datasets.images import fitted_size, resize
from ..models.kernels import attention_weights
from ..util.structures import TokenGrid
from .drawing import class_colour, draw_boxes, sheet
from .predictor import Detections, Predictor

PANEL_SIDE, COLUMNS = 400, 4
MOST_PANELS = 100


def look_inside(predictor: Predictor, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
    """For prepared pixels: attention [detections, h, w], best detection first, and each gate's mean opening [h, w]."""
    model: Any = predictor.model
    attention = model.decoder.layers[-1].cross_attention
    seen: dict[Any, list[Any]] = defaultdict(list)

    def keep(module: Any, inputs: Any, output: Any) -> None:
        seen[module].append((inputs, output))

    def keep_mean(module: Any, _: Any, output: Tensor) -> None:
        seen[module].append(output[0].float().mean(-1))

    gates = [merge.gate for merge in model.encoder.merges if merge.gate]
    with ExitStack() as hooks:
        for module in (model.encoder, attention, attention.query, attention.key, *gates):
            hooks.enter_context(module.register_forward_hook(keep_mean if module in gates else keep))
        with torch.compiler.set_stance("force_eager"):
            raw = predictor.run([pixels])
    q, k = (attention.split(seen[projection][0][1]).float() for projection in (attention.query, attention.key))
    _, _, queries = model.set_loss.matcher.scores.select(raw.layers.logits[-1])
    weights = attention_weights(q, k, seen[attention][0][0][3])[0].mean(0)[queries[0]]
    # A gate may have worked through its grid in bands of rows.
    return _on_finest_grid(weights, seen[model.encoder][0][1]).cpu(), [torch.cat(seen[gate]).cpu() for gate in gates]


def _on_finest_grid(weights: Tensor, grids: list[TokenGrid]) -> Tensor:
    """[n, T] over the last few grids, end to end, to [n, h, w]."""
    total = None
    for grid in reversed(grids):
        rows, columns = grid.tokens.shape[1:3]
        if weights.shape[1]:
            level, weights = weights[:, -rows * columns :].view(-1, 1, rows, columns), weights[:, : -rows * columns]
            total = (
                level
                if total is None
                else level + F.interpolate(total, (rows, columns)) * total[0].numel() / level[0].numel()
            )
    assert total is not None
    return total[:, 0]


def draw_attention(predictor: Predictor, found: Detections) -> Image.Image:
    """A sheet with a panel for each gate, then one for each detection."""
    pixels = predictor.prepare(found.source, tile=0).tiles[0]
    attention, gates = look_inside(predictor, pixels)
    backdrop = Image.fromarray(resize(pixels, fitted_size(found.size, PANEL_SIDE, PANEL_SIDE)).numpy())
    scale = backdrop.width / found.size[1]

    def panel(heat: Tensor, box: list[float], caption: str, colour: tuple[int, int, int]) -> Image.Image:
        heat = (heat - heat.min()) / (heat.max() - heat.min() + 1e-12)
        coloured = Image.fromarray(colormaps["inferno"](heat.numpy(), bytes=True)[..., :3])
        blend = Image.blend(backdrop, coloured.resize(backdrop.size, Image.Resampling.BILINEAR), 0.65)
        return draw_boxes(blend, [box], [caption], [colour])

    panels = [
        panel(gate, [0, 0, *backdrop.size], f"gate {number}: {gate.min():.2f} to {gate.max():.2f}", (255, 255, 255))
        for number, gate in enumerate(gates, 1)
    ]
    for heat, row in zip(attention, found.to_list()[:MOST_PANELS], strict=False):
        box = [value * scale for value in row["box"]]
        panels.append(panel(heat, box, f"{row['name']} {row['score']:.2f}", class_colour(row["label"])))
    return sheet(panels or [backdrop], COLUMNS)
