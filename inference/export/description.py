"""What an exported file says about itself: text under a few keys, each a JSON value. docs/deploy.md lists them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...settings.config import Config
from ...util.checkpoint import Checkpoint
from ...util.errors import UserError
from ...util.structures import Category, Size

INPUT, OUTPUTS = "images", ("boxes", "scores", "labels", "points")
FREE_AXES = ("batch", "height", "width")
LOGITS = "logits"  # [B, n, classes], a row for each detection. Scoring takes the runner-up classes from it.
FORMAT_VERSION = 2  # Version 1 did not say so, and gave a query a row for each of its likely classes.
INPUT_SETTINGS = ("image_size", "max_size", "tile")
SCORING_SETTINGS = ("element", "num_queries", "classes", "max_dets", "point_radius", "match_distance")


@dataclass(frozen=True, kw_only=True)
class Exported(Checkpoint):
    """Stands in for a checkpoint. Its `model` is empty, because the weights are part of the graph."""

    path: Path
    graph: Any  # An ONNX model or a `Program`.
    format_version: int
    size: Size | None  # The one input size that the graph takes, if it was fixed.

    @property
    def is_onnx(self) -> bool:
        return self.path.suffix.lower() == ".onnx"


def describe(checkpoint: Checkpoint, config: Config, size: Size | None) -> dict[str, str]:
    facts: dict[str, Any] = {"format_version": FORMAT_VERSION, "names": dict(checkpoint.classes), "size": size}
    facts |= {"threshold": checkpoint.threshold} | {name: getattr(config, name) for name in INPUT_SETTINGS}
    if size:
        facts |= {"image_size": min(size), "max_size": max(size)}
    facts["settings"] = {name: config.get(name) for name in SCORING_SETTINGS if config.reads(name)}
    facts["chosen"] = [name for name in checkpoint.chosen if name in INPUT_SETTINGS]
    return {name: json.dumps(value, ensure_ascii=False) for name, value in facts.items()}


def described(path: Path, graph: Any, texts: Mapping[str, str], **unstated: Any) -> Exported:
    """`unstated` are settings for a file that does not give its own."""

    def fact(name: str, default: Any = None) -> Any:
        return json.loads(texts[name]) if name in texts else default

    if not {"names", "threshold", "image_size", "max_size"} <= texts.keys():
        raise UserError(
            f"{path} lacks the class names and sizes that wbdetr export writes. Export it from a checkpoint."
        )
    if (version := fact("format_version", 1)) > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, newer than this release's {FORMAT_VERSION}. Upgrade wbdetr.")
    settings = {name: value for name, value in fact("settings", {}).items() if name in SCORING_SETTINGS}
    return Exported(
        model={},
        config=unstated | settings | {name: fact(name, 0) for name in INPUT_SETTINGS},
        classes=[Category(int(number), name) for number, name in fact("names").items()],
        chosen=[name for name in fact("chosen", []) if name in INPUT_SETTINGS],
        metrics={"threshold": fact("threshold")},
        path=path,
        graph=graph,
        format_version=version,
        size=tuple(fact("size")) if fact("size") else None,
    )
