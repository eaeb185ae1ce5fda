"""Draws the face of a fake card. Every part is random, and each card is marked SPECIMEN."""

import string
from collections.abc import Sequence
from functools import lru_cache
from random import Random

from PIL import Image, ImageDraw, ImageFont, ImageStat

from ...inference.drawing import Colour
from ...inference.lettering import bundled_font

WIDTH, HEIGHT, CORNER_RADIUS = 514, 324, 19  # ID-1, at six pixels to the millimetre.
GROUPS = {16: (4, 4, 4, 4), 15: (4, 6, 5)}
FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSansMono-Bold", "DejaVuSansMono-Oblique"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "STIXGeneral", "STIXGeneralBol", "cmb10", "cmss10", "cmtt10"),
)


def own_fonts() -> list[str]:
    return [str(bundled_font(name)) for name in FONTS]


def random_colour(random: Random, low: int = 0, high: int = 255) -> Colour:
    grey, spread = random.randint(low, high), random.choice((10, 40, 90))
    red, green, blue = (min(high, max(low, grey + random.randint(-spread, spread))) for _ in range(3))
    return red, green, blue


def blotches(random: Random, size: tuple[int, int], low: int = 0, high: int = 255) -> Image.Image:
    """One colour, a gradient, or clouds."""
    columns, rows = random.choice(((1, 1), (2, 1), (1, 2), (2, 2), (4, 3), (9, 6)))
    values = bytes(value for _ in range(columns * rows) for value in random_colour(random, low, high))
    return Image.frombytes("RGB", (columns, rows), values).resize(size, Image.Resampling.BILINEAR)


@lru_cache(maxsize=4096)
def _glyph(font: str, letter: str) -> Image.Image:
    """A letter's ink as a mask, between the lines that a digit reaches. It is drawn once, and stretched to fit."""
    face = ImageFont.truetype(font, 48)
    (left, _, right, _), (_, top, _, bottom) = face.getbbox(letter), face.getbbox("0123456789")
    mask = Image.new("L", (max(1, int(right - left)), max(1, int(bottom - top))))
    ImageDraw.Draw(mask).text((-left, -top), letter, 255, face)
    return mask


def _line(font: str, text: str, pitch: float, height: int, fill: float) -> Image.Image:
    """Evenly spaced letters as a mask. A zero covers `fill` of its place."""
    mask, scale = Image.new("L", (round(pitch * (len(text) + 1)), height)), fill * pitch / _glyph(font, "0").width
    for place, letter in enumerate(text):
        if letter != " ":
            width = max(1, min(round(pitch), round(_glyph(font, letter).width * scale)))
            glyph = _glyph(font, letter).resize((width, height), Image.Resampling.BILINEAR)
            mask.paste(glyph, (round(pitch * (place + 0.5) - width / 2), 0))
    return mask


def _print(card: Image.Image, random: Random, mask: Image.Image, x: int, y: int, embossed: bool = False) -> None:
    """In ink that stands out from what lies under it. Embossing adds a lit edge and a shadow."""
    under = ImageStat.Stat(card.crop((x, y, x + mask.width, y + mask.height)).convert("L")).mean[0]
    if embossed:
        dx, dy = random.choice((-2, -1, 1, 2)), random.choice((1, 2))
        card.paste(random_colour(random, 0, 50), (x + dx, y + dy), mask)
        card.paste(random_colour(random, 220, 255), (x - dx // 2, y - 1), mask)
    ink = random_colour(random, 0, int(under) - 85) if under > 128 else random_colour(random, int(under) + 85, 255)
    card.paste(ink, (x, y), mask)


def _decorate(card: Image.Image, random: Random, low: int, high: int) -> None:
    pen = ImageDraw.Draw(card, "RGBA")
    for _ in range(random.choice((0, 2, 5, 12))):
        x, y, reach = random.randint(0, WIDTH), random.randint(0, HEIGHT), random.randint(20, 260)
        colour, box = (
            (*random_colour(random, low, high), random.randint(60, 220)),
            (x - reach, y - reach, x + reach, y + reach),
        )
        if (kind := random.randrange(4)) == 0:
            pen.ellipse(box, colour)
        elif kind == 1:
            pen.ellipse(box, outline=colour, width=random.randint(1, 6))
        elif kind == 2:
            pen.line((x, 0, random.randint(0, WIDTH), HEIGHT), colour, random.randint(1, 60))
        else:
            pen.rectangle((0, y, WIDTH, y + reach // 4), colour)
    # A chip or a portrait on the left, and a made-up emblem on the right.
    x, y, width = random.randint(25, 60), random.randint(55, 80), random.randint(50, 90)
    pen.rounded_rectangle(
        (x, y, x + width, y + random.randint(42, 62)), 7, random_colour(random, 60, 230), (40, 40, 40)
    )
    centre = random.randint(420, 465), random.choice((random.randint(40, 95), random.randint(270, 285)))
    pen.regular_polygon(
        (*centre, random.randint(16, 34)), random.randint(3, 9), random.randrange(90), random_colour(random)
    )


def draw_card(random: Random, number: str, fonts: Sequence[str]) -> Image.Image:
    """RGBA, with rounded corners."""
    low = random.choice((0, 0, 60, 140, 190))
    high = min(255, low + random.randint(50, 110))
    card, font, embossed = blotches(random, (WIDTH, HEIGHT), low, high), random.choice(fonts), random.random() < 0.5
    _decorate(card, random, low, high)

    digits = iter(number)
    text = " ".join("".join(next(digits) for _ in range(count)) for count in GROUPS[len(number)])
    pitch, height, top = (
        WIDTH * random.uniform(0.74, 0.88) / len(text),
        random.randint(23, 32),
        random.randint(150, 195),
    )
    left = round((WIDTH - pitch * len(text)) * random.uniform(0.35, 0.65))
    _print(card, random, _line(font, text, pitch, height, random.uniform(0.72, 0.92)), left, top, embossed)

    def words(*lengths: int) -> str:
        return " ".join("".join(random.choices(string.ascii_uppercase, k=length)) for length in lengths)

    expiry = f"{random.randint(1, 12):02}/{random.randint(0, 99):02}"
    lines = (
        ("SPECIMEN", random.randint(18, 26), random.randint(20, 250), random.randint(14, 26)),
        (words(random.randint(4, 9)), random.randint(8, 14), random.randint(170, 260), random.randint(65, 120)),
        (expiry, random.randint(12, 17), random.randint(40, 300), top + height + random.randint(14, 24)),
        (words(random.randint(1, 7), random.randint(4, 9)), random.randint(12, 17), left, random.randint(280, 295)),
    )
    for line, size, x, y in lines:
        _print(
            card, random, _line(random.choice(own_fonts()), line, 0.95 * size, size, 0.75), x, y, embossed and y > top
        )

    outline = Image.new("L", card.size)
    ImageDraw.Draw(outline).rounded_rectangle((0, 0, WIDTH - 1, HEIGHT - 1), CORNER_RADIUS, 255)
    card.putalpha(outline)
    return card
