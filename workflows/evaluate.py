"""`--eval`: scores a checkpoint on a split, and writes detections.json and metrics.json."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from .. import engine
from ..datasets.loading.detection import eval_loader, load_data
from ..datasets.scoring.evaluator import SetEvaluator
from ..datasets.tiles import cut_into_tiles
from ..models.build import build_element
from ..models.weights import inference_model, open_checkpoint
from ..runner import launched
from ..settings.config import Config
from ..settings.resolve import combine
from ..util import distributed
from ..util.checkpoint import Checkpoint
from ..util.console import say, warn
from ..util.errors import UserError, some
from ..util.files import new_folder, write_json
from .scoring import build_evaluator


def evaluate(from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Takes checked settings from a YAML file and from flags, and returns the metrics."""
    given = {**from_file, **flags}
    source = given.get("output_dir") if given.get("resume") == "auto" else given.get("resume") or given.get("weights")
    if not source:
        raise UserError("--eval needs weights to score: add --resume CHECKPOINT.")
    checkpoint = open_checkpoint(source)
    config = combine(from_file, flags, checkpoint)
    with launched(config) as (device, dtype):
        evaluator, result = score_checkpoint(checkpoint, config, device, dtype)
        if distributed.is_main():
            folder = Path(config.output_dir).expanduser() if config.output_dir else new_folder("eval")
            write_json(folder / "detections.json", evaluator.results(result.predictions))
            write_json(folder / "metrics.json", result.metrics, indent=2)
            say(evaluator.describe(result.metrics))
            say(f"Wrote detections.json and metrics.json to {folder}")
    return result.metrics


def score_checkpoint(
    checkpoint: Checkpoint, config: Config, device: torch.device, dtype: torch.dtype
) -> tuple[SetEvaluator, engine.Evaluation]:
    table = load_data(config, build_element(config).keypoints, only=config.split).split(config.split)
    if not len(table.labels):
        raise UserError(f"The {config.split} split of {config.coco_path} has no boxes to score against.")
    known, unknown = table.relabelled(checkpoint.classes), table.names_missing_from(checkpoint.classes)
    if not len(known.labels):
        ours = some([category.name for category in checkpoint.classes])
        raise UserError(
            f"The model and {config.coco_path} share no class: it knows {ours}; the data has {some(unknown)}."
        )
    if unknown:
        warn(f"The model does not know {some(unknown)}. Those classes score 0.")
    known = cut_into_tiles(known, config.tile)
    model = inference_model(config, checkpoint, device, dtype)
    if (most := known.counts().max()) > model.queries:
        warn(f"An image holds {most} objects, and the model's {model.queries} queries cannot find them all.")
    evaluator = build_evaluator(table, checkpoint.classes, config, checkpoint.metrics.get("threshold"))
    loader = eval_loader(known, config, device)
    with closing(loader.workers):
        return evaluator, engine.evaluate(model, loader, evaluator, device, dtype)
