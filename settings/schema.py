"""How settings are declared and read. Flags, YAML keys, `--help` and the manual all derive from the declarations.

`None`, written `auto`, means that the value is worked out from other settings or from the data.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, get_args, get_origin, get_type_hints

from ..util.errors import UserError, suggestion

TRUTH_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


class Condition(NamedTuple):
    """When a setting is read."""

    text: str  # Completes "It is for ...".
    holds: Callable[[Any], bool]  # Given the run's settings.


def chosen(name: str, *values: str) -> Condition:
    """Holds when the setting `name` has one of these values."""
    return Condition(f"--{name} {' or '.join(values)}", lambda config: getattr(config, name) in values)


def setting[T](default: T, help: str, low: float = 0, high: float = math.inf, only: Condition | None = None) -> T:
    """Declares a setting. A number must lie between `low` and `high`, inclusive."""
    return field(default=default, metadata={"help": help, "range": (low, high), "only": only, "architecture": False})


def architecture[T](default: T, help: str, low: float = 0, high: float = math.inf, only: Condition | None = None) -> T:
    """Declares a setting that shapes the model. A checkpoint keeps its own, and a flag may not contradict it."""
    return field(default=default, metadata={"help": help, "range": (low, high), "only": only, "architecture": True})


@dataclass(frozen=True)
class Section:
    """The settings that one part reads, checked. Values may be given as text, as flags and YAML give them."""

    ONLY: ClassVar[Condition | None] = None  # For a part that a model may be without.

    def __post_init__(self) -> None:
        for name, spec in settings_of(type(self)).items():
            object.__setattr__(self, name, parse_value(spec, getattr(self, name)))


def settings_of(*sections: type) -> dict[str, Field[Any]]:
    """Each setting's declaration, by name."""
    return _declarations(sections)


@cache
def _declarations(sections: tuple[type, ...]) -> dict[str, Field[Any]]:
    specs = {}
    for section in sections:
        for spec in fields(section):
            if isinstance(spec.type, str):  # A plugin that postpones its annotations.
                spec.type = get_type_hints(section)[spec.name]
            if spec.metadata:
                specs[spec.name] = spec
    return specs


def names_in(section: type) -> set[str]:
    return set(settings_of(section))


def architecture_names(specs: Iterable[Field[Any]]) -> set[str]:
    return {spec.name for spec in specs if spec.metadata["architecture"]}


def conditions_of(section: type[Section], name: str) -> list[Condition]:
    return [each for each in (section.ONLY, settings_of(section)[name].metadata["only"]) if each]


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
