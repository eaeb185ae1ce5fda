"""Brings the checkpoints of earlier releases up to date."""

import re
from dataclasses import replace

from ..util.checkpoint import Checkpoint

LAYER_RENAMES = (
    (r"(decoder\.layers\.\d+)\.around_self\.norm", r"\1.norm1"),
    (r"(decoder\.layers\.\d+)\.around_cross\.norm", r"\1.norm2"),
    (r"around_attention\.norm", "norm1"),
    (r"(layers\.\d+)\.local\.", r"\1.attention.local."),
)


def migrated(checkpoint: Checkpoint) -> Checkpoint:
    return _without_old_vit_state(_renamed(checkpoint))


def _without_old_vit_state(checkpoint: Checkpoint) -> Checkpoint:
    """Up to 0.4.0 a tuned ViT was a group of AdamW or SGD. Its momentum starts again under Muon."""
    if not (checkpoint.training and checkpoint.config.get("vit_lr")):
        return checkpoint
    optimizers = {}
    for name, saved in checkpoint.training["optimizer"].items():
        groups = [group for group in saved["param_groups"] if group.get("role") != "backbone"]
        kept = {index for group in groups for index in group["params"]}
        state = {index: each for index, each in saved["state"].items() if index in kept}
        optimizers[name] = {"param_groups": groups, "state": state}
    return replace(checkpoint, training=checkpoint.training | {"optimizer": optimizers})


def _renamed(checkpoint: Checkpoint) -> Checkpoint:
    """Formats 1 and 2 have other names. Their parameters are in today's order, so an optimiser's state still fits."""
    if not any(".around_ffn.norm." in name for name in checkpoint.model):  # Every older transformer has one.
        return checkpoint
    config = checkpoint.config
    if config["backbone"] == "resnet50":
        encoder = [(r"encoder\.stem", "backbone"), (r"encoder\.stages\.0", "encoder")]
    else:
        encoder = [
            (r"encoder\.stem", "tokeniser"),
            (rf"encoder\.stages\.{config['N']}\b", "k_layers"),
            (r"encoder\.stages", "n_layers"),
            (r"encoder\.merges", "merges"),
        ]
    last_norms = [(r"(decoder\.layers\.\d+)\.around_ffn\.norm", r"\1.norm3")] if config["decoder"] == "detr" else []
    weights = {}
    for name, tensor in checkpoint.model.items():
        for pattern, replacement in (*LAYER_RENAMES, *last_norms, (r"around_ffn\.norm", "norm2"), *encoder):
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    return replace(checkpoint, model=weights)
