"""How settings are declared and read. Flags, YAML keys and `--help` all derive from the declarations.

`None`, written `auto`, means that the value is worked out from other settings or from the data.
"""

import math
from dataclasses import Field, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin

from .errors import UserError, suggestion

T = TypeVar("T")
TRUTH_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def setting(default: T, help: str, low: float = 0, high: float = math.inf) -> T:
    """Declares a setting. A number must lie between `low` and `high`, inclusive."""
    return field(default=default, metadata={"help": help, "range": (low, high)})


def settings_of(section: type) -> dict[str, Field[Any]]:
    return {spec.name: spec for spec in fields(section)}


def names_in(section: type) -> set[str]:
    return set(settings_of(section))


def choices_of(spec: Field[Any]) -> tuple[str, ...]:
    return get_args(spec.type) if get_origin(spec.type) is Literal else ()


def parse_value(spec: Field[Any], value: object) -> Any:
    """Gives the value as the setting's own type, or says why it cannot be one."""
    text = str(value).strip()
    if choices := choices_of(spec):
        if text.lower() not in choices:
            raise UserError(
                f"{spec.name} must be one of {', '.join(choices)}, not {text!r}.{suggestion(text, choices)}"
            )
        return text.lower()
    if spec.type is str:
        return "" if value in (None, "null") else str(value)
    if spec.type is bool:
        if text.lower() not in TRUTH_WORDS:
            raise UserError(f"{spec.name} must be true or false, not {text!r}.")
        return TRUTH_WORDS[text.lower()]
    kind, *optional = get_args(spec.type) or (spec.type,)
    if optional and text.lower() in ("auto", "none", "null", "~"):
        return None
    if kind is str:
        return text
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise UserError(f"{spec.name} must be a {'whole ' if kind is int else ''}number, not {text!r}.")
    low, high = spec.metadata["range"]
    if not low <= number <= high:
        limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise UserError(f"{spec.name} must be {limits}, not {text}.")
    return kind(number)
