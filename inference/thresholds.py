"""Which detections are kept: a least score, for all classes or for each, and the classes that were asked for."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..util.errors import UserError, some, suggestion
from ..util.structures import Category

Threshold = float | Mapping[Any, float]  # One for all, or by a class's name or id.
ClassChoice = str | int | Iterable[str | int]  # Names or ids; in one text, with commas between.


def least_scores(
    classes: Sequence[Category], thresholds: Iterable[Threshold | None], wanted: ClassChoice | None
) -> np.ndarray:
    """[classes], infinite for those that are not wanted. Each threshold overrules those before it."""
    least = np.zeros(len(classes))
    for given in thresholds:
        if isinstance(given, Mapping):
            for key, value in given.items():
                least[labels_of(key, classes, "threshold")] = _fraction(value)
        elif given is not None:
            least[:] = _fraction(given)
    if wanted is not None:
        least[np.setdiff1d(np.arange(len(classes)), chosen_labels(wanted, classes))] = np.inf
    return least


def chosen_labels(wanted: ClassChoice, classes: Sequence[Category]) -> list[int]:
    if isinstance(wanted, str) and not any(wanted == category.name for category in classes):
        wanted = _listed(wanted)
    keys = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else wanted
    return [label for key in keys for label in labels_of(key, classes, "classes")]


def labels_of(key: object, classes: Sequence[Category], option: str) -> list[int]:
    """The places in `classes` of those with this name or, failing that, this id."""
    text = str(key).strip().casefold()
    by_id = [label for label, category in enumerate(classes) if str(category.id) == text]
    by_name = [label for label, category in enumerate(classes) if category.name.strip().casefold() == text]
    if labels := (by_id or by_name) if isinstance(key, Integral) else (by_name or by_id):
        return labels
    names = [category.name for category in classes]
    raise UserError(f"{option} names {key}, and the model knows {some(names, 20)}.{suggestion(text, names)}")


def _listed(text: str) -> list[Any]:
    """Settings are text, so a Python list arrives as it prints."""
    with suppress(ValueError, SyntaxError):
        if text.startswith(("[", "(", "{")) and isinstance(items := ast.literal_eval(text), list | tuple | set):
            return list(items)
    return [part for part in text.split(",") if part.strip()]


def _fraction(value: Any) -> float:
    if not (isinstance(value, Real) or getattr(value, "ndim", None) == 0) or not 0 <= float(value) <= 1:
        raise UserError(f"threshold must be between 0 and 1, not {value!r}.")
    return float(value)
