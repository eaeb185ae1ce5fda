"""The one table that says what builds each model, set element and evaluator, and the user's additions to it."""

import runpy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..datasets.evaluator import SetEvaluator
from ..datasets.point_scoring import PointEvaluator, QuadEvaluator
from ..datasets.scoring import BoxEvaluator
from ..datasets.table import AnnotationTable
from ..models.build import FALLBACK_ANCHOR, FALLBACK_QUERIES, build_detr
from ..models.detector import Detector, ElementBuilder
from ..models.elements import Box, Element, Point, Quad
from ..util.config import Config
from ..util.errors import UserError, suggestion
from ..util.structures import Category

# The CNNs are imported when they are asked for, because torchvision takes a second.


def _retinanet(config: Config, num_classes: int, element: Element) -> Detector:
    from ..models.baselines.retinanet import RetinaNet

    _require_boxes(config)
    sizes = (
        config.hidden_dim,
        num_classes,
        config.anchor_size or FALLBACK_ANCHOR,
        config.num_queries or FALLBACK_QUERIES,
    )
    return RetinaNet(config.resnet_depth, *sizes, bool(config.pretrained), config.lr_backbone > 0)


def _wheatlo(config: Config, num_classes: int, element: Element) -> Detector:
    from ..projects.wheat.wheatlo import build_wheatlo

    _require_boxes(config)
    return build_wheatlo(config, num_classes)


MODELS: dict[str, Callable[[Config, int, Element], Detector]] = {
    "detr": build_detr,
    "retinanet": _retinanet,
    "wheatlo": _wheatlo,
}
ELEMENTS: dict[str, ElementBuilder] = {
    "box": lambda config: Box(),
    "point": lambda config: Point(config.point_radius or FALLBACK_ANCHOR / 2),
    "quad": lambda config: Quad(),
}


def build_model(config: Config, num_classes: int) -> Detector:
    """A detector with fresh weights, drawn from torch's global generator."""
    return _look_up("model", MODELS, config)(config, num_classes, build_element(config))


def build_element(config: Config) -> Element:
    return _look_up("element", ELEMENTS, config)(config)


def build_evaluator(
    table: AnnotationTable, classes: Sequence[Category], config: Config, threshold: float | None = None
) -> SetEvaluator:
    """Points and quadrilaterals are counted from `threshold` up; by default, from the score that gives the best F1."""
    scored_as = build_element(config).scored_as
    if scored_as == "point":
        return PointEvaluator(table, classes, config.tile, threshold, config.match_distance)
    if scored_as == "quad":
        return QuadEvaluator(table, classes, config.tile, threshold)
    return BoxEvaluator(table, classes, config.max_dets, config.tile)


def _require_boxes(config: Config) -> None:
    if config.element != "box":
        raise UserError(f"{config.model} finds boxes only. For --element {config.element}, use --cfg quick.")


def _look_up(setting: str, ours: Mapping[str, Any], config: Config) -> Any:
    name = getattr(config, setting)
    known = {**(_read_plugin(config.plugin).get(f"{setting.upper()}S", {}) if config.plugin else {}), **ours}
    if name not in known:
        hint = suggestion(name, known) or " If it is your own, give the file that defines it as --plugin."
        raise UserError(f"The {setting} {name} is not one of {', '.join(known)}.{hint}")
    return known[name]


def _read_plugin(file: str) -> dict[str, Any]:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no plugin at {file}.")
    names = _run_once(path, path.stat().st_mtime_ns)
    if not {"MODELS", "ELEMENTS"} & names.keys():
        raise UserError(f"The plugin {file} defines neither MODELS nor ELEMENTS.")
    return names


@cache
def _run_once(path: Path, _version: int) -> dict[str, Any]:
    return runpy.run_path(str(path))
