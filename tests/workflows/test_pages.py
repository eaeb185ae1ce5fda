"""The report and the demo, in a real browser."""

import json
import os
import re
import shutil
import signal

import pytest
from helpers import finish, free_port, start, wbdetr

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.strays = []

        def stay_on_this_machine(route):
            if route.request.url.startswith(("http://127.0.0.1:", "file:")):
                route.continue_()
            else:
                page.strays.append(route.request.url)
                route.abort()

        page.route("**/*", stay_on_this_machine)
        yield page
        browser.close()


def test_the_report_overlays_runs_and_shows_names_as_typed(page, learned, tiny_run, tmp_path):
    (tmp_path / "<b>detr").mkdir()
    entries = (
        {"train_loss": 9 - n, "train_class_error": 50, "test_coco_eval_bbox": [0.42] * 12, "epoch": n} for n in range(3)
    )
    (tmp_path / "<b>detr/log.txt").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    assert wbdetr("report", learned[1], tiny_run, "<b>detr/log.txt", output="report.html") == 0
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("script, b").count() == 0 and not page.strays
    assert page.locator("table").first.locator("tbody tr").last.inner_text().split()[:5] == [
        "<b>detr",
        "-",
        "3",
        "0",
        "42.0",
    ]
    assert {"learned", "tiny", "<b>detr"} <= set(page.locator("svg").first.locator("text").all_text_contents())
    for place in ("td", "th", "svg text"):
        assert {"<script>", "dañado", "$5 to $9"} <= set(page.locator(place).all_text_contents())
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) >= 5 and all(widths)


def test_a_report_without_the_data_still_has_its_curves(tiny_run, tmp_path, capsys):
    assert wbdetr("report", tiny_run, data="moved", output="report.html") == 0
    assert "moved" in capsys.readouterr().err and "<svg" in (tmp_path / "report.html").read_text()
    assert wbdetr("report", tiny_run / "config.yaml") == wbdetr("report", "nowhere") == 2


def test_the_demo_shows_boxes_and_follows_the_threshold(page, learned):
    pytest.importorskip("gradio")
    from playwright.sync_api import expect

    port = free_port()
    server = start("demo", through=["-u"], weights=learned[1], port=port)
    try:
        assert any(f"127.0.0.1:{port}" in line for line in server.stdout)
        page.goto(f"http://127.0.0.1:{port}")
        page.locator("input[type=file]").first.set_input_files(learned[0] / "val2017/00001.jpg")
        listing, threshold = (
            page.get_by_label("Score, class and box"),
            page.get_by_label("number input for Score threshold"),
        )
        expect(listing).not_to_have_value("", timeout=60_000)
        assert 0 < int(listing.input_value().split()[0]) < 10
        threshold.fill("1")
        expect(listing).to_have_value("0 found", timeout=30_000)
        threshold.fill("0")
        expect(listing).not_to_have_value("0 found", timeout=30_000)
        assert "<script>" in listing.input_value() and "dañado" in listing.input_value()
        expect(page.locator("img[src$='.jpeg']")).to_be_visible()
        assert not page.strays
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        finish(server, None)


def test_two_clicks_give_a_mask(page, tiny_sam, rings):
    pytest.importorskip("gradio")
    from playwright.sync_api import expect

    port = free_port()
    server = start("segment", "demo", through=["-u"], base=tiny_sam, port=port)
    try:
        assert any(f"127.0.0.1:{port}" in line for line in server.stdout)
        page.goto(f"http://127.0.0.1:{port}")
        page.locator("input[type=file]").first.set_input_files(rings / "test/images/ring5.png")
        note, canvas = page.get_by_label("Next"), page.locator("#canvas img")
        expect(note).to_have_value(re.compile("^Click one corner"), timeout=60_000)
        expect(canvas).to_have_js_property("naturalWidth", 120)
        for (dx, dy), said in (((30, 20), "^Now click"), ((-20, -25), r"^The mask in \d+ \d+ \d+ \d+ covers")):
            frame = canvas.bounding_box()
            canvas.click(position={"x": frame["width"] / 2 + dx, "y": frame["height"] / 2 + dy})
            expect(note).to_have_value(re.compile(said), timeout=30_000)
        x1, y1, x2, y2 = map(int, note.input_value().split()[3:7])
        assert x1 < 60 < x2 and y1 < 40 < y2 and not page.strays
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        finish(server, None)
