"""Text as masks to paste, in a font that has its letters: the bundled DejaVu Sans, or else an installed one."""

import importlib.util
import math
import unicodedata
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, features

ASCENT, DESCENT = 1.05, 0.3  # Of the font's size. Thai and Hindi stack marks above and below.
VIRAMA = 9  # The combining class of the sign that joins Indic consonants.


def bundled_font(name: str) -> Path:
    """One of matplotlib's fonts, found without its slow import."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    return Path(spec.origin).parent / f"mpl-data/fonts/ttf/{name}.ttf"


DEFAULT_FONT = str(bundled_font("DejaVuSans"))  # It has the accents that Pillow's own font lacks.


def legible(name: str, class_id: object) -> str:
    """The name, if this machine can draw it rightly, and else its class's id."""
    return name if _runs(name) else f"class {class_id}"


def line_height(size: int) -> int:
    return math.ceil((ASCENT + DESCENT) * size)


@lru_cache(maxsize=2048)
def lettering(text: str, size: int) -> Image.Image:
    """One line as a mask, with a margin. Rendering costs more than all other drawing, and names and scores repeat."""
    runs = [(run, _font(path, size)) for run, path in _runs(text) or [("?", DEFAULT_FONT)]]
    widths = [font.getlength(run) for run, font in runs]
    mask = Image.new("L", (math.ceil(sum(widths)) + size // 3, line_height(size)))
    for number, (run, font) in enumerate(runs):
        ImageDraw.Draw(mask).text((size // 6 + sum(widths[:number]), round(ASCENT * size)), run, 255, font, "ls")
    return mask


@lru_cache(maxsize=2048)
def _runs(text: str) -> list[tuple[str, str]]:
    """The text in pieces, each with its font's file. Empty if a letter cannot be drawn."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))  # A Mac spells Korean syllables letter by letter.
    if text.isascii() and text.isprintable():
        return [(text, DEFAULT_FONT)] if text else []
    if any(map(_needs_shaping, text)) and not features.check("raqm"):
        return []
    runs: list[tuple[str, str]] = []
    for letter in text:
        if runs and ord(letter) in _letters(runs[-1][1]):
            runs[-1] = (runs[-1][0] + letter, runs[-1][1])
        elif path := _font_with(letter):
            runs.append((letter, path))
        else:
            return []
    return runs


def _needs_shaping(letter: str) -> bool:
    """Whether Pillow's basic layout would put it in the wrong place."""
    right_to_left = unicodedata.bidirectional(letter) in ("R", "AL")
    return right_to_left or unicodedata.category(letter) == "Mc" or unicodedata.combining(letter) == VIRAMA


@cache
def _font_with(letter: str) -> str | None:
    if ord(letter) in _letters(DEFAULT_FONT):
        return DEFAULT_FONT
    for path in installed_fonts():
        try:
            if (face := _face(path)).scalable and face.get_char_index(ord(letter)):
                return path
        except (OSError, RuntimeError):  # A font that FreeType cannot read.
            continue
    return None


@cache
def installed_fonts() -> list[str]:
    """Plain sans-serif ones first. A last-resort font claims every letter, and draws it as a box."""
    from matplotlib.font_manager import findSystemFonts

    def rank(path: str) -> tuple[bool, bool, int, str]:
        name = Path(path).stem.lower()
        styled = any(word in name for word in ("bold", "italic", "oblique", "light", "thin", "black", "mono"))
        return styled, "sans" not in name, len(name), path

    return sorted((path for path in findSystemFonts() if "lastresort" not in path.lower()), key=rank)


def _face(path: str) -> Any:
    from matplotlib.ft2font import FT2Font

    return FT2Font(path)


@cache
def _letters(path: str) -> frozenset[int]:
    return frozenset(_face(path).get_charmap())


@lru_cache(maxsize=64)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
