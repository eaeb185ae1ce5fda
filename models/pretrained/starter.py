"""Starter weights: all but the ViT, trained by us on COCO photos. docs/pretrained.md is their model card."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ...settings.data import Data
from ...settings.schema import names_in
from ...util.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from ...util.errors import UserError
from ..detector import Detector

STARTERS = {preset: Path(__file__).with_name(f"{preset}.safetensors") for preset in ("accurate", "quick")}
VIT_STATISTICS = ("vit.mean", "vit.std")
# To most of the old classes any one object is background, so their mean gives it too low a logit.
NEW_CLASS_LIFT, PROPOSAL_BIAS = 2.0, "decoder.class_head.0.layers.0.bias"


def _is_ours(name: str) -> bool:
    return not name.startswith("vit.") or name in VIT_STATISTICS


def save_starter(checkpoint: Checkpoint, path: Path) -> None:
    """In fp16, without the ViT's own weights, and with no word of where the data lay."""
    weights = {name: tensor.half() for name, tensor in checkpoint.model.items() if _is_ours(name)}
    settings = {
        name: value for name, value in checkpoint.config.items() if name not in {*names_in(Data), "vit_weights"}
    }
    save_checkpoint(Checkpoint(weights, settings, checkpoint.classes, metrics=checkpoint.metrics), path)


def open_starter(source: str, preset: str) -> Checkpoint:
    """`source` is a file, or "starter" for the one that we ship for this preset."""
    return load_checkpoint(STARTERS[preset] if source == "starter" else Path(source).expanduser())


def load_starter(model: Detector, starter: Checkpoint, known: Sequence[int], element: str) -> None:
    """`known[label]` is that class's label in the starter, or -1. Only a whole checkpoint brings a ViT."""
    weights = model.state_dict()
    for name, ours in weights.items():
        other_element = name.startswith("decoder.box_head") and element != starter.config["element"]
        if other_element or not (_is_ours(name) or name in starter.model):
            continue
        theirs = starter.model.get(name, torch.empty(0)).float()
        if name.startswith(model.class_head[0]) and len(theirs):
            # A new class begins as the mean of the old ones, which already tells objects from background.
            lift = NEW_CLASS_LIFT if name == PROPOSAL_BIAS else 0
            theirs = torch.cat([theirs, theirs.mean(0, keepdim=True) + lift])[list(known)]
        if theirs.shape != ours.shape:
            raise UserError(
                f"The starter weights are for another architecture ({name} differs). Add --pretrained none."
            )
        ours.copy_(theirs)
