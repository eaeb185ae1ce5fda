"""The Python API. Settings have the names of the flags."""

from pathlib import Path
from typing import Any

from ..inference.predictor import Predictor
from ..models.weights import open_checkpoint
from ..settings.resolve import checked, combine, read_settings
from ..util.checkpoint import BEST, LAST
from ..util.errors import UserError
from . import evaluate as evaluation
from . import train as training

PREDICTION_SETTINGS = ("device", "precision", "compile", "plugin")


def train(cfg: str | Path | None = None, **settings: Any) -> Predictor:
    """Trains, as the command does, and returns the best weights ready to predict."""
    flags = checked(settings)
    from_file = read_settings(cfg, plugin=flags.get("plugin", "")) if cfg else {}
    if (from_file | flags).get("eval"):
        raise UserError("To score a checkpoint, call wbdetr.evaluate.")
    folder = training.train(from_file, flags)
    kept = {name: value for name, value in (from_file | flags).items() if name in PREDICTION_SETTINGS}
    predictor = load(folder / (BEST if (folder / BEST).is_file() else LAST), **kept)
    predictor.run_folder = folder
    return predictor


def evaluate(weights: str | Path, cfg: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Scores a checkpoint, as `--eval` does, and returns what it writes to metrics.json."""
    flags = checked(settings | {"resume": weights})
    return evaluation.evaluate(read_settings(cfg, plugin=flags.get("plugin", "")) if cfg else {}, flags)


def load(weights: str | Path, **settings: Any) -> Predictor:
    """Opens a checkpoint, a run's folder, a .safetensors export, or facebook/detr-resnet-50."""
    checkpoint = open_checkpoint(weights)
    return Predictor(checkpoint, combine({}, checked(settings), checkpoint))
