"""Datasets as labelling tools and people really save them."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import TINY, real, wbdetr
from PIL import Image

from wbdetr import UserError
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.datasets.images import load_pixels

NAMES = ["dañado", "no"]
# Five 80 x 40 images: name to (class, xyxy). Every format below says just this.
TRUTH = {f"été {n}": [(NAMES[n % 2], (8.0 + n, 4.0, 40.0, 30.0))] for n in range(4)} | {"été 4": []}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def pictures(folder, names=TRUTH, size=(80, 40)):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", size).save(folder / f"{name}.jpg")


def coco_json(names=TRUTH, ids=(0, 7)):
    rows = [
        {"id": 0, "image_id": name, "category_id": ids[NAMES.index(label)], "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for name in names
        for label, (x1, y1, x2, y2) in TRUTH[name]
    ]
    images = [{"id": name, "file_name": f"C:\\shots\\{name}.jpg", "width": 80, "height": 40} for name in names]
    categories = [{"id": number, "name": name} for number, name in zip(ids, NAMES, strict=True)]
    return {"images": images, "annotations": rows, "categories": categories}


def coco(root):
    pictures(root / "images")
    write(root / "result.json", json.dumps(coco_json(), ensure_ascii=False, indent=1))


def yolo_labels(folder, names=TRUTH):
    for name in names:
        rows = (
            (NAMES.index(c), (x1 + x2) / 160, (y1 + y2) / 80, (x2 - x1) / 80, (y2 - y1) / 40)
            for c, (x1, y1, x2, y2) in TRUTH[name]
        )
        write(folder / f"{name}.txt", "".join(" ".join(map(str, row)) + "\n" for row in rows))


def yolo(root):
    pictures(root / "images")
    yolo_labels(root / "labels")
    write(root / "labels/classes.txt", "\n".join(NAMES) + "\n\n")


def ultralytics(root):
    for split, names in (("train", list(TRUTH)[2:]), ("valid", list(TRUTH)[:2])):
        pictures(root / split / "images", names)
        yolo_labels(root / split / "labels", names)
    write(
        root / "data.yaml",
        "path: /away\ntrain: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [dañado, no]\n",
    )


def darknet(root):
    pictures(root / "obj_train_data")
    yolo_labels(root / "obj_train_data")
    write(root / "obj.names", "\n".join(NAMES))
    write(root / "train.txt", "".join(f"data/obj_train_data/{name}.jpg\n" for name in TRUTH))


def voc(root):
    pictures(root / "JPEGImages")
    for name, found in TRUTH.items():
        corners = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        part = f"<part><name>head</name>{corners.format(1, 1, 2, 2)}</part>"
        inside = "".join(f"<object><name>{label}</name>{part}\n{corners.format(*box)}</object>" for label, box in found)
        write(
            root / f"Annotations/{name}.xml",
            f"<annotation>\n<filename>old.jpg</filename><size><width>0</width></size>{inside}</annotation>",
        )


def wheat_2020(root, separator=","):
    pictures(root / "train")
    rows = [["Image_ID", "Width", "Height", "BBox"]]
    rows += [
        [name, "80", "40", f'"[{x1}, {y1}, {x2 - x1}, {y2 - y1}]"']
        for name in TRUTH
        for _, (x1, y1, x2, y2) in TRUTH[name]
    ]
    write(root / "train.csv", "".join(separator.join(row) + "\n" for row in rows))


def wheat_2020_from_a_spreadsheet(root):
    wheat_2020(root, ";")
    write(root / "train.csv", "sep=;\nField trial;;;\n" + (root / "train.csv").read_text() + ";;;\n")


def wheat_2021(root):
    pictures(root / "images")
    rows = (
        f"{name},{';'.join(' '.join(map(str, box)) for _, box in found) or 'no_box'},1\n"
        for name, found in TRUTH.items()
    )
    write(root / "train.csv", "image_name,BoxesString,domain\n" + "".join(rows))


def contents(dataset):
    assert not dataset.problems()
    found = {}
    for table in dataset.splits.values():
        for image, path in enumerate(table.paths.tolist()):
            boxes, labels = table.objects(image)
            pairs = zip(labels, boxes.round(3).tolist(), strict=True)
            found[path.rpartition("/")[2].rpartition(".")[0]] = [(table.classes[c].name, tuple(b)) for c, b in pairs]
    return found


def text_files(root):
    return [path for path in root.rglob("*.*") if path.suffix != ".jpg"]


def as_windows_saves_it(root):
    for path in text_files(root):
        write(path, b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def as_a_mac_zips_it(root):
    for path in list(root.rglob("*.*")):
        write(path.with_name(f"._{path.name}"), b"\0\5\26\7")
        write(root / "__MACOSX" / path.name, b"\0\5\26\7")
    for path in list(root.rglob("é*.jpg")):
        path.rename(path.with_name(path.name.replace("é", "e\u0301").replace(".jpg", ".JPG")))


WRITERS = [coco, yolo, ultralytics, darknet, voc, wheat_2020, wheat_2020_from_a_spreadsheet, wheat_2021]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("resave", [None, as_windows_saves_it, as_a_mac_zips_it])
def test_every_format_gives_the_same_boxes_and_survives_conversion(tmp_path, writer, resave):
    writer(tmp_path / "data")
    if resave:
        resave(tmp_path / "data")
    expected = TRUTH
    if "wheat" in writer.__name__:
        expected = {name: [("wheat", box) for _, box in found] for name, found in TRUTH.items()}
    assert wbdetr("convert", data="data", output_dir="out") == 0
    original, converted = open_dataset("data"), open_dataset("out")
    for dataset in (original, converted):
        assert {name.replace("e\u0301", "é"): found for name, found in contents(dataset).items()} == expected
    assert converted.classes == original.classes
    assert len(converted.splits["val"]) == (2 if writer is ultralytics else 1)


@pytest.mark.parametrize("writer", [coco, yolo, ultralytics, voc, wheat_2020])
def test_another_encoding_is_named_and_never_misread(tmp_path, writer):
    writer(tmp_path / "data")
    for path in text_files(tmp_path / "data"):
        write(path, path.read_text().encode("cp1252"))
    with pytest.raises(UserError, match=r"UTF-8|encoding"):
        open_dataset("data")


@pytest.mark.parametrize(
    "row",
    ["0.0 0.3 0.425 0.4 0.65 0.97", "0,0.3,0.425,0.4,0.65", "0\t0,3\t0,425\t0,4\t0,65", "0 0.1 0.1 0.5 0.2 0.3 0.75"],
    ids=["float_class_and_score", "commas", "decimal_commas", "outline"],
)
def test_yolo_rows_as_scripts_write_them(tmp_path, row):
    yolo(tmp_path / "data")
    write(tmp_path / "data/labels/été 0.txt", f"\n{row}\n\n")
    assert contents(open_dataset("data")) == TRUTH


def change_json(change):
    def spoil(root):
        change(data := coco_json())
        write(root / "result.json", json.dumps(data))

    return spoil


@pytest.mark.parametrize(
    ("writer", "spoil", "said"),
    [
        (
            coco,
            lambda root: write(root / "result.json", json.dumps(coco_json())[:-50]),
            "result.json is not valid JSON",
        ),
        (coco, change_json(lambda data: data["annotations"][1].update(category_id=4711)), "4711"),
        (coco, change_json(lambda data: data["annotations"][1].update(image_id=4711)), "4711"),
        (coco, change_json(lambda data: data["annotations"][1].update(bbox=[1, 2])), "result.json"),
        (coco, change_json(lambda data: data["images"][1].update(id="été 0")), "two images"),
        (coco, lambda root: (root / "images/été 3.jpg").unlink(), "été 3"),
        (coco, lambda root: pictures(root / "images", ["été 1"], (40, 20)), "été 1.jpg is 40x20, not 80x40"),
        (coco, lambda root: pictures(root / "images", ["été 1"], (40, 80)), "EXIF"),
        (coco, lambda root: shutil.copy(root / "result.json", root / "result_old.json"), "result_old.json"),
        (coco, yolo, "several sets"),
        (coco, lambda root: (root / "result.json").unlink(), "no annotations"),
        (yolo, lambda root: write(root / "labels/été 1.txt", "\n15 .5 .5 .2 .2"), "été 1.txt, line 2: class 15"),
        (yolo, lambda root: write(root / "labels/été 1.txt", "0 30 20 10 10"), "pixels"),
        (yolo, lambda root: write(root / "labels/été 1.txt", "0 .5 .5 .2"), "été 1.txt, line 1"),
        (yolo, lambda root: write(root / "labels/classes.txt", "a\n\nb"), "blank line"),
        (yolo, lambda root: (root / "images/été 3.jpg").unlink(), "été 3"),
        (voc, lambda root: write(root / "Annotations/été 0.xml", ""), "été 0.xml is not valid XML"),
        (voc, lambda root: shutil.copytree(root / "Annotations", root / "backup"), "both label"),
        (
            wheat_2021,
            lambda root: write(root / "train.csv", "image_name,BoxesString\nété 0,1 2 3"),
            "train.csv, line 2",
        ),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, capsys, writer, spoil, said):
    writer(tmp_path / "data")
    spoil(tmp_path / "data")
    assert wbdetr("convert", data="data", output_dir="out") == 2
    assert said in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_file_picks_one_of_several_candidates_and_images_may_lie_elsewhere(tmp_path):
    coco(tmp_path / "data")
    yolo(tmp_path / "data")
    assert contents(open_dataset("data/result.json")) == contents(open_dataset("data/labels/classes.txt")) == TRUTH
    (tmp_path / "data/images").rename(tmp_path / "photos")
    assert contents(open_dataset("data/result.json", "photos")) == TRUTH


def test_stray_boxes_are_mended_or_dropped_in_one_summary(tmp_path):
    coco(tmp_path / "data")
    strays = [[70, -6, 20, 20], [30, 30, 0, 5], [200, 5, 5, 5], [20, 20, -10, -10]]
    rows = [{"image_id": "été 4", "category_id": 7, "bbox": box} for box in strays]
    change_json(lambda data: data["annotations"].extend(rows))(tmp_path / "data")
    dataset = open_dataset("data")
    assert contents(dataset)["été 4"] == [("no", (70, 0, 80, 14)), ("no", (10, 10, 20, 20))]
    (warning,) = dataset.warnings
    assert "Clipped 1" in warning and "Dropped 2" in warning and "été 4.jpg" in warning


def test_the_sources_splits_are_kept_even_if_they_number_classes_differently(tmp_path):
    names = list(TRUTH)
    for split, part, ids in (("train", names[:2], (1, 2)), ("valid", names[2:3], (2, 1)), ("test", names[3:], (5, 6))):
        pictures(tmp_path / "data" / split, part)
        write(tmp_path / "data" / split / "_annotations.coco.json", json.dumps(coco_json(part, ids)))
    dataset = open_dataset("data")
    assert {split: table.ids.tolist() for split, table in dataset.splits.items()} == {
        "train": names[:2],
        "val": names[2:3],
        "test": names[3:],
    }
    assert contents(dataset) == TRUTH and dataset.classes == [(1, "dañado"), (2, "no")]
    assert wbdetr(cfg=TINY, data="data", epochs=1, output_dir="run") == 0
    assert wbdetr("--eval", resume="run", split="test", output_dir="out") == 0
    assert {row["image_id"] for row in json.loads((tmp_path / "out/detections.json").read_text())} == set(names[3:])


def test_a_made_split_is_announced_and_the_same_in_every_format(tmp_path):
    coco(tmp_path / "a")
    voc(tmp_path / "b")
    first, second = open_dataset("a"), open_dataset("b")
    assert first.splits["val"].ids.tolist() == second.splits["val"].ids.tolist() and "held out" in first.notes[0]


def test_frames_of_many_clips_may_share_their_names(tmp_path):
    for clip in ("a", "b"):
        pictures(tmp_path / "data/images" / clip)
        yolo_labels(tmp_path / "data/labels" / clip)
    write(tmp_path / "data/labels/b/été 0.txt", "")
    write(tmp_path / "data/classes.txt", "\n".join(NAMES))
    assert wbdetr("convert", data="data", output_dir="out") == 0
    assert sorted(map(len, contents(open_dataset("out")).values())) == [0] * 3 + [1] * 7


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_rotated_photos_are_read_and_converted_upright(tmp_path, orientation, suffix):
    yolo(tmp_path / "data")
    (tmp_path / "data/images/été 0.jpg").unlink()
    upright = Image.new("RGB", (80, 40))
    upright.paste("white", (0, 0, 16, 16))
    turns = [
        None,
        "FLIP_LEFT_RIGHT",
        "ROTATE_180",
        "FLIP_TOP_BOTTOM",
        "TRANSPOSE",
        "ROTATE_90",
        "TRANSVERSE",
        "ROTATE_270",
    ]
    stored = upright.transpose(Image.Transpose[turn]) if (turn := turns[orientation - 1]) else upright
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored.save(path := tmp_path / f"data/images/été 0.{suffix}", exif=exif)
    assert contents(open_dataset("data")) == TRUTH and wbdetr("convert", data="data", output_dir="out") == 0
    (copy,) = tmp_path.glob("out/*/été 0.*")
    for pixels in (load_pixels(path).numpy(), np.array(Image.open(copy)), load_pixels(copy).numpy()):
        assert np.abs(pixels.astype(int) - np.array(upright)).max() < 20


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (4, 4), 100), (100, 100, 100)),
        ("deep.png", Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)), (100, 100, 100)),
        ("float.tif", Image.new("F", (4, 4), 0.2), (51, 51, 51)),
        ("palette.png", Image.new("RGB", (4, 4), (0, 51, 255)).convert("P"), (0, 51, 255)),
        ("clear.png", Image.new("RGBA", (4, 4), (9, 9, 9, 0)), (255, 255, 255)),
        ("print.jpg", Image.new("CMYK", (4, 4), (0, 255, 255, 0)), (255, 0, 0)),
    ],
)
def test_every_mode_gives_what_a_person_sees(name, image, colour):
    image.save(name)
    torch.testing.assert_close(
        load_pixels(name), torch.tensor(colour, dtype=torch.uint8).expand(4, 4, 3), atol=2, rtol=0
    )


def test_large_photos_are_decoded_small_and_huge_ones_refused(monkeypatch):
    Image.new("RGB", (1600, 1200)).save("large.jpg")
    assert load_pixels("large.jpg", scale=0.2).shape == (300, 400, 3)
    monkeypatch.setattr("wbdetr.datasets.images.MOST_PIXELS", 1000)
    with pytest.raises(UserError, match=r"large\.jpg has over"):
        load_pixels("large.jpg")


def test_inspect_counts_draws_and_lists_every_problem(tmp_path, capsys):
    coco(tmp_path / "data")
    assert wbdetr("inspect", data="data", output_dir="out") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["images", "4", "1", "5"] in lines and ["box", "height", *["26"] * 5] in lines
    assert next(line for line in lines if line[:1] == ["dañado"])[-1] == "2"
    assert np.array(Image.open("out/samples.jpg")).std() > 10
    (tmp_path / "data/images/été 3.jpg").unlink()
    write(tmp_path / "data/images/été 2.jpg", "not a picture")
    assert wbdetr("inspect", data="data", output_dir="out") == 2
    error = capsys.readouterr().err
    assert "été 3" in error and error.count("été 2.jpg") == 1


@pytest.mark.parametrize(
    ("folder", "images", "boxes"),
    [
        ("formats/cvat/coco", 100, 273),
        ("formats/cvat/voc", 100, 273),
        ("formats/cvat/yolo", 100, 273),
        ("formats/roboflow_yolo", 12, 103),
        ("formats/label_studio_yolo", 3, 975),
        ("formats/voc", 12, 206),  # Two more have no area.
        ("wheat/kaggle2020", 8, 246),
        ("wheat/gwhd2021", 7, 158),
    ],
)
def test_real_exports_have_their_counts_and_train(folder, images, boxes):
    places = {"data": real(folder), "images": real("formats/cvat/images") if "cvat" in folder else ""}
    found = contents(open_dataset(**places))
    assert (len(found), sum(map(len, found.values()))) == (images, boxes)
    assert wbdetr(cfg=TINY, epochs=1, **places) == 0


def test_cvats_three_exports_agree_within_a_pixel():
    first, *others = (
        contents(open_dataset(real(f"formats/cvat/{kind}"), real("formats/cvat/images")))
        for kind in ("coco", "voc", "yolo")
    )
    for other in others:
        for name, found in first.items():
            for label, box in found:
                assert any(label == c and np.abs(np.subtract(box, b)).max() <= 1.001 for c, b in other[name]), name
