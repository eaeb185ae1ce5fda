"""Which file an annotation means, which split an image is in, and what a label says."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import wbdetr
from PIL import Image
from scenes import coco, only_table, photo, splits_of, stems, voc, write, yolo

from wbdetr import UserError
from wbdetr.datasets.formats.discover import open_dataset

ABC = ["a.jpg", "b.jpg", "c.jpg"]
STANDING = [[35, -5], [35, 35], [25, 35], [25, -5]]  # The box from (10, 10) to (50, 20), after a quarter turn.


def refusal(data, **options):
    with pytest.raises(UserError) as caught:
        open_dataset(data, **options).split("train")
    return str(caught.value)


def warnings_of(data):
    return " ".join(open_dataset(data).warnings)


@pytest.mark.parametrize(
    "place", ["masks/b.png", "runs/predict/b.jpg", "backup/images/b.jpg", "b.jpg", "images/x/b.jpg"]
)
@pytest.mark.parametrize("kind", ["coco", "yolo", "voc", "csv"])
def test_a_namesake_never_stands_in_for_a_missing_photo(kind, place):
    yolo("d", "abc", text="0 .5 .5 .2 .2" if kind == "yolo" else None)
    write("d/classes.txt", "pear") if kind == "yolo" else None
    coco("d/result.json", ABC) if kind == "coco" else None
    [voc(f"d/Annotations/{name}.xml") for name in "abc" if kind == "voc"]
    write("d/t.csv", "file,x1,y1,x2,y2\n" + "".join(f"{n},1,1,9,9\n" for n in ABC)) if kind == "csv" else None
    photo(f"d/{place}")
    dataset = open_dataset("d")
    assert {Path(path).parent for table in dataset.splits.values() for path in table.paths} == {Path.cwd() / "d/images"}
    os.remove("d/images/b.jpg")
    assert "1 of the images" in refusal("d") and "b." in refusal("d")


def test_masks_beside_photos_or_instead_of_them_are_not_photos():
    coco("d/result.json", ABC, "d/images")
    os.remove("d/images/b.jpg")
    for name in "bac":
        photo(f"d/images/{name}.png")
        assert "b.jpg" in refusal("d")
    os.rename("d/images", "d/masks")
    assert "3 of the images" in refusal("d")


def test_bare_names_may_be_spread_over_folders():
    coco("d/result.json", ABC)
    for name in ("with_mask/a", "with_mask/b", "without_mask/c"):
        photo(f"d/images/{name}.jpg")
    assert sorted("".join(splits_of("d").values())) == list("abc")


def test_images_in_an_unusual_place_are_taken_with_a_word_and_two_places_refused():
    coco("d/result.json", ABC, "d/orchard")
    assert "orchard" in warnings_of("d") and not open_dataset("d", "d/orchard").warnings
    shutil.copytree("d/orchard", "d/market")
    assert "orchard" in refusal("d") and "market" in refusal("d")


@pytest.mark.parametrize("path", ["{}/datasets/fruit", "../datasets/fruit", "fruit"])
def test_a_yamls_path_is_followed_and_nc_alone_gives_classes(tmp_path, path):
    yolo("datasets/fruit", "ab", "train")
    yolo("datasets/fruit", "c", "val")
    yolo("code", "xy", "train")
    write("code/fruit.yaml", f"path: {path.format(tmp_path)}\ntrain: images/train\nval: images/val\nnc: 2")
    assert splits_of("code/fruit.yaml") == {"train": "ab", "val": "c"}
    assert open_dataset("code/fruit.yaml").classes == [(0, "class_0"), (1, "class_1")]


def test_a_subset_is_never_dropped_unmentioned():
    for folder, names in (("train", "ab"), ("val", "c"), ("night", "d")):
        yolo("d", names, folder)
    write("d/data.yaml", "train: images/train\nval: images/val\nnight: images/night\nnames: [pear]")
    assert splits_of("d") == {"train": "ab", "val": "c"} and "night/d.jpg" in warnings_of("d")
    write("d/data.yaml", "train: [images/train, images/dusk]\nval: images/val\nnames: [pear]")
    assert "dusk" in refusal("d")


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["train", "train/test_tube", "val", "val/crash test"], {"train": "ab", "val": "cd"}),
        (["train", "train", "val", "holdout"], {"train": "ab", "val": "c"}),
        (["fruit_train", "fruit_train", "fruit_val", "fruit_test"], {"train": "ab", "val": "c", "test": "d"}),
        (["train/car", "train/train", "val/car", "val/train"], {"train": "ab", "val": "cd"}),
        (["training/train", "training/train", "training/valid", "training/valid"], {"train": "ab", "val": "cd"}),
        (["test_tube", "crash test", "val_gardena", "beaker"], None),
        (["bus", "car", "train", "train"], None),
        (["test"] * 4, None),
    ],
)
def test_only_a_folder_that_is_named_for_a_split_is_one(folders, expected):
    for name, folder in zip("abcd", folders, strict=True):
        yolo("d", name, folder)
        yolo("flat", name)
    for root in ("d", "flat"):
        write(f"{root}/classes.txt", "pear")
    assert splits_of("d") == (expected or splits_of("flat"))


def test_a_word_in_a_files_name_is_no_split_and_a_lone_sibling_of_train_is_refused():
    coco("d/crash_test.json", ABC, "d/images")
    assert set(splits_of("d")) == {"train", "val"}
    coco("e/all.json", ["train/a.jpg", "train/b.jpg", "holdout/c.jpg"], "e")
    assert "holdout" in refusal("e")


def test_lists_outrank_folders_and_unlisted_images_are_left_out():
    for name in "abcde":
        photo(f"d/JPEGImages/{name}.jpg")
        voc(f"d/Annotations/{name}.xml")
    for name, lines in (("trainval", "abc"), ("val", "c"), ("test", "d"), ("pear_val", "a")):
        write(f"d/ImageSets/Main/{name}.txt", "\n".join(lines))
    assert splits_of("d") == {"train": "ab", "val": "c", "test": "d"} and "e.jpg" in warnings_of("d")
    yolo("e", "abc", "train")
    write("e/classes.txt", "pear")
    write("e/train.txt", "images/train/a.jpg\nimages/train/c.jpg")
    write("e/test.txt", "images/train/b.jpg")
    assert splits_of("e")["test"] == "b"
    write("e/obj.data", "train = data/train.txt\nvalid = data/test.txt\nnames = data/classes.txt")
    assert splits_of("e") == {"train": "ac", "val": "b"}


@pytest.mark.parametrize("order", [1, -1])
def test_one_folder_for_val_and_test_is_val_and_one_for_all_is_unsplit(order):
    yolo("d", "abcde", "train")
    yolo("d", "f", "val")
    write(
        "d/data.yaml", "\n".join(["train: images/train", "test: images/val", "val: images/val", "names: [a]"][::order])
    )
    assert splits_of("d") == {"train": "abcde", "val": "f"}
    shutil.rmtree("d/labels/val")
    write("d/data.yaml", "train: images/train\nval: images/train\nnames: [a]")
    assert list(map(len, splits_of("d").values())) == [4, 1]


def test_where_most_images_have_no_labels_they_are_unlabelled_and_else_empty():
    yolo("d", "abc")
    yolo("d", "de", text=None)
    write("d/classes.txt", "pear")
    assert len("".join(splits_of("d").values())) == 5
    yolo("d", "fg", text=None)
    assert sorted("".join(splits_of("d").values())) == list("abc") and "4 of the images are unlabelled" in warnings_of(
        "d"
    )


def label_studio(result, name="/data/upload/1/0a1b2c3d-a.jpg", annotations=1):
    def done(shift):
        size = {"original_width": 80, "original_height": 40}
        return {"result": [size | {"value": value | {"x": value.get("x", 0) + shift}} for value in result]}

    tasks = [{"data": {"image": name}, "annotations": list(map(done, range(annotations)))}]
    write("d/project.json", json.dumps([*tasks, {"data": {"image": "new.jpg"}, "annotations": []}]))


def cvat(inside):
    write(
        "d/annotations.xml", f'<annotations><image name="a.jpg" width="80" height="40">{inside}</image></annotations>'
    )


def labelme(*shapes):
    write(
        "d/images/a.json", json.dumps({"shapes": [{"label": "pear"} | each for each in shapes], "imagePath": "old.jpg"})
    )


def yolo_row(row, classes="pear"):
    write("d/labels/a.txt", row)
    write("d/classes.txt", classes)


TURNED_IN_VOC = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
ROTATED = {
    "coco": lambda: coco("d/result.json", ["a.jpg"], row={"attributes": {"rotation": 90}}),
    "cvat": lambda: cvat('<box label="pear" xtl="10" ytl="10" xbr="50" ybr="20" rotation="90"/>'),
    "voc": lambda: voc(
        "d/Annotations/a.xml",
        "<bndbox><xmin>10</xmin><ymin>10</ymin><xmax>50</xmax><ymax>20</ymax></bndbox>" + TURNED_IN_VOC,
    ),
    "rolabelimg": lambda: voc(
        "d/Annotations/a.xml", "<robndbox><cx>30</cx><cy>15</cy><w>40</w><h>10</h><angle>1.570796327</angle></robndbox>"
    ),
    "label_studio": lambda: label_studio(
        [{"x": 43.75, "y": -12.5, "width": 50, "height": 25, "rotation": 90, "rectanglelabels": ["pear"]}]
    ),
    "labelme": lambda: labelme({"points": STANDING, "shape_type": "polygon"}),
    "yolo": lambda: yolo_row("0 " + " ".join(f"{x / 80} {y / 40}" for x, y in STANDING)),
}


@pytest.mark.parametrize("kind", ROTATED)
def test_a_rotated_box_is_turned_and_gives_its_corners(kind):
    photo("d/images/a.jpg")
    ROTATED[kind]()
    table = only_table("d", keypoints=4)
    np.testing.assert_allclose(table.boxes, [[25, 0, 35, 35]], atol=1e-4)
    np.testing.assert_allclose(table.points, [STANDING], atol=1e-4)


def test_the_tools_other_shapes_give_their_extents_and_outlines():
    photo("d/images/a.jpg")
    parts = [{"points": [[x, 2], [x + 4, 2], [x, 8]], "group_id": 1} for x in (2, 12)]
    labelme({"points": [[20, 20], [23, 24]], "shape_type": "circle"}, *parts)
    table = only_table("d", extras=["segmentation"])
    assert table.boxes.tolist() == [[15, 15, 25, 25], [2, 2, 16, 8]] and len(table.extra("segmentation")[1]) == 2
    os.remove("d/images/a.json")
    mask = '<mask label="b" left="1" top="2" width="2" height="2" rle="0, 3, 1"/>'
    cvat(f'<tag label="x"/><ellipse label="a" cx="20" cy="20" rx="10" ry="5" rotation="90"/>{mask}')
    table = only_table("d", extras=["segmentation"])
    assert table.boxes.round(3).tolist() == [[15, 10, 25, 30], [1, 2, 3, 4]] and table.classes == [(1, "a"), (2, "b")]
    assert table.extra("segmentation")[1]["counts"] == [42, 2, 38, 1, 3117]


def test_cvats_tracks_and_subsets():
    for name in ("frame_000000", "frame_000001"):
        photo(f"d/images/{name}.PNG")
    boxes = "".join(f'<box frame="{n}" outside="{n}" xtl="1" ytl="1" xbr="9" ybr="9"/>' for n in (0, 1))
    write("d/annotations.xml", f'<annotations><track label="pear">{boxes}</track></annotations>')
    assert sorted(len(table.labels) for table in open_dataset("d").splits.values()) == [0, 1]
    for subset in ("Train", "Validation", "default"):
        photo(f"e/images/{subset}/a.jpg")
    write(
        "e/annotations.xml",
        "<annotations>"
        + "".join(f'<image name="a.jpg" subset="{each}"/>' for each in ("Train", "Validation", "default"))
        + "</annotations>",
    )
    dataset = open_dataset("e")
    assert [Path(table.paths.item()).parent.name for table in dataset.splits.values()] == ["Train", "Validation"]
    assert "default/a.jpg" in dataset.warnings[0]


def test_label_studios_open_tasks_are_unlabelled_and_two_opinions_refused():
    photo("d/images/a b.jpg")
    box = {"x": 10, "y": 10, "width": 50, "height": 25, "rectanglelabels": ["pear"]}
    label_studio([box], "/data/local-files/?d=photos/a%20b.jpg")
    assert only_table("d").boxes.tolist() == [[8, 4, 48, 14]] and "new.jpg" in warnings_of("d")
    label_studio([box], "a b.jpg", annotations=2)
    assert "ground truth" in refusal("d")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,80,40,pear,10.5,10,50,20", "pear"),
        ("Trial 3;;\nImage;Label;X1;Y1;X2;Y2\na.jpg;pear;10,5;10;50;20\n;;", "pear"),
        ("label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\npear,10.5,10,39.5,10,a.jpg", "pear"),
        ('image_id,bbox,class_id,Class name\na,"[10.5, 10, 39.5, 10]",3,pear', "pear"),
        ("image_name,BoxesString,species\na,10.5 10 50 20,pear", "pear"),
        ("file\txmin\tymin\txmax\tymax\na.jpg\t10.5\t10\t50\t20", "object"),
    ],
)
def test_tables_of_boxes(text, name):
    photo("d/images/a.jpg")
    write("d/boxes.csv", text)
    table = only_table("d")
    assert table.boxes.tolist() == [[10.5, 10, 50, 20]] and table.classes == [(1, name)]


def test_repeated_boxes_count_once_but_two_classes_in_one_place_are_two():
    photo("d/images/a.jpg")
    yolo_row("0 .5 .5 .2 .2\n1 .5 .5 .2 .2\n0 .50 .5 .2 .2\n0 .5 .5 .3 .2", "a\nb")
    assert only_table("d").labels.tolist() == [0, 1, 0] and "Dropped 1" in warnings_of("d")


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda: coco("d/result.json", ["a.jpg"], row={"bbox": [0.1, 0.1, 0.5, 0.5]}), "result.json: .*fractions"),
        (lambda: write("d/t.csv", "file,x1,y1,x2,y2\na,.1,.1,.5,.5"), "t.csv: .*fractions"),
        (lambda: coco("d/result.json", ["a.jpg"], row={"bbox": [1, 1, float("inf"), 5]}), "result.json: .*not finite"),
        (lambda: yolo_row("0 .5 nan .2 .2"), "a.txt: .*not finite"),
        (lambda: labelme({"points": [[1, 1], [float("nan"), 5], [9, 9]]}), "a.json: .*not finite"),
        (lambda: voc("d/Annotations/a.xml", head="<size><width>nan</width></size>"), "a.xml .*size"),
        (lambda: write("d/t.csv", "file,width,x1,y1,x2,y2\na,1e999,1,1,5,5"), "t.csv, line 2 .*size"),
        (lambda: write("d/t.csv", "file,x,y,w,h\na,1,1,5,5"), "corner or the centre"),
        (lambda: write("d/t.csv", "file;x1;y1;x2;y2\na;1;1;1,234;5"), "line 2 .*1,234"),
        (lambda: yolo_row("0 .7 .7 .2 .2 .65 .7 2 .75 .7 1"), "a.txt, line 1 .*kpt_shape"),
        (lambda: yolo_row("0 .7 .7 .2 .2 .65 .7 .75 .7"), "a.txt, line 1 .*kpt_shape"),
        (lambda: yolo_row("0 .7 .7 .2 .2 .65 .7 .93 .75 .7 .4"), "a.txt, line 1 .*kpt_shape"),
        (lambda: yolo_row("0 .5 .5 .2 .2 45"), "a.txt, line 1"),
        (lambda: write("d/data.yaml", "names: [a]\nnc: 2"), "nc: 2"),
        (lambda: write("d/data.yaml", "names: " + "[" * 3000), "data.yaml is nested"),
        (lambda: write("d/images/a.json", "") or write("d/images/b.json", '{"shapes": []}'), "a.json is not valid"),
        (lambda: cvat('<box label="a" xtl="1"/>'), "annotations.xml .*ytl"),
    ],
)
def test_a_label_with_no_clear_meaning_is_refused_by_name(spoil, said):
    photo("d/images/a.jpg")
    spoil()
    with pytest.raises(UserError, match=said):
        open_dataset("d")


def test_class_lists_must_agree_whichever_is_given_but_one_may_end_sooner():
    yolo("d", "ab", "train")
    yolo("d", "c", "val")
    write("d/labels/train/classes.txt", "pear\napple")
    write("d/labels/val/classes.txt", "pear")
    assert [each.name for each in open_dataset("d").classes] == ["pear", "apple"]
    write("d/labels/val/classes.txt", "apple\npear")
    for data in ("d", "d/labels/train/classes.txt"):
        assert "train/classes.txt" in refusal(data) and "val/classes.txt" in refusal(data)
    os.remove("d/labels/val/classes.txt")
    write("d/data.yaml", "train: images/train\nval: images/val\nnames: [apple, pear]")
    assert "apple in" in refusal("d/data.yaml")


@pytest.mark.parametrize(("more", "crowd"), [({}, True), ({"attributes": {"occluded": False}}, False)])
def test_a_brushed_mask_is_an_object_and_a_crowd_a_crowd(more, crowd):
    coco("d/result.json", ["a.jpg"], "d/images", row={"iscrowd": 1, "segmentation": {"counts": [3200]}} | more)
    assert only_table("d").crowd.tolist() == [crowd]


@pytest.mark.parametrize(
    ("tool", "bbox", "opens"),
    [("Label Studio", [1, 1, 9, 9], True), ("", [1, 50, 9, 9], True), ("", [1, 1, 9, 9], False)],
)
def test_a_sideways_photos_stored_size_passes_only_where_boxes_are_known_to_be_upright(tool, bbox, opens):
    (exif := Image.Exif())[0x0112] = 6
    photo("d/images/a.jpg", exif=exif)
    coco("d/result.json", ["a.jpg"], row={"bbox": bbox}, info={"contributor": tool})
    assert only_table("d").size(0) == (80, 40) if opens else "EXIF" in refusal("d")


def test_latin_1_file_names_are_read_and_converted():
    yolo("d", [os.fsdecode(b"caf\xe9"), "b"])
    write("d/classes.txt", "pear")
    assert wbdetr("convert", data="d", output_dir="out") == 0
    assert sorted(name for table in open_dataset("out").splits.values() for name in stems(table)) == ["b", "caf\ufffd"]
