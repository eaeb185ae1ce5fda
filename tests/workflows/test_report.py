"""The report, in a real browser."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import wbdetr

from wbdetr.datasets.scoring.boxes import BoxEvaluator
from wbdetr.datasets.table import AnnotationTable
from wbdetr.util.structures import Category, Instances
from wbdetr.workflows.report import analysis
from wbdetr.workflows.report import page as parts

PHONE = {"width": 390, "height": 800}
BRIGHTNESS = "(node, property) => Number(getComputedStyle(node)[property].match(/\\d+/)[0])"


def write_log(folder, scores, key="test_coco_eval_bbox", data=None):
    Path(folder).mkdir()
    values = [[score] * 12 for score in scores] if key == "test_coco_eval_bbox" else scores
    entries = ({"train_loss": 9 - epoch, key: value, "epoch": epoch} for epoch, value in enumerate(values))
    Path(folder, "log.txt").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    if data:
        Path(folder, "config.yaml").write_text(f"coco_path: {data}")
    return folder


def open_report(page, *runs):
    assert wbdetr("report", *runs, output="report.html") == 0
    page.goto(Path("report.html").absolute().as_uri())


def cells(row):
    return {cell.get_attribute("data-column"): cell.inner_text() for cell in row.locator("td").all()}


@pytest.fixture
def many_classes(shapes):
    """One object of each of 30 classes. The model calls the last one class 0, and misses the one before."""
    classes, corners = [Category(n, f"class {n}") for n in range(30)], np.mgrid[:6, :5].reshape(2, -1).T * 14.0
    boxes, path = np.hstack([corners, corners + 12]), np.array([str(shapes / "val2017/00001.jpg")])
    objects = boxes, np.arange(30), np.zeros(30, dtype=bool), np.full(30, 144.0)
    table = AnnotationTable(classes, path, np.array([1]), np.array([[72, 96]]), np.array([0, 30]), *objects)
    rows = [*range(28), 29, 5]  # The last is a runner-up: the box of class 5 again, as class 6.
    labels, runner_up = torch.tensor([*range(28), 0, 6]), torch.arange(30) == 29
    found = Instances(torch.tensor(boxes[rows]), labels, torch.linspace(0.9, 0.6, 30), runner_up=runner_up)
    return BoxEvaluator(table, classes), {1: found}


def test_runs_are_overlaid_with_names_as_typed_and_read_on_a_phone_and_in_the_dark(page, tiny_run):
    page.set_viewport_size(PHONE)
    open_report(page, tiny_run, write_log("<b>detr, in a folder with a very long name", [0.1, 0.2, 0.42]) + "/log.txt")
    assert page.locator("script, b").count() == 0
    theirs = page.locator(".wide tbody tr").last
    assert cells(theirs).items() >= {"AP": "42.0", "best epoch": "3 of 3", "data": "not recorded"}.items()
    assert "is not recorded" in page.locator(".notice").inner_text()
    for place in ("tbody th", ".matrix thead th", ".legend li"):
        assert {"<script>", "dañado", "$5 to $9"} <= set(page.locator(place).all_text_contents())
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) == 5 and all(widths)

    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert all(cell.bounding_box()["x"] + cell.bounding_box()["width"] < 390 for cell in theirs.locator("td").all())
    sizes = "texts => texts.map(text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"
    assert min(page.locator("svg text").evaluate_all(sizes)) >= 12
    page.emulate_media(color_scheme="dark")
    assert page.locator("body").evaluate(BRIGHTNESS, "backgroundColor") < 50
    assert page.locator("svg text").first.evaluate(BRIGHTNESS, "fill") > 200


def test_runs_on_different_data_say_so_and_every_kind_of_run_shows_its_score(page):
    open_report(page, write_log("a", [0.3, 0.1], data="/x/fish"), write_log("b", [0.5], "test_Dice", data="/x/rings"))
    assert "different datasets" in page.locator(".notice").inner_text()
    assert page.locator(".legend").last.locator("li").all_inner_texts() == ["a, on fish", "b, on rings"]
    first, second = map(cells, page.locator(".wide tbody tr").all())
    assert (first["AP"], first["best epoch"], second["Dice"]) == ("30.0", "1 of 2", "50.0")
    open_report(page, "a", write_log("c", [0.2], data="/x/fish"))
    assert page.locator(".notice").count() == 0


def test_the_whole_matrix_shows_and_keeps_its_row_names_and_the_weakest_classes_are_named(page, many_classes):
    page.set_content(parts.page("", analysis.analysis(*many_classes, threshold=0.5)))
    matrix = page.locator(".matrix")
    assert matrix.evaluate("node => node.scrollHeight == node.clientHeight && node.clientHeight > 800")
    assert matrix.locator("tbody tr").last.inner_text().strip() == "(false alarm)"  # A runner-up is none.
    assert page.locator(".legend").first.locator("li").all_inner_texts()[:2] == ["class 28", "class 29"]
    page.set_viewport_size(PHONE)
    assert matrix.evaluate("node => { node.scrollLeft = 9999; return node.scrollLeft }") > 300
    assert matrix.locator("tbody th").first.bounding_box()["x"] == matrix.bounding_box()["x"]


def test_a_wrong_class_is_one_box_under_the_models_name(many_classes, monkeypatch):
    drawn = []
    monkeypatch.setattr(analysis, "draw_objects", lambda picture, boxes, captions, colours: drawn.extend(captions))
    html = "".join(analysis.analysis(*many_classes, threshold=0.5))
    assert drawn == ["class 0, not class 29", "class 28", *[""] * 28]
    assert "28 right. Wrong class: 1 × class 0, not class 29. Missed: 1 × class 28." in html


def test_a_checkpoint_is_scored_with_or_without_its_log(tiny_run):
    for weights, has_curves in ((tiny_run / "best.pth", True), (shutil.copy(tiny_run / "best.pth", "."), False)):
        assert wbdetr("report", weights, output="report.html") == 0
        html = Path("report.html").read_text()
        assert "best.pth on 5 val images" in html and ("Over the epochs" in html) == has_curves


def test_a_report_without_the_data_still_has_its_curves(tiny_run, capsys):
    assert wbdetr("report", tiny_run, data="moved", output="report.html") == 0
    assert "moved" in capsys.readouterr().err and "<svg" in Path("report.html").read_text()
    assert wbdetr("report", tiny_run / "config.yaml") == wbdetr("report", "nowhere") == 2
