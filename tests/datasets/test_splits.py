"""A run's tables: no leaks, a split that lasts, and a quick start on a slow disk."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import tiny_config, wbdetr
from PIL import Image
from scenes import coco, photo, splits_of, stems, write, yolo

from wbdetr import UserError
from wbdetr.datasets import headers
from wbdetr.datasets.formats import discover
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.datasets.splits import Earlier, refuse_crowded, scored_table, training_data

TWENTY = [f"p{n:02}" for n in range(20)]


def unsplit(root, names=TWENTY, classes="pear", **options):
    yolo(root, names, **options)
    write(f"{root}/classes.txt", classes)


def split(root="d"):
    unsplit(root, "ab", folder="train")
    yolo(root, "c", "val", "0 0.3 0.4 0.2 0.2")


def run_data(data, earlier=None, **settings):
    return training_data(tiny_config(coco_path=data, **settings), 0, earlier)


COPIES = {
    "bytes": lambda source, to: shutil.copy(source, f"{to}.jpg"),
    "metadata": lambda source, to: write(
        f"{to}.jpg", (lambda b: b[:2] + b"\xff\xfe\0\4hi" + b[2:])(Path(source).read_bytes())
    ),
    "png": lambda source, to: Image.open(source).save(f"{to}.png"),
    "resized": lambda source, to: Image.open(source).resize((120, 60)).save(f"{to}.jpg", quality=85),
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_scored_image_is_not_trained_on_in_the_data_or_through_mix(kind, capsys):
    split()
    unsplit("m", "xy")
    for place in ("d/{}/train/again", "m/{}/again"):
        COPIES[kind]("d/images/val/c.jpg", place.format("images"))
        shutil.copy("d/labels/val/c.txt", place.format("labels") + ".txt")
    data = run_data("d", mix="m")
    assert stems(data.train) == list("abxy") and stems(data.val) == ["c"]
    assert capsys.readouterr().err.count("Left out 1 of") == 2


def test_an_unsplit_mix_trains_whole_with_its_new_classes_and_without_variants_of_val():
    split()
    unsplit("m", ["c", "c_jpg.rf.12ab", *"vwxy"], "plum\nPEAR")
    data = run_data("d", mix="m")
    assert set(stems(data.train)) == set("abcvwxy") and data.train.classes == data.val.classes == [
        (0, "pear"),
        (1, "plum"),
    ]
    assert np.bincount(data.train.labels).tolist() == [5, 5]
    assert run_data("d", mix="m", classes="pear").train.classes == [(0, "pear")]


@pytest.mark.parametrize("pattern", ["{}_jpg.rf.{}f3", "{}_aug_{}", "aug_{1}_{0}", "{} ({})", "{}_rot9{}", "v{1}/{0}"])
def test_the_automatic_split_keeps_a_photos_versions_together(pattern):
    originals = TWENTY if "(" in pattern else []
    unsplit("d", originals + [pattern.format(name, n) for name in TWENTY for n in (1, 2)])
    train, val = ({name for name in TWENTY for stem in stems(table) if name in stem} for table in run_data("d")[:2])
    assert len(val) == 4 and not train & val


def test_copies_stay_together_and_a_numbered_series_does_not():
    unsplit("d", ["cat", *(f"cat ({n})" for n in range(19))])
    assert len(run_data("d").val) == 4
    unsplit("e", TWENTY + [f"q{n:02}" for n in range(20)])
    for n in range(20):
        shutil.copy(f"e/images/p{n:02}.jpg", f"e/images/q{n:02}.jpg")
    val = stems(run_data("e").val)
    assert len(val) == 8 and len({name[1:] for name in val}) == 4


def test_a_run_keeps_its_split_when_files_are_added_renamed_or_moved():
    unsplit("d")
    first = run_data("d")
    saved, held = json.loads(json.dumps(first.split)), stems(first.val)
    unsplit("d", [f"new{n}" for n in range(30)])
    os.rename("d", "moved")
    for path in list(Path("moved").glob(f"*/{held[0]}.*")):
        path.rename(path.with_stem("zz"))
    resumed = run_data("moved", Earlier(saved, "d", resumed=True))
    assert stems(resumed.val) == [*held[1:], "zz"] and len(resumed.train) == 46
    assert resumed.fingerprint == first.fingerprint
    tuned = stems(run_data("moved", Earlier(saved, "d")).val)
    assert [name for name in tuned if not name.startswith("new")] == stems(resumed.val) and len(tuned) > 4


def test_a_released_run_keeps_the_split_that_its_release_gave_it():
    unsplit("d", [f"{name}_jpg.rf.{n}" for name in "abcde" for n in (1, 2)])
    assert stems(run_data("d", Earlier(None, "d", resumed=True)).val) == ["a_jpg.rf.1", "d_jpg.rf.1"]


def test_the_fingerprint_follows_vals_boxes_names_and_pixels():
    split()
    seen = [run_data("d").fingerprint]
    for change in (
        lambda: write("d/labels/val/c.txt", "0 0.3 0.4 0.2 0.21"),
        lambda: write("d/classes.txt", "plum"),
        lambda: photo("d/images/val/c.jpg", seed="other"),
        lambda: yolo("d", "e", "val", ""),
        lambda: yolo("d", "f", "train"),
    ):
        change()
        seen.append(run_data("d").fingerprint)
    assert len(set(seen)) == 5 and seen[-1] == seen[-2]


def test_unsplit_data_is_scored_whole_unless_it_is_the_runs_own():
    unsplit("d")
    unsplit("other")
    shutil.copytree("d", "copy")
    first = run_data("d")
    for data, expected in (("other", TWENTY), ("d", stems(first.val)), ("copy", stems(first.val))):
        assert stems(scored_table(tiny_config(coco_path=data), 0, Earlier(first.split, "d"))) == expected
    assert stems(scored_table(tiny_config(coco_path="d/classes.txt"), 0, Earlier(None, "d"))) == stems(first.val)


@pytest.mark.parametrize(("data", "name"), [("d", "test"), ("d/annotations/image_info_test-dev2017.json", "val")])
def test_cocos_test_dev_opens_without_boxes(data, name):
    for part in ("train", "val"):
        coco(f"d/annotations/instances_{part}2017.json", ["1.jpg"], f"d/{part}2017")
    for file, names in (("test", ["1.jpg", "2.jpg", "3.jpg"]), ("test-dev", ["1.jpg", "3.jpg"])):
        coco(path := Path(f"d/annotations/image_info_{file}2017.json"), names, "d/test2017")
        write(path, json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key[0] != "a"}))
    table = scored_table(tiny_config(coco_path=data, split=name), 0, Earlier({}, "d"))
    assert stems(table) == ["1", "3"] and "test2017" in table.paths[0] and table.classes and not len(table.labels)
    assert set(splits_of("d")) == {"train", "val"}


def test_what_cannot_be_learned_or_scored_is_named(capsys):
    split()
    write("d/classes.txt", "pear\nplum")
    write("d/labels/val/c.txt", "1 .5 .5 .2 .2")
    run_data("d")
    assert "cannot be learned" in (said := capsys.readouterr().err) and "plum" in said
    write("d/labels/val/c.txt", "")
    with pytest.raises(UserError, match="no boxes to score"):
        run_data("d")


def test_thousands_of_objects_get_advice():
    split()
    write("d/labels/train/b.txt", "".join(f"0 {0.1 + n / 4000} .5 .1 .1\n" for n in range(2500)))
    with pytest.raises(UserError, match=r"b\.jpg holds 2,500 .* --tile"):
        refuse_crowded(*run_data("d")[:2], tile=0)


def test_inspect_finds_no_problem_only_where_there_is_none(capsys):
    def inspect():
        return wbdetr("inspect", data="d", output_dir="out"), "".join(capsys.readouterr())

    unsplit("d", TWENTY, "pear\nPear", folder="train")
    yolo("d", "abc", "val")
    assert (result := inspect())[0] == 0 and "No problems found" in result[1]
    shutil.copy("d/images/train/p01.jpg", "d/images/train/p02.jpg")
    Image.open("d/images/train/p03.jpg").save("d/images/val/a.jpg", quality=90)
    write("d/labels/val/a.txt", "0 .2 .2 .1 .1")
    write("d/labels/train/p04.txt", "1 .2 .2 .1 .1")
    code, said = inspect()
    assert code == 0 and "No problems" not in said
    for finding in ("p02.jpg of p01.jpg", "a.jpg of p03.jpg", "pear and Pear", "learn: Pear (1)", "score: Pear (0)"):
        assert finding in said
    write("d/images/val/b.jpg", Path("d/images/val/b.jpg").read_bytes()[:-300])
    assert (result := inspect())[0] == 2 and "b.jpg" in result[1]


@pytest.fixture
def opens(monkeypatch, tmp_path):
    """Makes each header slow to read, and lists the threads that read one."""
    threads, read = [], headers._read_header

    def slowly(path):
        threads.append(threading.get_ident())
        time.sleep(0.003)
        return read(path)

    monkeypatch.setattr(headers, "_read_header", slowly)
    monkeypatch.setattr(headers, "LEAST_CACHED", 10)
    monkeypatch.setattr(headers, "SETTLED_SECONDS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return threads


def test_slow_headers_are_read_in_threads_and_then_only_if_they_changed(opens):
    unsplit("d", [f"p{n}" for n in range(100)])
    files, first = sorted(Path("d").rglob("*")), splits_of("d")
    assert len(opens) == 100 and len(set(opens)) > 1
    assert splits_of("d") == first and len(opens) == 100 and sorted(Path("d").rglob("*")) == files
    before = os.stat("d/images/p7.jpg")
    Image.new("RGB", (33, 22)).save("d/images/p7.jpg")
    os.utime("d/images/p7.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [22, 33] in np.concatenate([table.sizes for table in open_dataset("d").splits.values()]).tolist()
    assert len(opens) == 101


def test_a_damaged_or_unwritable_cache_only_costs_time(opens):
    unsplit("d")
    first = splits_of("d")
    (cache,) = Path("cache/wbdetr").iterdir()
    write(cache, cache.read_bytes()[:200])
    assert splits_of("d") == first and len(opens) == 40
    shutil.rmtree("cache")
    write("cache", "not a folder")
    assert splits_of("d") == first


def test_waiting_processes_get_word_until_the_data_is_ready(monkeypatch):
    sent, two_words = [], threading.Event()

    def send(value):
        sent.append(value)
        if len(sent) == 2:
            two_words.set()
        return value

    monkeypatch.setattr(discover, "SECONDS_BETWEEN_WORDS", 0.001)
    monkeypatch.setattr(discover.distributed, "from_main", send)
    assert discover.on_main(lambda: two_words.wait(60) and "tables") == "tables"
    assert sent[:2] == [None, None] and sent[-1] == "tables"
    monkeypatch.setattr(discover.distributed, "is_main", lambda: False)
    monkeypatch.setattr(discover.distributed, "from_main", lambda _: sent.pop(0))
    assert discover.on_main(pytest.fail) == "tables" and not sent
