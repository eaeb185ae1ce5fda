"""Finds weights by path or hub name, and puts them into models."""

from pathlib import Path

import torch

from ..util.checkpoint import Checkpoint, load_checkpoint
from ..util.config import Config
from ..util.errors import UserError
from ..util.run_folder import BEST, LAST
from .baselines.hub import DETR_R50, load_detr_r50
from .build import build_model
from .detector import Detector


def locate(source: str | Path, prefer: str = BEST) -> Path:
    """A checkpoint's path. A run's folder stands for its preferred checkpoint, or else the other."""
    path = Path(source).expanduser()
    return next((path / name for name in (prefer, LAST, BEST) if (path / name).is_file()), path)


def open_checkpoint(source: str | Path) -> Checkpoint:
    return load_detr_r50() if str(source) == DETR_R50 else load_checkpoint(locate(source))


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
    model = restore_model(config, checkpoint).to(device).frozen(dtype)
    if config.compile:
        model.compile_encoder()
    return model


def transfer_weights(model: Detector, checkpoint: Checkpoint, known: list[int]) -> None:
    """Starts `model` from a checkpoint. `known[label]` is that class's label in the checkpoint, or -1 for a new one."""
    shared = [label for label, theirs in enumerate(known) if theirs >= 0]
    for name, ours in model.state_dict().items():
        theirs = checkpoint.model[name]
        if name.startswith("decoder.class_head"):
            ours[shared] = theirs[[known[label] for label in shared]]
            ours[len(known) :] = theirs[len(checkpoint.classes) :]  # "No object", where there is such a row.
        else:
            ours[: len(theirs)] = theirs[: len(ours)]  # Only the number of queries can differ.
