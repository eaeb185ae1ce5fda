"""The competition's metric and its submission file."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import real, wbdetr

import wbdetr as api
from wbdetr.projects.wheat.competition import image_score

TRUTH = np.array([[0.0, 0, 100, 100], [200, 0, 300, 100]])


@pytest.mark.parametrize(
    ("found", "truth", "expected"),
    [
        (TRUTH, TRUTH, 1),
        (TRUTH[:1], TRUTH, 1 / 2),
        (TRUTH[[0, 0, 1]], TRUTH, 2 / 3),
        (TRUTH[:0], TRUTH, 0),
        (TRUTH, TRUTH[:0], 0),
        (TRUTH[:0], TRUTH[:0], 1),
        ([[0, 0, 100, 62]], TRUTH[:1], 3 / 6),  # It passes 0.5, 0.55 and 0.6.
        ([[0, 0, 100, 62], TRUTH[1]], TRUTH, (3 * 1 + 3 / 3) / 6),
    ],
)
def test_an_images_score(found, truth, expected):
    assert image_score(np.array(found), truth) == pytest.approx(expected)


def test_the_surer_detection_chooses_first():
    truth = np.array([[0.0, 0, 100, 100], [0, 0, 100, 60]])
    between, tall = [0, 0, 100, 79], [0, 0, 100, 125]  # The first fits both objects, the second only the larger.
    assert image_score(np.array([tall, between]), truth) == 1
    assert image_score(np.array([between, tall]), truth) == pytest.approx(1 / 3)


def test_the_submission_holds_the_detections_and_the_score_follows_them(learned, capsys):
    data, run = learned
    assert wbdetr("wheat", "submit", data / "val2017", weights=run) == 0
    header, *rows = csv.reader(Path("submission.csv").read_text().splitlines())
    assert header == ["image_id", "PredictionString"] and [row[0] for row in rows] == [f"{n:05}" for n in range(1, 21)]
    score, x, y, width, height = np.array(rows[0][1].split(), dtype=float).reshape(-1, 5).T
    found = api.load(run).predict(data / "val2017/00001.jpg")
    assert np.allclose(np.stack([x, y, x + width, y + height], 1), found.boxes, atol=1)
    assert np.allclose(score, found.scores, atol=0.03)
    assert wbdetr("wheat", "submit", data / "val2017", weights=run) == 2  # It exists.
    scores = []
    for threshold in (api.load(run).threshold, 1):
        assert wbdetr("wheat", "score", weights=run, data=data, threshold=threshold) == 0
        scores.append(float(capsys.readouterr().out.partition("Competition score: ")[2].split()[0]))
    assert scores[0] > 0.4 and scores[1] == 0


@pytest.mark.parametrize("names", [["=cmd.jpg"], ["a.jpg", "a.png"], ["broken.jpg"]])
def test_no_submission_is_written_that_would_be_wrong_or_unsafe(names, tiny_run, shapes, capsys):
    Path("test").mkdir()
    for name in names:
        shutil.copy(shapes / "val2017/00001.jpg" if name != "broken.jpg" else tiny_run / "log.txt", f"test/{name}")
    assert wbdetr("wheat", "submit", "test", weights=tiny_run) == 2
    assert names[0] in capsys.readouterr().err and not Path("submission.csv").exists()


def test_wheatlo_trains_on_kaggles_table():
    data = real("wheat/kaggle2020")
    assert wbdetr(cfg="wheatlo", data=data, darknet_width=2, image_size=96, epochs=1, output_dir="run") == 0
    assert wbdetr("wheat", "score", weights="run", data=data) == 0
