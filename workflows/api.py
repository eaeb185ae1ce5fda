"""The Python API. Settings have the names of the flags."""

from pathlib import Path
from typing import Any

from ..inference.predictor import Predictor
from ..models.weights import open_checkpoint
from ..util.errors import UserError
from ..util.run_folder import BEST, LAST
from ..util.settings import checked, combine, read_settings
from . import evaluate as evaluation
from . import train as training
from .catalogue import build_model

PREDICTION_SETTINGS = ("device", "precision", "compile", "plugin")


def train(cfg: str | Path | None = None, **settings: Any) -> Predictor:
    """Trains, as the command does, and returns the best weights ready to predict."""
    from_file, flags = read_settings(cfg) if cfg else {}, checked(settings)
    if (from_file | flags).get("eval"):
        raise UserError("To score a checkpoint, call wbdetr.evaluate.")
    folder = training.train(from_file, flags)
    kept = {name: value for name, value in (from_file | flags).items() if name in PREDICTION_SETTINGS}
    predictor = load(folder / (BEST if (folder / BEST).is_file() else LAST), **kept)
    predictor.run_folder = folder
    return predictor


def evaluate(weights: str | Path, cfg: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Scores a checkpoint, as `--eval` does, and returns what it writes to metrics.json."""
    return evaluation.evaluate(read_settings(cfg) if cfg else {}, checked(settings | {"resume": weights}))


def load(weights: str | Path, **settings: Any) -> Predictor:
    """Opens a checkpoint, a run's folder, a .safetensors export, or facebook/detr-resnet-50."""
    checkpoint = open_checkpoint(weights)
    return Predictor(checkpoint, combine({}, checked(settings), checkpoint), build_model)
