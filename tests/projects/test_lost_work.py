"""No one input, and no Ctrl-C, costs the other photos' results in the projects' commands."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import wbdetr
from PIL import Image

from wbdetr.inference.predictor import Predictor
from wbdetr.projects.cards.reader import build_reader
from wbdetr.projects.cards.settings import ReaderConfig
from wbdetr.util.checkpoint import Checkpoint, save_checkpoint
from wbdetr.util.files import UNFINISHED


@pytest.fixture(params=["cards read", "segment predict", "wheat submit"])
def command(request, shapes, tiny_run):
    """The command on photos/, and a function that gives the photos in its output and whether that looks complete."""
    Path("photos").mkdir()
    for name in "acz":
        shutil.copy(shapes / "val2017/00001.jpg", f"photos/{name}.jpg")
    options = {"weights": tiny_run, "threshold": 0.9, "output_dir": "out"}
    if request.param == "cards read":
        config = ReaderConfig(stn="none")
        save_checkpoint(
            Checkpoint(build_reader(config).state_dict(), config.stored(), [], kind=config.KIND), Path("r.pth")
        )
        options["reader"] = "r.pth"
    elif request.param == "segment predict":
        options["base"] = request.getfixturevalue("tiny_sam")
    else:
        del options["output_dir"]

    def results():
        if request.param == "wheat submit":
            (file,) = Path().glob("submission*.csv")
            return [row[0] for row in csv.reader(file.read_text().splitlines()[1:])], file.name == "submission.csv"
        (file,) = Path("out").glob("*.json")
        return [Path(entry["file"]).stem for entry in json.loads(file.read_text())], not Path(
            "out", UNFINISHED
        ).exists()

    return lambda: wbdetr(*request.param.split(), "photos", **options), results


def fail_on_c(monkeypatch, error):
    predict = Predictor.predict

    def failing(self, photo, *more):
        if photo.source.endswith("c.jpg"):
            raise error
        return predict(self, photo, *more)

    monkeypatch.setattr(Predictor, "predict", failing)


def test_each_file_that_fails_is_named_and_the_rest_are_done(command, monkeypatch, capsys):
    run, results = command
    bad = {"cut.jpg": Path("photos/a.jpg").read_bytes()[:900], "phone.HEIC": b"\0\0\0\x18ftypheic", "raw.dng": b"II*\0"}
    for name, contents in bad.items():
        Path("photos", name).write_bytes(contents)
    Image.new("RGB", (40, 40)).save("photos/pages.tif", save_all=True, append_images=[Image.new("RGB", (40, 40))])
    fail_on_c(monkeypatch, RuntimeError("a fault that nobody foresaw"))
    assert run() == 2 and results()[0] == ["a", "z"]
    said = capsys.readouterr().err
    assert all(name in said for name in (*bad, "pages.tif", "/c.jpg")) and not Path("submission.csv").exists()


def test_ctrl_c_keeps_what_is_done_and_the_output_is_plainly_incomplete(command, monkeypatch):
    run, results = command
    fail_on_c(monkeypatch, KeyboardInterrupt)
    assert run() == 130 and results() == (["a"], False)
