"""`predict --attention`: where the decoder looked for each detection, and how open the LIE gate was."""

from contextlib import ExitStack
from typing import Any

import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor, nn

from ..datasets.images import fitted_size, resize
from ..models.attention import attention_weights
from ..models.box_aware.layer import BoxLayer
from ..models.lie_t2t import Gate
from ..util.device import autocast
from .detections import Detections
from .drawing import class_colour, draw_objects, sheet
from .lettering import legible
from .network import TorchNetwork
from .predictor import Predictor

PANEL_SIDE, COLUMNS = 400, 4
MOST_PANELS = 100
CELL = 4  # pixels, for maps that are drawn from boxes


def look_inside(predictor: Predictor, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
    """For prepared pixels: attention [detections, h, w], best detection first, and each gate's mean opening [h, w]."""
    network, model = predictor.network, predictor.model
    assert isinstance(network, TorchNetwork)
    layer, gates = model.decoder.layers[-1], [module for module in model.modules() if isinstance(module, Gate)]
    attention: Any = layer.attention if isinstance(layer, BoxLayer) else layer.cross_attention
    calls: dict[nn.Module, tuple[Any, Any]] = {}
    openings: dict[nn.Module, list[Tensor]] = {gate: [] for gate in gates}  # A gate may work in bands of rows.
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for module in (layer, attention):
            hooks.enter_context(module.register_forward_hook(lambda module, *call: calls.update({module: call})))
        for gate in gates:
            hooks.enter_context(
                gate.register_forward_hook(lambda gate, _, s: openings[gate].append(s[0].float().mean(-1)))
            )
        raw = network.run([pixels])

    with torch.inference_mode(), autocast(network.device, network.dtype):
        if isinstance(layer, BoxLayer):  # Its queries attend to each other, so each one's weight lies on its box.
            weights = attention.weights(*calls[attention][0])[0].float().mean(0)
            maps = torch.einsum("qk,khw->qhw", weights, _cover(calls[layer][0][1][0], *pixels.shape[:2]))
        else:
            queries, keys, _, mask = calls[attention][0]
            weights = attention_weights(
                attention.split_heads(attention.query(queries)), attention.split_heads(attention.key(keys)), mask
            )
            maps = weights[0].float().mean(0).unflatten(1, keys.shape[1:3])
    order = model.select(raw).queries
    return maps[order[0]].float().cpu(), [torch.cat(bands).cpu() for bands in openings.values()]


def _cover(boxes: Tensor, height: int, width: int) -> Tensor:
    """[Q, h, w]: one on the cells of each centre-and-size box [Q, 4]."""
    x, y = (torch.arange(CELL / 2, side + CELL / 2, CELL, device=boxes.device) for side in (width, height))
    columns, rows = (
        (places - boxes[:, i, None]).abs() <= (boxes[:, i + 2, None] + CELL) / 2 for i, places in enumerate((x, y))
    )
    return (rows[:, :, None] & columns[:, None, :]).float()


def draw_attention(predictor: Predictor, found: Detections) -> Image.Image:
    """A sheet with a panel for each gate, then one for each detection."""
    pixels = predictor.prepare(found.original, tile=0).tiles[0]
    attention, gates = look_inside(predictor, pixels)
    backdrop = Image.fromarray(resize(pixels, fitted_size(found.size, PANEL_SIDE, PANEL_SIDE)).numpy())
    scale = backdrop.width / found.size[1]

    def panel(heat: Tensor, box: list[float], caption: str, colour: tuple[int, int, int]) -> Image.Image:
        heat = (heat - heat.min()) / (heat.max() - heat.min() + 1e-12)
        coloured = Image.fromarray(colormaps["inferno"](heat.numpy(), bytes=True)[..., :3])
        blend = Image.blend(backdrop, coloured.resize(backdrop.size, Image.Resampling.BILINEAR), 0.65)
        return draw_objects(blend, [box], [caption], [colour])

    panels = [
        panel(gate, [0, 0, *backdrop.size], f"gate {number}: {gate.min():.2f} to {gate.max():.2f}", (255, 255, 255))
        for number, gate in enumerate(gates, 1)
    ]
    for heat, row in zip(attention, found.to_list()[:MOST_PANELS], strict=False):
        box = [value * scale for value in row["box"]]
        panels.append(
            panel(heat, box, f"{legible(row['name'], row['label'])} {row['score']:.2f}", class_colour(row["label"]))
        )
    return sheet(panels or [backdrop], COLUMNS)
