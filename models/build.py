"""A name gives a model or a set element. `settings/config.py` gives the same name its settings."""

from collections.abc import Callable, Mapping
from typing import Any

from ..settings.config import Config
from ..settings.detr import TransformerSettings
from ..settings.elements import PointSettings
from ..settings.plugins import plugin_table
from ..util.errors import UserError, suggestion
from .detector import DEFAULT_OBJECT_SIDE, Detector
from .elements import Box, Element, Point, Quad
from .pretrained.model import build_with_vit
from .wbdetr import build_wbdetr

# The CNNs are imported when they are asked for, because torchvision takes a second.


def build_detr(config: Config, num_classes: int, element: Element) -> Detector:
    """`--model detr`: WB-DETR, with or without a ViT beside it, or DETR itself."""
    if config.get("vit", "none") != "none":
        return build_with_vit(config, num_classes, element)
    if config.of(TransformerSettings).backbone != "resnet50":
        return build_wbdetr(config, num_classes, element)
    from .baselines.detr_r50 import build_detr_r50

    return build_detr_r50(config, num_classes, element)


def _retinanet(config: Config, num_classes: int, element: Element) -> Detector:
    from .baselines.retinanet import build_retinanet

    _require_boxes(config)
    return build_retinanet(config, num_classes)


def _wheatlo(config: Config, num_classes: int, element: Element) -> Detector:
    from .baselines.wheatlo import build_wheatlo

    _require_boxes(config)
    return build_wheatlo(config, num_classes)


MODELS: dict[str, Callable[[Config, int, Element], Detector]] = {
    "detr": build_detr,
    "retinanet": _retinanet,
    "wheatlo": _wheatlo,
}
ELEMENTS: dict[str, Callable[[Config], Element]] = {
    "box": lambda config: Box(),
    "point": lambda config: Point(config.of(PointSettings).point_radius or DEFAULT_OBJECT_SIDE / 2),
    "quad": lambda config: Quad(),
}


def build_model(config: Config, num_classes: int) -> Detector:
    """A detector of stock modules, with fresh weights from torch's global generator. `accelerate` makes it fast."""
    return _look_up("model", MODELS, config)(config, num_classes, build_element(config))


def build_element(config: Config) -> Element:
    return _look_up("element", ELEMENTS, config)(config)


def _require_boxes(config: Config) -> None:
    if config.element != "box":
        raise UserError(f"{config.model} finds boxes only. For --element {config.element}, use --cfg quick.")


def _look_up(setting: str, ours: Mapping[str, Any], config: Config) -> Any:
    name, known = getattr(config, setting), {**plugin_table(config.plugin, f"{setting.upper()}S"), **ours}
    if name not in known:
        hint = suggestion(name, known) or " If it is your own, give the file that defines it as --plugin."
        if name.endswith((".pt", ".pth", ".safetensors", ".onnx")):
            hint = " To start from a checkpoint, give it as --weights; to score one, as --resume."
        raise UserError(f"The {setting} {name} is not one of {', '.join(known)}.{hint}")
    return known[name]
