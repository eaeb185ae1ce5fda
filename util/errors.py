"""The one way to report a problem that the user can fix."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from typing import Any

# What users of Ultralytics type from habit, and our names for it.
HABITS = {
    **dict.fromkeys(("conf", "conf_thres", "confidence"), "threshold"),
    **dict.fromkeys(("imgsz", "img", "img_size"), "image_size"),
    **dict.fromkeys(("project", "name", "save_dir"), "output_dir"),
    **dict.fromkeys(("half", "amp"), "precision"),
    **dict.fromkeys(("hide_labels", "show_labels"), "no_captions"),
    "model": "weights",
    "batch": "batch_size",
    "workers": "num_workers",
    "lr0": "lr",
    "time": "max_minutes",
    "tracker": "track",
    "save_txt": "format",
    "nosave": "no_draw",
}
ADVICE = {
    "conf": "The least score to keep is the threshold of predict.",
    "source": "Give predict its files, camera or address with no flag.",
    "iou": "DETR needs no NMS, so there is no IoU to set.",
    "save": "predict saves its pictures by default.",
}


class UserError(Exception):
    """Commands print the message, with no traceback, and exit with code 2. It names the file or flag and the cause."""


class Interrupted(Exception):
    """A signal stopped training, and the checkpoint is saved."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    bare = word.lstrip("-")
    dashes, habit = word.removesuffix(bare), bare.lower().replace("-", "_")
    if habit in HABITS and dashes + HABITS[habit] in by_lower_case:
        return f" Did you mean {dashes}{HABITS[habit]}?"
    if habit in ADVICE:
        return f" {ADVICE[habit]}"
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def some(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def import_extra(module: str, extra: str) -> Any:
    """Imports a package that only some features need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f'This needs {error.name or module}. In the checkout, run: pip install ".[{extra}]"') from None
