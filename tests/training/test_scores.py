"""Which images are scored, and where the scores go."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import TINY, edit_coco, saved, wbdetr

import wbdetr as api


def unsplit(shapes, split, folder):
    shutil.copytree(shapes / f"{split}2017", Path(folder, "images"))
    shutil.copy(shapes / f"annotations/instances_{split}2017.json", Path(folder, "result.json"))
    return folder


def scored_images(output_dir, **settings):
    assert wbdetr("--eval", output_dir=output_dir, **settings) == 0
    return {row["image_id"] for row in json.loads(Path(output_dir, "detections.json").read_text())}


def test_an_unsplit_folder_is_scored_whole_unless_it_is_the_runs_own_and_a_run_keeps_its_split(shapes):
    own = unsplit(shapes, "train", "own")
    labels = Path(own, "result.json")
    whole = json.loads(labels.read_text())
    fewer = {"images": whole["images"][:5], "annotations": [row for row in whole["annotations"] if row["image_id"] < 6]}
    labels.write_text(json.dumps(whole | fewer))
    assert wbdetr(cfg=TINY, data=own, epochs=1, output_dir="run") == 0
    held_out = scored_images("a", resume="run")
    assert len(held_out) == 1 and len(scored_images("b", resume="run", data=unsplit(shapes, "val", "other"))) == 5
    labels.write_text(json.dumps(whole))
    assert wbdetr(resume="run", epochs=2) == 0
    assert scored_images("c", resume="run") == held_out and len(saved("run")["split"]["train"]) == 9


@pytest.mark.parametrize("left", [[], [{"iscrowd": 1}]], ids=["none", "a crowd"])
def test_validation_without_boxes_is_refused_before_training(own_shapes, capsys, left):
    edit_coco(own_shapes, "val", lambda coco: coco.update(annotations=[coco["annotations"][0] | each for each in left]))
    assert wbdetr(cfg=TINY, data=own_shapes, output_dir="run") == 2
    assert "no boxes to score" in capsys.readouterr().err and not Path("run").exists()


def test_only_the_same_scoring_may_be_repeated_into_a_folder(tiny_run, capsys):
    common = {"resume": tiny_run / "best.pth", "output_dir": "out"}
    assert wbdetr("--eval", **common) == wbdetr("--eval", batch_size=1, **common) == 0
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    for other in ({"resume": tiny_run / "checkpoint.pth"}, {"split": "train"}, {"image_size": 32}):
        assert wbdetr("--eval", **common | other) == 2
    assert before == {path: path.read_bytes() for path in Path("out").iterdir()}
    Path("out/scored.json").unlink()  # As a release left the folder.
    assert wbdetr("--eval", **common) == 2 and capsys.readouterr().err.count("Choose another --output_dir") == 4


def test_eval_counts_precision_and_recall_at_the_threshold_that_predict_uses(learned, capsys):
    _, run = learned
    metrics = api.evaluate(run, image_size=96)  # Another size has another best threshold.
    assert metrics["working_threshold"] == api.load(run).threshold != metrics["threshold"]
    assert f"{100 * metrics['recall']:.1f}" in capsys.readouterr().out
    assert api.load(run, threshold=0.125).least_scores().tolist() == [0.125] * 3
