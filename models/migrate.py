"""Gives the weights in checkpoints of formats 1 and 2 today's names.

The order of the parameters is the same in every format, so an optimiser's state needs no change.
"""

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
