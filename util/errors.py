"""The one way to report a problem that the user can fix."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from typing import Any


class UserError(Exception):
    """Commands print the message, with no traceback, and exit with code 2. It names the file or flag and the cause."""


class Interrupted(Exception):
    """A signal stopped training, and the checkpoint is saved."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    by_lower_case = {name.lower(): name for name in known}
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
