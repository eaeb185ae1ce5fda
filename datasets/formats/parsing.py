"""What the readers share in turning a file's text into values."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

from ...util.errors import UserError
from ...util.structures import Size

LONGEST_SIDE = 1e9


@contextmanager
def reading(place: str, kind: str) -> Iterator[None]:
    """Turns whatever a wrongly built file raises into an error that names it."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{place} is not complete {kind}: an entry has no {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise UserError(f"{place} cannot be read as {kind}: {error}.") from None


def number(value: Any) -> float:
    """A comma is a decimal one, unless it could also be marking thousands."""
    try:
        if isinstance(value, str) and "," in value and not re.fullmatch(r"\s*-?[1-9]\d?,\d{3}\s*", value):
            return float(value.replace(",", "."))
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{str(value)[:60]!r} is not a plain number") from None


def stated_size(height: Any, width: Any) -> Size:
    """(0, 0) stands for none."""
    rows, columns = number(height or 0), number(width or 0)
    if not (0 <= rows < LONGEST_SIDE and 0 <= columns < LONGEST_SIDE):
        raise ValueError(f"{width} by {height} is not an image's size")
    return round(rows), round(columns)


def read_xml(path: str) -> ElementTree.Element:
    """With tags in lower case, and without their namespaces."""
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not valid XML, or not in the encoding that it states: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def text_at(element: ElementTree.Element, place: str) -> str:
    return (element.findtext(place) or "").strip()
