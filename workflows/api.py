"""The Python API. Settings have the names of the flags."""

from pathlib import Path
from typing import Any

from ..inference.export.opening import open_network, open_weights
from ..inference.predictor import Predictor
from ..inference.thresholds import Threshold
from ..settings.resolve import FOR_PREDICTING, checked, combine, read_settings, refuse_unread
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
    if (from_file | flags).get("preflight"):
        raise UserError("A preflight keeps no model to return. Give --preflight to the wbdetr command.")
    folder = training.train(from_file, flags)
    kept = {name: value for name, value in (from_file | flags).items() if name in PREDICTION_SETTINGS}
    predictor = load(folder / (BEST if (folder / BEST).is_file() else LAST), **kept)
    predictor.run_folder = folder
    return predictor


def evaluate(weights: str | Path, cfg: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Scores a checkpoint, as `--eval` does, and returns what it writes to metrics.json."""
    if "resume" in settings:
        raise UserError("wbdetr.evaluate scores the weights that are its first argument, and does not read resume.")
    flags = checked(settings | {"resume": weights})
    return evaluation.evaluate(read_settings(cfg, plugin=flags.get("plugin", "")) if cfg else {}, flags)


def load(weights: str | Path, *, threshold: Threshold | None = None, **settings: Any) -> Predictor:
    """Opens a checkpoint, a run's folder, an export (.safetensors, .onnx or .pt2), or facebook/detr-resnet-50.

    `threshold` and `classes` become the defaults of `predict`.
    """
    flags = checked(settings, arguments=["threshold"])
    refuse_unread(flags, (*FOR_PREDICTING, "threshold"), "wbdetr.load")
    checkpoint = open_weights(weights)
    config = combine({"classes": ""}, flags, checkpoint)  # The stored one chose the data to train on.
    predictor = Predictor(checkpoint, config, open_network(checkpoint, config))
    if threshold is not None:
        predictor.threshold = threshold
        predictor.least_scores()  # A bad one is refused now, and not at the first image.
    return predictor
