"""The two demo pages, in a real browser."""

import http.client
import json
import re
import shutil
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import wbdetr
from PIL import Image
from playwright.sync_api import expect

import wbdetr as api
from wbdetr.inference.demo import server
from wbdetr.inference.demo.detect import DetectionDemo
from wbdetr.projects.segment.demo import SegmentDemo
from wbdetr.projects.segment.segmenter import Segmenter

DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    document.getElementById("picture").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@contextmanager
def serving(demo):
    with server.Server(demo, port=0) as running:
        threading.Thread(target=running.serve_forever, args=(0.05,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def running(tiny_run):
    with serving(DetectionDemo(api.load(tiny_run), "runs/<b>tiny")) as running:
        yield running


@pytest.fixture
def photo(shapes):
    return shutil.copy(shapes / "val2017/00001.jpg", "my <photo>.v2.jpeg")


def show_all(page, running, photo):
    page.goto(running.url)
    page.get_by_label("number input").fill("0")
    page.set_input_files("#file", photo)
    expect(page.locator("#summary")).to_contain_text("10 found")


def saved(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return download.value.suggested_filename, download.value.path()


def test_the_demo_names_its_model_and_saves_what_predict_writes(page, running, shapes, tiny_run):
    photo = shutil.copy(shapes / "val2017/00001.jpg", "my photo.v2.jpeg")
    show_all(page, running, photo)
    expect(page.locator("#model")).to_contain_text(re.compile("runs/<b>tiny.*<script>"))
    assert wbdetr("predict", photo, weights=tiny_run, threshold=0, output_dir="out") == 0
    (expected,) = json.loads(Path("out/predictions.json").read_text())
    name, path = saved(page, "Save picture")
    assert name == expected.pop("picture") == "my photo.v2.jpg"
    assert np.array_equal(Image.open(path), Image.open(Path("out", name)))
    name, path = saved(page, "Save predictions.json")
    assert (name, json.loads(path.read_text())) == ("predictions.json", [expected])


def test_the_threshold_is_followed_while_the_model_runs_and_after_the_server_forgets(page, running, photo):
    analyse, may_finish = running.demo.analyse, threading.Event()
    running.demo.analyse = lambda path: may_finish.wait(60) and analyse(path)
    page.goto(running.url)
    number, summary = page.get_by_label("number input"), page.locator("#summary")
    number.fill("0")
    page.set_input_files("#file", photo)
    expect(page.locator("#status")).to_contain_text("Running the model")
    page.locator("#slider").fill("0.99")
    may_finish.set()
    expect(summary).to_have_text("0 found")
    number.fill("")
    expect(page.locator("#invalid")).to_contain_text("still 0.99")
    running.uploads.clear()
    Path(photo).unlink()
    page.locator("#slider").fill("0")
    expect(summary).to_contain_text("10 found")
    expect(page.locator("#invalid")).to_be_hidden()


def test_a_bad_file_is_named_and_the_last_result_stays(page, running, photo, monkeypatch):
    monkeypatch.setattr(server, "MAX_MEGABYTES", 1)
    show_all(page, running, photo)
    for name, text, cause in (
        ("notes.txt", "words", "not an image"),
        ("<i>text.jpg", "words", "not an image"),
        ("empty.png", "", "empty"),
        ("huge.jpg", "x" * 1_100_000, "over 1 MB"),
    ):
        page.evaluate(DROP, [name, text])
        expect(page.locator("#problem")).to_have_text(re.compile(f"^{name} .*{cause}"))
        expect(page.locator("#summary")).to_contain_text("10 found")
        expect(page.locator("#picture")).to_be_visible()
    assert json.loads(saved(page, "Save predictions.json")[1].read_text())[0]["file"] == photo


def test_the_picture_fits_a_phone_and_fills_the_full_screen(page, running, photo):
    show_all(page, running, photo)
    page.get_by_role("button", name="Full screen", exact=True).click()
    expect(page.locator("#shrink")).to_be_visible()
    assert page.locator("#picture").bounding_box() == {"x": 0, "y": 0, "width": 1280, "height": 800}
    page.locator("#shrink").click()
    expect(page.locator("#shrink")).to_be_hidden()
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_server_answers_its_own_page_only_and_names_a_taken_port(running, tiny_run, capsys):
    def status(method, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", running.server_port)
        connection.request(method, "/open?name=a.jpg" if method == "POST" else "/", headers=headers)
        return connection.getresponse().status

    assert running.server_address[0] == "127.0.0.1"
    assert [status("GET"), status("GET", Host="example.test"), status("POST")] == [200, 403, 403]
    assert wbdetr("demo", weights=tiny_run, port=running.server_port) == 2 and "--port" in capsys.readouterr().err


def test_boxes_add_up_by_clicks_and_drags_and_their_masks_are_saved(page, tiny_sam, rings):
    photo, segmenter = rings / "test/images/ring5.png", Segmenter(base=str(tiny_sam), device="cpu", precision="fp32")
    with serving(SegmentDemo(segmenter, None)) as running:
        page.goto(running.url)
        expect(page.locator("#model")).to_contain_text(f"{tiny_sam}, untuned")
        page.set_input_files("#file", photo)
        summary, hint = page.locator("#summary"), page.locator("#hint")
        expect(summary).to_have_text("No masks yet")
        expect(hint).to_contain_text("click two opposite corners")

        def at(x, y):
            """The screen's place for a pixel of the 120×80 photo, which is centred in its element."""
            area = page.locator("#picture").bounding_box()
            scale = min(area["width"] / 120, area["height"] / 80)
            return area["x"] + area["width"] / 2 + (x - 60) * scale, area["y"] + area["height"] / 2 + (y - 40) * scale

        page.mouse.click(*at(80, 70))
        expect(hint).to_have_text("Now click the opposite corner.")
        page.mouse.click(*at(25, 13))
        expect(summary).to_have_text("1 mask")
        for count, corners in ((2, (5, 5, 50, 40)), (3, (1, 1, 9, 9))):
            page.mouse.move(*at(*corners[:2]))
            page.mouse.down()
            page.mouse.move(*at(*corners[2:]))
            page.mouse.up()
            expect(summary).to_have_text(f"{count} masks")
        page.get_by_role("button", name="Undo").click()
        expect(summary).to_have_text("2 masks")
        (zip_name, zip_path), (union_name, union) = saved(page, "Save each mask"), saved(page, "Save as one mask")
    boxes, archive = [[25, 13, 80, 70], [5, 5, 50, 40]], zipfile.ZipFile(zip_path)
    (entry,), expected = json.loads(archive.read("masks.json")), segmenter.predict(photo, boxes)
    assert (zip_name, union_name) == ("ring5_masks.zip", "ring5_mask.png")
    assert [each["box"] for each in entry["detections"]] == boxes and expected.any()
    assert np.array_equal([Image.open(archive.open(each["mask"])) for each in entry["detections"]], 255 * expected)
    assert np.array_equal(Image.open(union), 255 * expected.any(0))
