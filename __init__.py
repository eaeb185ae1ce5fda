"""WB-DETR: object detection with transformers and no backbone. Names load on first use, so importing is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .models.accelerate import accelerate
    from .models.build import build_model
    from .settings.config import Config
    from .util.errors import UserError
    from .util.structures import ImageBatch
    from .workflows.api import evaluate, load, train

__all__ = ["Config", "ImageBatch", "UserError", "accelerate", "build_model", "evaluate", "load", "train"]
_HOMES = {
    "Config": ".settings.config",
    "ImageBatch": ".util.structures",
    "UserError": ".util.errors",
    "accelerate": ".models.accelerate",
    "build_model": ".models.build",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, ".workflows.api"), __name__), name)
