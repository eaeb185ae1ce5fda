"""What users stored with a release opens whole. The release itself, taken from git, writes the files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import BOX_AWARE, ONE_THREAD, ROOT, TINY, downloaded, flags, log_of, saved, wbdetr

import wbdetr as api
from wbdetr.models.weights import open_checkpoint
from wbdetr.settings.detr import DINOV2

COMMIT_OF_FORMAT = {1: "3b09363", 2: "7811b75", 3: "58a5d60"}


def run_released(version, commands):
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT_OF_FORMAT[version]], capture_output=True)
    assert archive.returncode == 0, "This needs the project's whole history: git fetch --unshallow"
    Path("release").mkdir()
    subprocess.run(["tar", "-x", "-C", "release"], input=archive.stdout, check=True)
    script = f"import runpy; main = runpy.run_path('release/main.py')['main']; assert not any(map(main, {commands}))"
    subprocess.run([sys.executable, "-c", script], env=ONE_THREAD, check=True, capture_output=True)


@pytest.mark.parametrize("version", COMMIT_OF_FORMAT)
@pytest.mark.parametrize(
    "settings", [{}, BOX_AWARE | {"optimizer": "muon", "position_embedding": "local"}], ids=["detr", "box_aware"]
)
def test_a_released_run_predicts_as_it_did_and_resumes(version, settings, shapes):
    photo = str(shapes / "val2017/00001.jpg")
    commands = [
        flags(cfg=TINY, data=shapes, output_dir="run", **settings),
        flags(resume="run", epochs=3, dropout=0, augment="none", effective_batch=10, output_dir="resumed_then"),
        ["predict", photo, *flags(weights="run", threshold=0, output_dir="then")],
        ["export", *flags(weights="run", output="shared.safetensors")],
    ]
    run_released(version, commands)
    assert saved("run")["format_version"] == version

    then = json.loads(Path("then/predictions.json").read_text())[0]["detections"]
    then = [each for place, each in enumerate(then) if each["box"] not in [other["box"] for other in then[:place]]]
    for weights in ("run", "shared.safetensors"):
        now = api.load(weights).predict(photo, threshold=0)
        assert now.names == [each["name"] for each in then]
        torch.testing.assert_close(now.boxes, torch.tensor([each["box"] for each in then]), atol=0.02, rtol=0)
        torch.testing.assert_close(now.scores, torch.tensor([each["score"] for each in then]), atol=1e-4, rtol=0)
    assert wbdetr(cfg="run/config.yaml", output_dir="repeated") == wbdetr(weights="run", data=shapes) == 0
    assert wbdetr(resume="run", epochs=3, dropout=0, augment="none", effective_batch=10) == 0
    assert wbdetr("report", "run") == 0 and len(log_of("run")) == 3
    if version > 1:  # The same step from the same optimiser state. Format 1's release had another loss for proposals.
        then, now = (open_checkpoint(f"{run}/checkpoint.pth").model for run in ("resumed_then", "run"))
        for name in (name for name in now if name.endswith("weight")):
            assert (then[name] - now[name]).abs().mean() < 2e-5, name


def test_an_accurate_run_keeps_its_own_model_under_todays_preset(shapes, capsys):
    downloaded(DINOV2)
    small = {"data": shapes, "image_size": 64, "vit_views": 1, "precision": "fp32"}
    photo = str(shapes / "val2017/00001.jpg")
    predict = ["predict", photo, *flags(weights="run", threshold=0, precision="fp32", output_dir="then")]
    run_released(3, [flags(cfg="accurate", **small, epochs=1, output_dir="run"), predict])

    then = json.loads(Path("then/predictions.json").read_text())[0]["detections"]
    now = api.load("run", precision="fp32").predict(photo, threshold=0)
    torch.testing.assert_close(now.scores, torch.tensor([each["score"] for each in then]), atol=1e-3, rtol=0)
    parts = list(saved("run")["model"])
    assert wbdetr(cfg="run/config.yaml", output_dir="repeated") == 0
    assert wbdetr(cfg="accurate", weights="run", **small, epochs=1, output_dir="tuned") == 0
    assert wbdetr(cfg="accurate", resume="run", epochs=2) == 0
    assert list(saved("tuned")["model"]) == list(saved("run")["model"]) == parts != list(saved("repeated")["model"])
    assert wbdetr(weights="run", **small, affinity_samples=14) == 2 and "contradicts" in capsys.readouterr().err


def test_a_released_run_that_tuned_its_vit_resumes(shapes):
    downloaded(DINOV2)
    run_released(3, [flags(cfg="accurate", data=shapes, image_size=64, vit_lr=1e-5, epochs=1, output_dir="run")])
    then = saved("run")
    assert wbdetr(resume="run", epochs=2) == 0
    now, matrix = saved("run"), "vit.layers.3.ffn.expand.weight"
    assert 0 < (now["model"][matrix] - then["model"][matrix]).abs().max() < 1e-4
    counts = [
        {int(state["step"]) for state in run["training"]["optimizer"]["adamw"]["state"].values()} for run in (then, now)
    ]
    assert counts == [{then["training"]["state"]["step"]}, {now["training"]["state"]["step"]}]
