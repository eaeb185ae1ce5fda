"""Finds weights by path or hub name, and puts them into models."""

from pathlib import Path

import torch

from ..settings.config import Config
from ..util.checkpoint import Checkpoint, ForeignCheckpoint, load_checkpoint, locate
from ..util.errors import UserError
from .accelerate import accelerate, freeze
from .baselines.detr_pth import from_detr
from .baselines.hub import DETR_R50, load_detr_r50
from .build import build_model
from .detector import Detector
from .migrate import migrated


def open_checkpoint(source: str | Path) -> Checkpoint:
    """One of ours in any format, a .pth file of facebookresearch/detr, or DETR-R50 by its name on the hub."""
    if str(source) == DETR_R50:
        return load_detr_r50()
    path = locate(source)
    try:
        return migrated(load_checkpoint(path))
    except ForeignCheckpoint as foreign:
        return from_detr(foreign.contents, path)


def restore_model(config: Config, checkpoint: Checkpoint) -> Detector:
    """The checkpoint's model, with the settings of `config` that a checkpoint does not fix."""
    with torch.random.fork_rng([]):
        model = build_model(config, len(checkpoint.classes))
    try:
        model.load_state_dict(checkpoint.model)
    except RuntimeError as error:
        raise UserError(f"The checkpoint's weights do not fit its own settings: {str(error)[:300]}") from None
    return model


def inference_model(config: Config, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Detector:
    return freeze(accelerate(restore_model(config, checkpoint).to(device), config), dtype)


def transfer_weights(model: Detector, checkpoint: Checkpoint, known: list[int]) -> None:
    """Starts `model` from a checkpoint. `known[label]` is that class's label in the checkpoint, or -1 for a new one."""
    shared = [label for label, theirs in enumerate(known) if theirs >= 0]
    class_head, blocks = model.class_head
    for name, ours in model.state_dict().items():
        theirs = checkpoint.model[name]
        if name.startswith(class_head):
            ours, theirs = (each.unflatten(0, (blocks, -1)) for each in (ours, theirs))
            ours[:, shared] = theirs[:, [known[label] for label in shared]]
            ours[:, len(known) :] = theirs[:, len(checkpoint.classes) :]  # "No object", where there is such a row.
        elif ours.shape == theirs.shape:
            ours.copy_(theirs)
        else:
            ours[: len(theirs)] = theirs[: len(ours)]  # The number of queries differs.
