"""`audit` and `suggest`. Where the model is not under test, a stub knows the true labels."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import edit_coco, wbdetr

from wbdetr.datasets.formats.discover import read_dataset
from wbdetr.datasets.scoring.evaluator import Found
from wbdetr.datasets.table import AnnotationTable
from wbdetr.util.structures import Category
from wbdetr.workflows.labels import audit, predictions
from wbdetr.workflows.labels.suggest import choose, uncertainty
from wbdetr.workflows.labels.suspects import BAD_BOX, NO_BOX, NO_OBJECT, WRONG_CLASS, find_suspects

ALL_TRAIN = np.ones(100, dtype=bool)
SLOTS = np.array([[x, 10, x + 40, 50] for x in range(0, 500, 100)], dtype=float)


def read_suspects(folder="out"):
    with open(Path(folder, "suspects.csv"), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def world():
    """100 images of five objects. The model is sure of the first four; of the fifth it is unsure, and often wrong."""
    random, count = np.random.default_rng(0), 500
    boxes, labels, images = np.tile(SLOTS, (100, 1)), random.integers(3, size=count), np.arange(count) // 5
    columns = np.arange(100).astype(str), np.arange(100), np.tile([200, 500], (100, 1)), np.arange(0, 501, 5)
    classes = [Category(n, str(n)) for n in range(3)]
    table = AnnotationTable(classes, *columns, boxes.copy(), labels.copy(), np.zeros(count, bool), np.ones(count))
    is_hard = np.arange(count) % 5 == 4
    scores = np.where(is_hard, 0.3, 0.9) + random.uniform(-0.05, 0.05, count)
    labels = np.where(is_hard & (random.random(count) < 0.3), (labels + 1) % 3, labels)
    boxes += np.where(is_hard & (random.random(count) < 0.3), 100, 0)[:, None] * [0, 1, 0, 1] + random.normal(
        size=(count, 4)
    )
    table.boxes[is_hard, 2:] -= 5
    boxes[is_hard, 2:] -= 5
    return table, Found(images, labels, boxes, scores, np.zeros((count, 0, 2)))


def test_each_kind_of_slip_outranks_the_models_own_mistakes(world):
    table, found = world
    table.labels[10] = (table.labels[10] + 1) % 3
    table.boxes[21] += [20, 0, 20, 0]
    table.boxes[32] += [20, 20, 20, 20]
    table.boxes[43] += [-12, -10, 12, 14]
    found = found.where(np.arange(500) != 51)
    suspects = find_suspects(table.keep_objects(np.arange(500) != 60), found, ALL_TRAIN)
    expected = {(2, WRONG_CLASS), (4, BAD_BOX), (6, BAD_BOX), (8, BAD_BOX), (10, NO_OBJECT), (12, NO_BOX)}
    assert {(each.image, each.kind) for each in suspects[:6]} == expected and len(suspects) > 30


def test_a_second_detection_of_a_labelled_object_and_one_in_a_crowd_are_no_missing_boxes(world):
    table, found = world
    table.crowd[1], table.boxes[1] = True, [90, 0, 190, 200]
    found = found.where(np.r_[0, np.arange(500)])
    assert not [
        each
        for each in find_suspects(table, found, ALL_TRAIN)
        if each.image == 0 and each.row != 4 and each.score > 0.2
    ]


def test_audit_writes_a_safe_table_and_a_page_and_changes_no_label(page, own_shapes, tiny_run, monkeypatch, capsys):
    truth = read_dataset(own_shapes).splits

    def knows_the_truth(predictor, table, on_error):
        for each in truth.values():
            for image, path in enumerate(each.paths.tolist()):
                boxes, labels = each.objects(image)
                by_path[path] = Found(0 * labels, labels, boxes, 0.9 + 0 * labels, np.zeros((len(labels), 0, 2)))
        return {path: by_path[path] for path in table.paths.tolist()}

    def rename_one(coco):
        coco["annotations"][0]["category_id"] = 5
        coco["categories"].append({"id": 5, "name": "=1+1"})

    by_path = {}
    monkeypatch.setattr(audit, "predict_table", knows_the_truth)
    monkeypatch.setattr(audit, "_judged_classes", lambda table, predictor: table)
    edit_coco(own_shapes, "val", rename_one)
    edit_coco(own_shapes, "train", lambda coco: coco["annotations"].pop())
    (own_shapes / "train2017/00001.jpg").write_text("broken")
    before = {path: path.read_bytes() for path in own_shapes.rglob("*.*")}
    assert wbdetr("audit", weights=tiny_run, data=own_shapes, folds=0, output_dir="out") == 2
    assert "train2017/00001.jpg" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in own_shapes.rglob("*.*")}
    rows = {row["kind"]: row for row in read_suspects()}
    assert {kind: row["split"] for kind, row in rows.items()} == {NO_BOX: "train", WRONG_CLASS: "val"}
    assert rows[WRONG_CLASS]["label"] == "'=1+1" and rows[WRONG_CLASS]["label_box"] == rows[WRONG_CLASS]["model_box"]
    assert rows[NO_BOX]["file"] == str(own_shapes / "train2017/00010.jpg") and not rows[NO_BOX]["label"]

    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(Path("out/suspects.html").absolute().as_uri())
    label, model = (each.bounding_box() for each in page.locator("figure").first.locator("img").all())
    assert label["y"] == model["y"] and label["x"] + label["width"] < model["x"] < 390 - model["width"]
    assert page.locator("figure").count() == 2 and page.locator("script").count() == 0
    assert "Label: =1+1" in page.inner_text("body")


def test_no_training_image_is_judged_by_a_model_that_saw_it(shapes, tiny_run, monkeypatch, capsys):
    train, predict, steps = predictions._train, predictions.predict_table, []
    monkeypatch.setattr(predictions, "_train", lambda *given: steps.append(set(given[1].paths)) or train(*given))
    monkeypatch.setattr(
        predictions, "predict_table", lambda *given: steps.append(set(given[1].paths)) or predict(*given)
    )
    monkeypatch.setattr(predictions, "MIN_SHARE_OF_AP50", 0)
    assert wbdetr("audit", weights=tiny_run, data=shapes, output_dir="out") == 0
    first_saw, first_judged, second_saw, second_judged = steps
    assert first_saw == second_judged and second_saw == first_judged and not first_saw & second_saw
    assert len(first_saw | second_saw) == 10 and "trained without it" in capsys.readouterr().out
    assert {row["split"] for row in read_suspects()} <= {"train", "val"} and {*Path().iterdir()} == {Path("out")}


def test_folds_that_learn_far_less_than_the_run_are_not_trusted(shapes, tiny_run, monkeypatch):
    import wbdetr as api

    run, weak = api.load(tiny_run), api.load(tiny_run)
    run.metrics, weak.metrics = {"AP50": 0.8}, {"AP50": 0.1}
    monkeypatch.setattr(predictions, "_train", lambda *_: weak)
    result = audit.audit(run, str(shapes), "", None, {}, pytest.fail)
    assert "trained on too" in result.judges and len(result.table) == 15
    run.classes = [Category(1, "zebra")]
    with pytest.raises(api.UserError, match="no boxes of the model's classes"):
        audit.audit(run, str(shapes), "", 0, {}, pytest.fail)


def test_the_choice_is_unsure_photos_that_are_unlike_each_other_and_the_labelled_ones():
    scenes = np.eye(4)[[0, 0, 0, 1, 1, 2, 3]]  # Three copies of one scene, two of another, and two more scenes.
    assert choose(np.array([9, 8, 7, 2, 3, 1, 99]), scenes, labelled=np.eye(4)[3:], count=5) == [0, 4, 5]
    sure, unsure, one_class, two_classes = np.full(4, 0.99), np.full(4, 0.5), np.zeros(4), np.arange(4) % 2
    assert uncertainty(sure, one_class) < uncertainty(unsure, one_class) < uncertainty(unsure, two_classes)


def test_suggest_writes_new_photos_model_labelled_and_names_a_broken_one(shapes, tiny_run, rings, capsys):
    shutil.copytree(rings / "train/images", "photos")
    shutil.copy("photos/ring0.png", "photos/copy.png")
    for split in ("train", "val"):
        shutil.copy(shapes / f"{split}2017/00001.jpg", f"photos/{split}.jpg")
    Path("photos/broken.jpg").write_text("words")
    assert wbdetr("suggest", "photos", weights=tiny_run, count=20, threshold=0, output_dir="out") == 2
    assert "broken.jpg" in capsys.readouterr().err
    dataset = read_dataset("out")
    names = {Path(path).stem.replace("copy", "ring0") for path in dataset.split("train").paths}
    assert dataset.model_labelled and len(dataset.split("train")) == 5 and names == {f"ring{n}" for n in range(5)}
    assert dataset.split("train").counts().all()
    assert wbdetr("suggest", rings / "train/images", weights=tiny_run, count=2, format="yolo", output_dir="two") == 0
    assert len(list(Path("two").rglob("*.png"))) == 2
