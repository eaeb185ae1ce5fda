"""`--eval`: scores a checkpoint on a split, and writes detections.json and metrics.json."""

import hashlib
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from .. import engine
from ..datasets.formats.coco import TEST_IMAGES
from ..datasets.loading.detection import eval_loader
from ..datasets.scoring.evaluator import SetEvaluator
from ..datasets.splits import Earlier, scored_table
from ..datasets.table import AnnotationTable
from ..datasets.tiles import cut_into_tiles
from ..inference.export.description import Exported
from ..inference.export.opening import exported_network, open_weights
from ..inference.export.runtimes import ONNX_RUNTIMES
from ..models.build import build_element
from ..models.weights import inference_model
from ..runner import launched
from ..settings.config import Config
from ..settings.resolve import FOR_SCORING, combine, refuse_unread, unread
from ..util import distributed
from ..util.checkpoint import Checkpoint, locate
from ..util.console import say, warn
from ..util.errors import UserError, some
from ..util.files import new_folder, read_json, write_json
from .scoring import build_evaluator

DETECTIONS, METRICS, SOURCE = "detections.json", "metrics.json", "scored.json"


def evaluate(from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Takes checked settings from a YAML file and from flags, and returns the metrics: none without labels."""
    refuse_unread(flags, FOR_SCORING, "Scoring", "--")
    recipe = unread(from_file, FOR_SCORING)  # The YAML that trained the model may be given as it is.
    from_file = {name: value for name, value in from_file.items() if name not in recipe}
    source = _weights_in({**from_file, **flags})
    checkpoint = open_weights(source)
    config = combine(from_file, flags, checkpoint)
    scored = _what_is_scored(source, config)
    if config.output_dir:
        _refuse_other_scores(Path(config.output_dir).expanduser(), scored)

    with launched(config) as (device, dtype):
        table = _table(checkpoint, config, may_be_unlabelled=True)
        evaluator, result = _run(checkpoint, table, config, device, dtype)
        if distributed.is_main():
            folder = Path(config.output_dir).expanduser() if config.output_dir else new_folder("eval")
            write_json(folder / SOURCE, {"weights": str(locate(source)), **scored}, indent=2)
            write_json(folder / DETECTIONS, evaluator.results(result.predictions))
            if result.metrics:
                write_json(folder / METRICS, result.metrics, indent=2)
                say(evaluator.describe(result.metrics))
                say(f"Wrote {DETECTIONS} and {METRICS} to {folder}")
            else:
                say(f"The images have no labels, so there are no scores. Wrote the results to {folder / DETECTIONS}")
    return result.metrics


def score_checkpoint(
    checkpoint: Checkpoint, config: Config, device: torch.device, dtype: torch.dtype
) -> tuple[SetEvaluator, engine.Evaluation]:
    return _run(checkpoint, _table(checkpoint, config), config, device, dtype)


def _weights_in(given: Mapping[str, Any]) -> str:
    if given.get("resume") == "auto" and given.get("output_dir"):  # A run's own command, with --eval added.
        return given["output_dir"]
    named = [given[name] for name in ("resume", "weights") if given.get(name, "") not in ("", "auto")]
    if not named:
        raise UserError("--eval needs weights to score: add --resume CHECKPOINT.")
    if len(named) > 1:
        raise UserError(f"--eval scores one model, and --resume and --weights each name one: {some(named)}.")
    return named[0]


def _what_is_scored(source: str, config: Config) -> dict[str, Any]:
    """The weights, the data and the settings that the scores depend on."""
    digest = source  # A name on the hub.
    if locate(source).is_file():
        with locate(source).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    settings = {name: value for name, value in config.portable().items() if name in FOR_SCORING}
    del settings["batch_size"]
    return {"sha256": digest, "split": config.split, **settings}


def _refuse_other_scores(folder: Path, scored: dict[str, Any]) -> None:
    """The same scoring may be repeated into a folder. Any other would destroy what is there."""
    present = [name for name in (METRICS, DETECTIONS, SOURCE) if (folder / name).exists()]
    earlier = read_json(folder / SOURCE) if SOURCE in present else None
    if present and not (isinstance(earlier, dict) and scored.items() <= earlier.items()):
        raise UserError(
            f"{folder} holds the {present[0]} of other weights, data or settings. "
            "Choose another --output_dir, or remove the old results."
        )


def _table(checkpoint: Checkpoint, config: Config, may_be_unlabelled: bool = False) -> AnnotationTable:
    """The images to score. Only a test split, such as COCO's test-dev, may keep its labels secret."""
    earlier = Earlier(checkpoint.split, checkpoint.config.get("coco_path", ""))
    table = scored_table(config, build_element(config).keypoints, earlier)
    is_test = config.split == "test" or Path(config.coco_path).name.startswith(TEST_IMAGES)
    if not table.counts().any() and not (may_be_unlabelled and is_test):
        hint = " For detections without scores, give --split test." if may_be_unlabelled else ""
        raise UserError(f"The {config.split} split of {config.coco_path} has no boxes to score against.{hint}")
    known = table.labels_in(checkpoint.classes) >= 0
    if not (known[table.labels] if len(table.labels) else known).any():
        ours, theirs = ([category.name for category in each] for each in (checkpoint.classes, table.classes))
        raise UserError(
            f"The model and {config.coco_path} share no class: it knows {some(ours)}; the data has {some(theirs)}."
        )
    if unknown := table.names_missing_from(checkpoint.classes):
        warn(f"The model does not know {some(unknown)}. Those classes score 0.")
    return table


def _run(
    checkpoint: Checkpoint, table: AnnotationTable, config: Config, device: torch.device, dtype: torch.dtype
) -> tuple[SetEvaluator, engine.Evaluation]:
    evaluator = build_evaluator(table, checkpoint.classes, config, checkpoint.threshold)
    scorer = evaluator if table.counts().any() else None
    inputs = cut_into_tiles(table.relabelled(checkpoint.classes), config.tile)
    if (most := inputs.counts().max()) > (config.num_queries or most):
        warn(f"An image holds {most} objects, and the model's {config.num_queries} queries cannot find them all.")
    if isinstance(checkpoint, Exported) or config.runtime in ONNX_RUNTIMES:
        predictions = exported_network(checkpoint, config).detect_for_scoring(inputs)
        return evaluator, engine.Evaluation(scorer.score(predictions) if scorer else {}, {}, predictions)
    model, loader = inference_model(config, checkpoint, device, dtype), eval_loader(inputs, config, device)
    with closing(loader.workers):
        return evaluator, engine.evaluate(model, loader, scorer, device, dtype)
