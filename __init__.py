"""WB-DETR: object detection with transformers and no backbone. Names load on first use, so importing is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .util.config import Config
    from .util.errors import UserError
    from .workflows.api import evaluate, load, train
    from .workflows.catalogue import build_model

__all__ = ["Config", "UserError", "build_model", "evaluate", "load", "train"]
_HOMES = {"Config": ".util.config", "UserError": ".util.errors", "build_model": ".workflows.catalogue"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, ".workflows.api"), __name__), name)
