"""Loads facebook/dinov2-small (Apache-2.0) into our ViT."""

from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...settings.detr import DINOV2
from ...util.errors import UserError
from ..download import download
from .vit import DEPTH, TABLE_SIDE, ViT

WEIGHTS_FILE = "model.safetensors"
# Each part of our layer, its name there, and the LayerScale after it.
LAYER_PARTS = (
    ("norm1", "norm1", None),
    ("attention.query", "attention.attention.query", None),
    ("attention.key", "attention.attention.key", None),
    ("attention.value", "attention.attention.value", None),
    ("attention.out", "attention.output.dense", "layer_scale1"),
    ("norm2", "norm2", None),
    ("ffn.expand", "mlp.fc1", None),
    ("ffn.contract", "mlp.fc2", "layer_scale2"),
)


def load_dinov2(vit: ViT, source: str) -> None:
    """`source` is the hub's name, or a folder that holds its model.safetensors."""
    path = Path(download(DINOV2, WEIGHTS_FILE)) if source == DINOV2 else Path(source).expanduser() / WEIGHTS_FILE
    if not path.is_file():
        raise UserError(f"--vit_weights {source} is neither {DINOV2} nor a folder with its {WEIGHTS_FILE}.")
    try:
        weights = _renamed(safetensors.torch.load_file(path), vit.tokeniser.patch)
        vit.load_state_dict(weights | {"mean": vit.mean, "std": vit.std})
    except (safetensors.SafetensorError, KeyError, RuntimeError):
        raise UserError(f"{path} does not hold the weights of {DINOV2}.") from None


def _renamed(theirs: dict[str, Tensor], patch: int) -> dict[str, Tensor]:
    positions, projection = theirs["embeddings.position_embeddings"], "embeddings.patch_embeddings.projection"
    ours = {
        "class_token": theirs["embeddings.cls_token"] + positions[:, :1],
        "positions": positions[0, 1:].T.unflatten(1, (TABLE_SIDE, TABLE_SIDE)),
        "tokeniser.project.weight": _for_patch(theirs[f"{projection}.weight"], patch),
        "tokeniser.project.bias": theirs[f"{projection}.bias"],
    }
    for layer in range(DEPTH):
        for name, their_name, scaled_by in LAYER_PARTS:
            weight, bias = (theirs[f"encoder.layer.{layer}.{their_name}.{kind}"] for kind in ("weight", "bias"))
            if scaled_by:  # LayerScale folds into the projection before it.
                scale = theirs[f"encoder.layer.{layer}.{scaled_by}.lambda1"]
                weight, bias = weight * scale[:, None], bias * scale
            ours |= {f"layers.{layer}.{name}.weight": weight, f"layers.{layer}.{name}.bias": bias}
    return ours


def _for_patch(kernel: Tensor, patch: int) -> Tensor:
    """[D, 3, 14, 14] to [D, patch * patch * 3]. Resizing a patch to 14 pixels is linear, so the projection does it."""
    resize = F.interpolate(torch.eye(patch)[None], kernel.shape[-1], mode="linear")[0]  # [patch, 14]
    return rearrange(resize @ kernel @ resize.T, "d c i j -> d (i j c)")
