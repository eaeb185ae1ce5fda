"""Masks as people save them are read rightly, or refused by name."""

from pathlib import Path

import numpy as np
import pytest
from helpers import noise, real
from matplotlib.image import imsave
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from wbdetr import UserError
from wbdetr.projects.segment import masks
from wbdetr.projects.segment.data import open_masks, photos_in
from wbdetr.projects.segment.mask_files import read_mask

SIZE = (160, 200)
ImageDraw.Draw(_ring := Image.new("1", SIZE[::-1])).ellipse((20, 15, 180, 150), outline=1, width=35)
RING = np.array(_ring)
BAND = ndimage.binary_dilation(RING, iterations=4) & ~RING
PHOTO = np.array(Image.fromarray(noise(8, 8).numpy()).resize(SIZE[::-1]))
PHOTO[70:90, 28:46] = 0  # A part of the object that is black itself.
CELLS = np.arange(160)[:, None] // 8 * 25 + np.arange(200) // 8  # 500 squares, numbered from 0.
COLOURS = np.random.default_rng(0).integers(1, 256, (500, 3))


def picture(values, dtype=np.uint8):
    return Image.fromarray(np.asarray(values).astype(dtype))


def with_palette(numbers, colours):
    image = picture(numbers)
    image.putpalette([value for number in range(256) for value in colours.get(number, (0, 0, 0))])
    return image


def soft(radius):
    return picture(RING * 255).filter(ImageFilter.GaussianBlur(radius))


READABLE = {
    "white.png": picture(RING * 255).save,
    "white.jpg": picture(RING * 255).convert("RGB").save,
    "red.jpg": picture(RING[..., None] * [200, 0, 0]).save,
    "bits.png": Image.fromarray(RING).save,
    "ones.png": picture(RING).save,
    "deep.png": picture(RING * 65535, np.uint16).save,
    "palette.png": picture(RING[..., None] * [128, 0, 0]).quantize(2).save,
    "no_palette.png": with_palette(RING, {}).save,
    "voc.png": with_palette(RING + 255 * BAND, {1: (128, 0, 0), 255: (224, 224, 192)}).save,
    "soft.png": soft(1.5).save,
    "softer.png": soft(4).save,
    "stray_ones.png": picture(np.maximum(RING * 255, noise(*SIZE).numpy()[..., 0] < 9)).save,
    "probabilities.tif": picture(np.asarray(soft(2)) / 260 + 0.01, np.float32).save,
    "alpha.png": picture(np.dstack([PHOTO, 255 * RING])).save,
    "faint_alpha.png": picture(np.dstack([PHOTO, 100 * RING])).save,
    "cut_out.png": picture(PHOTO * RING[..., None]).save,
    "cut_out.jpg": picture(PHOTO * RING[..., None]).save,
    "imsave.png": lambda path: imsave(path, RING),
    "imsave.jpg": lambda path: imsave(path, RING),
    "imsave_numbered.png": lambda path: imsave(path, RING * (1 + CELLS % 40)),
    "imsave_magma.png": lambda path: imsave(path, RING, cmap="magma"),
    "background_1.png": picture(1 + RING).save,
    "background_minus_1.tif": picture(2 * RING - 1, np.int32).save,
    "numbered_to_2.png": picture(RING * (1 + CELLS % 2)).save,
    "numbered_to_40.png": picture(RING * (1 + CELLS % 40)).save,
    "numbered_to_255.png": picture(RING * (1 + CELLS % 255)).save,
    "numbered_to_500.png": picture(RING * (1 + CELLS), np.uint16).save,
    "numbered_from_2.png": picture(1 + RING * (1 + CELLS % 40)).save,
    "coloured.png": picture(RING[..., None] * COLOURS[CELLS]).save,
    "lossless.webp": lambda path: picture(RING * (1 + CELLS % 40)).save(path, lossless=True),
}
AMBIGUOUS = {
    "inverted.png": picture(~RING * 255).save,
    "inverted.jpg": picture(~RING * 255).save,
    "imsave_inverted.png": lambda path: imsave(path, ~RING),
    "object_1_background_2.png": picture(2 - RING).save,
    "oxford_pets.png": picture(2 - RING + BAND).save,
    "trimap.png": picture(255 * RING + 128 * BAND).save,
    "ignore_255.png": picture(RING + 255 * BAND).save,
    "all_ones.png": picture(np.ones(SIZE)).save,
    "numbered.jpg": picture(RING * (1 + CELLS % 40)).save,
    "two_greys.jpg": picture(RING * np.where(np.arange(200) < 100, 255, 90)).save,
    "cut_out_on_white.png": picture(np.where(RING[..., None], PHOTO, 255)).save,
    "the_photo.png": picture(PHOTO).save,
}


@pytest.fixture(autouse=True)
def photo(seeded_and_elsewhere):
    picture(PHOTO).save("photo.png")


@pytest.mark.parametrize("name", READABLE)
def test_masks_are_read_as_people_save_them(name):
    READABLE[name](name)
    found = read_mask(name, "photo.png", SIZE)
    assert (found != RING).mean() < 0.01 and found[70:90, 28:46].all()
    assert np.allclose(masks.box_of(masks.encode(found)), [20, 15, 181, 151], atol=2)


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_mask_with_two_readings_is_refused_by_name(name):
    AMBIGUOUS[name](name)
    with pytest.raises(UserError, match=name):
        read_mask(name, "photo.png", SIZE)


def test_an_empty_mask_from_matplotlib_is_empty_and_one_that_fills_half_the_edge_is_not_inverted():
    for mask in (np.zeros(SIZE, dtype=bool), np.broadcast_to(np.arange(200) > 60, SIZE)):
        imsave("mask.png", mask)
        assert (read_mask("mask.png", "photo.png", SIZE) == mask).all()


def test_inverted_masks_are_refused_even_where_each_object_touches_the_edge():
    person = np.zeros(SIZE, dtype=bool)
    person[40:, 50:150] = True
    for folder, image in (("images", picture(PHOTO)), ("masks", picture(~person * 255))):
        Path("data", folder).mkdir(parents=True)
        image.save(f"data/{folder}/a.png")
    with pytest.raises(UserError, match=r"seem inverted: .*a\.png"):
        open_masks("data")


def test_the_real_rings_have_holes():
    photos = photos_in(open_masks(str(real("rings") / "dataset")).split("test"))
    found = [masks.decode(rle) for photo in photos for rle in photo.masks]
    assert len(found) == 2 and all(0.01 < mask.mean() < 0.9 * ndimage.binary_fill_holes(mask).mean() for mask in found)
