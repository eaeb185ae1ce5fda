"""Every object stays visible, and every caption that is drawn can be read."""

import itertools
import math

import numpy as np
import pytest
from PIL import Image
from stubs import scene

from wbdetr.inference import lettering
from wbdetr.inference.captions import place_captions
from wbdetr.inference.drawing import distinct_colours, draw_labelled
from wbdetr.inference.lettering import bundled_font, legible

RED = (255, 0, 0)


def crowd(count, side):
    corners = np.random.default_rng(0).integers(0, [640 - side, 480 - side], (count, 2))
    return np.hstack([corners, corners + side])


@pytest.mark.parametrize(("count", "side"), [(3, 20), (60, 60), (150, 20), (700, 12)])
def test_captions_touch_their_objects_and_cover_neither_each_other_nor_objects(count, side):
    boxes, extents = crowd(count, side), ((80, 15), (50, 15))
    places, layers = place_captions(boxes, [extents] * count, (640, 480)), np.zeros((480, 640), int)
    for number, (x, y, brief) in places.items():
        (width, height), (x1, y1, x2, y2) = extents[brief], boxes[number]
        assert x1 - width < x < x2 and y1 - height <= y <= y2 and x + width <= 640 and y + height <= 480
        layers[y : y + height, x : x + width] += 1
    assert layers.max() == 1 and max(layers[y1:y2, x1:x2].mean() for x1, y1, x2, y2 in boxes) <= 0.12
    assert len(places) >= min(count, 30) and any(place.brief for place in places.values()) == (count > 3)


def red_share(picture):
    return (np.array(picture) == RED).all(2).mean()


def test_a_legend_names_what_has_no_caption():
    def drawn(boxes, **options):
        names, colours = ["a long name"] * len(boxes), [RED] * len(boxes)
        return draw_labelled(Image.new("RGB", (640, 480)), boxes, names, colours, **options)

    few, many = [[100, 100, 200, 200]], crowd(400, 14).tolist()
    assert drawn(few).size == drawn([]).size == drawn(many, keep_size=True).size == (640, 480)
    for picture in (drawn(many), drawn(few, captions=False)):
        assert picture.height > 480 and red_share(picture.crop((0, 480, 640, picture.height))) > 0.03
    above_the_box = (100, 85, 200, 100)
    assert red_share(drawn(few).crop(above_the_box)) > 0.3 and not red_share(
        drawn(few, captions=False).crop(above_the_box)
    )


def test_a_small_image_is_enlarged_with_its_boxes(finder, predict):
    found = finder.predict(scene((30, 30, 0, 255)))
    picture = found.draw()
    assert picture.size == (7 * 96, 7 * 64) and picture.getpixel((7 * 30, 7 * 36)) == distinct_colours([90])[0]
    found.original.picture().save("a.png")
    assert predict("a.png", "--no_captions") == 0 and Image.open("out/a.jpg").height > 7 * 64


def test_the_classes_in_one_picture_have_colours_that_differ():
    colours = distinct_colours([1, 35, 56, 77, 90, 46, 67])
    assert min(math.dist(*pair) for pair in itertools.combinations(colours, 2)) > 70


@pytest.fixture
def install(monkeypatch):
    def forget():
        for cached in (lettering._runs, lettering._font_with, lettering.lettering):
            cached.cache_clear()

    def install(*fonts):
        monkeypatch.setattr(lettering, "installed_fonts", lambda: list(map(str, fonts)))
        forget()

    yield install
    forget()


def test_a_name_is_drawn_in_a_font_that_has_it_or_else_by_its_id(install):
    install()
    assert [legible(name, 7) for name in ("猫", "고양이", "แมว", "बिल्ली", "の 1")] == ["class 7"] * 5
    assert legible("dañado Ж", 7) == "dañado Ж"
    install(__file__, bundled_font("STIXGeneral"))  # It has this one Japanese letter.
    assert legible("の 1", 7) == "の 1" and legible("の猫", 7) == "class 7"
    font = lettering._font(str(bundled_font("STIXGeneral")), 20)
    assert np.sum(lettering.lettering("の", 20)) == sum(font.getmask("の")) > 0


def test_a_name_that_would_be_laid_out_wrongly_is_drawn_by_its_id(install, monkeypatch):
    install()
    monkeypatch.setattr(lettering.features, "check", lambda _: False)
    assert legible("חתול", 7) == "class 7"
