"""`wbdetr predict` loses no result and drops no input."""

import errno
import os
import signal
import struct
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from stubs import Blobs, counts, entries, scene, walking, write_video

from wbdetr import UserError
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.inference.detections import Detections
from wbdetr.util.files import UNFINISHED

FORMATS = [[], ["--format", "coco"], ["--format", "yolo"]]


def photos(count):
    Path("in").mkdir()
    for number, frame in enumerate(walking(count)):
        Image.fromarray(frame).save(f"in/{number}.png")


def boxes_in(folder):
    return sum(len(table.boxes) for table in open_dataset(folder).splits.values())


def test_counts_are_printed_and_written_with_names_as_text(predict, capsys):
    Image.fromarray(scene((0, 0, 0, 255), (20, 0, 0, 255), (40, 0, 2, 255))).save("@a.png")
    Image.fromarray(scene()).save("b, c.png")
    assert predict("@a.png", "b, c.png") == 0
    assert counts() == [["file", "red", "grün", "'=blue()"], ["'@a.png", "2", "0", "1"], ["b, c.png", "0", "0", "0"]]
    assert [line.split() for line in capsys.readouterr().out.splitlines()[2:4]] == [["red", "2"], ["=blue()", "1"]]
    assert sorted(os.listdir("out")) == ["@a.jpg", "b, c.jpg", "counts.csv", "predictions.json"]


def test_classes_and_thresholds_by_class(predict, capsys):
    Image.fromarray(scene((0, 0, 0, 204), (20, 0, 1, 102), (40, 0, 2, 255))).save("a.png")
    assert predict("a.png", classes="red,grün", threshold="0.9,grün=0.3") == 0
    assert [row["name"] for row in entries()[0]["detections"]] == ["grün"] and counts()[1] == ["a.png", "0", "1"]
    for flags in ({"threshold": "0,5"}, {"threshold": "red=2"}, {"threshold": "cat=0.5"}, {"classes": "cat"}):
        assert predict("a.png", output_dir="never", **flags) == 2 and not os.path.exists("never")


@pytest.mark.parametrize(("flag", "said"), [("conf", "--threshold"), ("imgsz", "--image_size"), ("source", "no flag")])
def test_habits_get_the_right_suggestion(predict, capsys, flag, said):
    assert predict("a.png", **{flag: 1}) == 2 and said in capsys.readouterr().err


def test_odd_pictures_are_done_like_any_other(predict):
    photos(1)
    Image.fromarray(scene((0, 0, 0, 255), size=(14, 66_000))).save("in/wide.png")
    tags = [(0x112, 3, 1, b"\6\0\0\0"), (0x11A, 2, 3, b"72\0\0")]  # Sideways, and a resolution written as text.
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)
    picture = Image.fromarray(walking(1)[0])
    picture.save("in/exif.jpg", exif=exif)
    for name in ("n" * 251 + ".png", "a.jp2", "a.tga", "no_suffix", "a.jpg_large"):
        picture.save(f"in/{name}", None if name[-4] == "." else "PNG")
    pillow_heif.from_pillow(picture).save("in/IMG_7.HEIC")
    Path("in/notes.md").write_text("Not a picture.")
    assert predict("in") == 0
    assert len(entries()) == 9 and all(entry["detections"] for entry in entries())
    assert all(Image.open(f"out/{entry['picture']}").width for entry in entries())


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png"])
def test_every_page_is_done(predict, suffix):
    first, *rest = map(Image.fromarray, walking(3))
    first.save(f"scan.{suffix}", save_all=True, append_images=rest, lossless=True)
    assert predict(f"scan.{suffix}") == 0
    assert [(e["page"], e["picture"], e["detections"][0]["box"][0]) for e in entries()] == [
        (page, f"scan_page{page}.jpg", 2 * page) for page in range(3)
    ]
    assert [row[1] for row in counts()] == ["page", "0", "1", "2"]
    assert predict(f"scan.{suffix}", format="coco", output_dir="labelled") == 0 and boxes_in("labelled") == 3
    assert np.array_equal(Image.open("labelled/train2017/scan_page2.png"), rest[1])


@pytest.mark.parametrize("layout", FORMATS, ids=str)
def test_each_input_that_fails_is_named_and_costs_no_other(predict, capsys, monkeypatch, layout):
    def choking(self, pixels, blobs=Blobs.blobs):
        return 1 / 0 if pixels[10, 4:16, 0].all() else blobs(self, pixels)

    monkeypatch.setattr(Blobs, "blobs", choking)
    photos(5)
    Image.fromarray(scene()).save("in/photo.NEF", "TIFF")
    names = ["IMG_7.HEIC", "a.jxl", "empty.png", "clip.MTS"]
    for name in names:
        Path("in", name).write_bytes(b"")
    assert predict("in", *layout) == 2
    said = capsys.readouterr().err
    assert all(name in said for name in [*names, "photo.NEF", "2.png"]) and "6 of the files" in said
    assert [Path(entry["file"]).stem for entry in entries()] == ["0", "1", "3", "4"]
    assert not layout or boxes_in("out") == 4


def test_a_picture_that_cannot_be_drawn_keeps_its_detections(predict, capsys, monkeypatch):
    photos(2)
    write_video("in/clip.mp4", walking(3))
    monkeypatch.setattr(Detections, "draw", lambda *_: 1 / 0)
    assert predict("in") == 2 and capsys.readouterr().err.count("the drawn copy of") == 3
    assert [len(entry["detections"]) for entry in entries()] == [1] * 5 and "picture" not in entries()[0]


@pytest.mark.parametrize("layout", FORMATS, ids=str)
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, KeyboardInterrupt], ids=str)
def test_an_interruption_keeps_the_results_so_far_and_marks_the_folder(predict, monkeypatch, capsys, layout, how):
    def interrupting(self, pixels, blobs=Blobs.blobs):
        if pixels[10, 40:52, 0].all():
            if how is KeyboardInterrupt:
                raise how
            signal.raise_signal(how)
        return blobs(self, pixels)

    monkeypatch.setattr(Blobs, "blobs", interrupting)
    photos(40)
    assert predict("in", "--no_draw", *layout) == 130 and "Stopped early" in capsys.readouterr().out
    assert 12 <= len(entries()) == len(counts()) - 1 <= 20 and Path("out", UNFINISHED).exists()
    if layout:
        with pytest.raises(UserError):
            open_dataset("out")
        Path("out", UNFINISHED).unlink()
        assert boxes_in("out") == len(entries())


def test_a_full_disk_leaves_valid_files(predict, monkeypatch, capsys):
    class Cramped:
        def __init__(self, file):
            self.file = file

        def __getattr__(self, name):
            return getattr(self.file, name)

        def write(self, data):
            if (room := 1000 - self.file.tell()) <= 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self.file.write(data[:room])

    def cramped_open(path, *args, open=Path.open, **options):
        file = open(path, *args, **options)
        return Cramped(file) if path.name == "predictions.json" and args == ("wb",) else file

    photos(12)
    monkeypatch.setattr(Path, "open", cramped_open)
    assert predict("in", "--no_draw") == 2
    assert 3 < len(entries()) < 12 and f"keeps the first {len(entries())} results" in capsys.readouterr().err
    assert Path("out", UNFINISHED).exists()


def test_a_count_that_the_queries_cap_is_pointed_out_once(predict, capsys):
    for name in ("a.png", "b.png"):
        Image.fromarray(scene(*((x, y, 0, 255) for x in range(0, 70, 14) for y in (0, 20)))).save(name)
    assert predict("a.png", "b.png") == 0 and capsys.readouterr().err.count("fills all 10 queries") == 1


def test_a_file_comes_once_however_it_is_reached(predict):
    photos(2)
    os.symlink("in", "link")
    assert predict("in", "link", "./in/1.png") == 0 and [entry["file"] for entry in entries()] == [
        "in/0.png",
        "in/1.png",
    ]
