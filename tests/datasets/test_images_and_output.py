"""Deep and unusual images, and what we write for other programs."""

import csv
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import wbdetr
from PIL import Image
from scenes import photo, write, yolo

from wbdetr import UserError
from wbdetr.datasets.depth import to_bytes
from wbdetr.datasets.formats.discover import open_dataset, read_dataset
from wbdetr.datasets.formats.writing import write_coco, write_yolo
from wbdetr.datasets.images import load_pixels, opened, page_numbers, upright_size
from wbdetr.util.files import write_csv

RAMP = np.tile(np.arange(256), (16, 1))


def with_pixel(values, value):
    values[0, 0] = value
    return values


@pytest.mark.parametrize(
    "values",
    [
        (RAMP * 4).astype(np.uint16),
        (RAMP * 16).astype(np.uint16),
        (RAMP * 64).astype(np.uint16),
        (RAMP * 2 + 30000).astype(np.uint16),
        with_pixel(RAMP * 16, 65535).astype(np.uint16),
        (RAMP * 100_000 - 5_000_000).astype(np.int32),
        with_pixel(RAMP / 255, 1.02).astype(np.float32),
        with_pixel(RAMP / 255, np.nan).astype(np.float32),
        with_pixel(RAMP / 25 + 20, np.inf).astype(np.float32),
    ],
    ids=["10_bits", "12_bits", "14_bits", "narrow", "hot_pixel", "int32", "overshoot", "nan", "celsius"],
)
def test_deep_values_show_their_picture_as_arrays_and_files(values):
    Image.fromarray(values).save("deep.tif")
    assert np.abs(to_bytes(values) - RAMP)[1:].max() <= 1
    assert np.array_equal(load_pixels("deep.tif")[..., 0], to_bytes(values))


@pytest.mark.parametrize("factor", [1 / 255, 1, 1.0, 257])
def test_values_in_a_usual_range_are_not_stretched(factor):
    picture = np.dstack([RAMP // 2 + 20] * 3 + [RAMP])
    assert np.array_equal(to_bytes(picture * factor), picture)


def test_twelve_bit_colour_keeps_all_its_bits():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    picture = np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2])
    rows = b"".join(b"\0" + row.tobytes() for row in (picture * 16).astype(">u2"))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 256, 16, 16, 2, 0, 0, 0))
    write("deep.png", b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))
    write("deep.ppm", b"P6 256 16 65535\n" + (picture * 16).astype(">u2").tobytes())
    for name in ("deep.png", "deep.ppm"):
        assert np.abs(load_pixels(name).numpy() - picture).max() <= 1


@pytest.mark.parametrize(
    ("tags", "size"),
    [([(0x112, 3, 1, b"\6\0\0\0"), (0x11A, 2, 3, b"72\0\0")], (80, 40)), ([(0x112, 2, 4, b"top\0")], (40, 80))],
)
def test_a_mistyped_exif_tag_does_not_fail_a_photo(tags, size):
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    photo("odd.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4))
    with opened("odd.jpg") as image:
        assert upright_size(image) == load_pixels("odd.jpg").shape[:2] == size


def test_heic_jpeg_2000_and_later_pages():
    import pillow_heif

    photo("a.png", seed="a")
    picture = Image.open("a.png")
    pillow_heif.from_pillow(picture).save("a.HEIC", quality=95)
    picture.copy().save("a.jp2")
    Image.new("RGB", (9, 9)).save("a.tif", save_all=True, append_images=[picture])
    assert page_numbers("a.tif") == [0, 1] and page_numbers("a.png") == [0]
    for pixels in (load_pixels("a.HEIC"), load_pixels("a.jp2"), load_pixels("a.tif", page=1)):
        assert np.abs(pixels.numpy() - np.array(picture, dtype=int)).mean() < 6


@pytest.mark.filterwarnings("error")
def test_a_phones_200_megapixels_open():
    photo("small.jpg")
    content = Path("small.jpg").read_bytes()
    write("large.jpg", content.replace(struct.pack(">BHH", 8, 40, 80), struct.pack(">BHH", 8, 12240, 16320)))
    with opened("large.jpg") as image:
        assert upright_size(image) == (12240, 16320)


@pytest.fixture
def table():
    yolo("d", "abcde", text="1 0.5 0.5 0.25 0.5")
    write("d/classes.txt", "pear\nplum")
    Image.open("d/images/a.jpg").save("d/images/a.bmp")
    Path("d/images/a.jpg").unlink()
    Path("d/images/b.jpg").rename("d/images/b.JPG")
    return read_dataset("d").split("train")


@pytest.mark.parametrize("kind", ["yolo", "coco"])
def test_pre_labels_suit_the_tools_and_come_back_whole(table, kind):
    if kind == "yolo":
        write_yolo(table, Path("out"))
        assert set(yaml.safe_load(Path("out/data.yaml").read_text())) == {"train", "val", "names"}
        listed = [line for name in ("train", "val") for line in Path(f"out/{name}.txt").read_text().split()]
        assert sorted(listed) == ["./images/a.png", *(f"./images/{name}.jpg" for name in "bcde")]
        assert Path("out/classes.txt").read_text() == "pear\nplum\n" and Path("out/labels/a.txt").exists()
    else:
        write_coco({"train": table}, Path("out"), keep_ids=False, model_labelled=True)
        written = json.loads(Path("out/annotations/instances_train2017.json").read_text())
        assert [each["id"] for each in written["categories"]] == [1, 2] and Path("out/images/train2017/a.png").exists()
    for folder in ("out", shutil.copytree("out", "links_resolved")):
        again = read_dataset(folder)
        assert again.model_labelled and list(again.splits) == ["train"] and not again.warnings
        assert np.allclose(again.split("train").boxes, table.boxes) and again.split("train").labels.tolist() == [1] * 5


def test_a_stopped_conversion_does_not_open_as_a_dataset(table, monkeypatch):
    def copy_until_val(source, to):
        if "val2017" in str(to):
            raise OSError(28, "No space left on device")
        Path(to).write_bytes(Path(source).read_bytes())

    monkeypatch.setattr(shutil, "copyfile", copy_until_val)
    assert wbdetr("convert", data="d", output_dir="out") == 2
    for data in ("out", "out/annotations/instances_train2017.json"):
        with pytest.raises(UserError, match="never finished"):
            open_dataset(data)


def test_text_stays_text_in_a_spreadsheet():
    write_csv(Path("t.csv"), [["=1+1", "@a", " -b", -3, "dañado, sí"]])
    with open("t.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["'=1+1", "'@a", "' -b", "-3", "dañado, sí"]]
