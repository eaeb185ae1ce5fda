"""Entry points for torch.hub: `torch.hub.load(CHECKOUT, "wbdetr_2_8", source="local")`.

Each gives a plain `torch.nn.Module` that takes a `wbdetr.ImageBatch`. Keywords are settings, such as `N=3`.
"""

import runpy
import sys
from pathlib import Path
from typing import Any

dependencies = ["torch", "einops", "safetensors", "scipy", "yaml"]

if "wbdetr" not in sys.modules:
    _search_path = list(sys.path)  # main.py takes the checkout off it, and torch.hub expects to do that itself.
    runpy.run_path(str(Path(__file__).with_name("main.py")))
    sys.path[:] = _search_path

from wbdetr.models.build import build_model as _build_model
from wbdetr.models.detector import Detector as _Detector
from wbdetr.settings import resolve as _resolve


def _from_preset(preset: str, pretrained: bool, num_classes: int, settings: dict[str, Any]) -> _Detector:
    if pretrained:
        raise ValueError(f"There are no trained weights for {preset}. Train some, and open them with `detector`.")
    return _build_model(_resolve.combine(_resolve.read_settings(preset), _resolve.checked(settings)), num_classes)


def wbdetr_2_8(pretrained: bool = False, num_classes: int = 80, **settings: Any) -> _Detector:
    """The paper's WB-DETR(2-8), at patch 16 and step 8."""
    return _from_preset("config", pretrained, num_classes, settings)


def wbdetr_2_12(pretrained: bool = False, num_classes: int = 80, **settings: Any) -> _Detector:
    """The paper's largest model."""
    return _from_preset("wbdetr_2_12", pretrained, num_classes, settings)


def wbdetr_2_8_step32(pretrained: bool = False, num_classes: int = 80, **settings: Any) -> _Detector:
    """WB-DETR(2-8) at patch 32 and step 32."""
    return _from_preset("wbdetr_2_8_step32", pretrained, num_classes, settings)


def wbdetr_quick(pretrained: bool = False, num_classes: int = 80, **settings: Any) -> _Detector:
    """The small model that learns in minutes."""
    return _from_preset("quick", pretrained, num_classes, settings)


def detr_resnet50(pretrained: bool = False, num_classes: int = 91, **settings: Any) -> _Detector:
    """DETR-R50, the paper's baseline. `pretrained` gives the published weights, whose labels are COCO's ids."""
    if not pretrained:
        return _from_preset("detr_r50", False, num_classes, settings)
    from wbdetr.models.weights import DETR_R50, open_checkpoint, restore_model

    checkpoint = open_checkpoint(DETR_R50)
    if num_classes != len(checkpoint.classes):
        raise ValueError(f"The published weights have {len(checkpoint.classes)} classes, not {num_classes}.")
    return restore_model(_resolve.combine({}, _resolve.checked(settings), checkpoint), checkpoint)


def detector(weights: str, **settings: Any) -> Any:
    """A predictor for trained weights, as `wbdetr.load` gives."""
    from wbdetr import load

    return load(weights, **settings)
