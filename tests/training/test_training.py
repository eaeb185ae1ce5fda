"""Training and evaluation through the command, in this process."""

import json
import shutil
import zipfile
from pathlib import Path

import filelock
import pytest
import torch
from helpers import BOX_AWARE, TINY, edit_coco, log_of, saved, wbdetr
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import wbdetr as api
from wbdetr.datasets.shapes import generate_shapes


def test_a_run_folder_has_detrs_files_and_log_keys(tiny_run):
    files = {path.name for path in tiny_run.iterdir() if not path.name.startswith(".")}
    assert files == {"config.yaml", "log.txt", "steps.jsonl", "checkpoint.pth", "best.pth"}
    log = log_of(tiny_run)
    names = "loss class_error loss_ce loss_bbox_0 loss_giou_unscaled loss_ce_0_unscaled cardinality_error_unscaled"
    assert {f"{part}_{name}" for part in ("train", "test") for name in names.split()} <= log[0].keys()
    assert [entry["epoch"] for entry in log] == [0, 1] and len(log[0]["test_coco_eval_bbox"]) == 12
    assert log[0]["train_lr"] == pytest.approx(1e-3) and log[0]["n_parameters"] > 0
    assert log[0]["train_loss_bbox"] == pytest.approx(5 * log[0]["train_loss_bbox_unscaled"])


def test_a_runs_own_config_repeats_it(tiny_run):
    assert wbdetr(cfg=tiny_run / "config.yaml", output_dir="again", device="cpu") == 0
    torch.testing.assert_close(saved("again")["model"], saved(tiny_run)["model"], atol=0, rtol=0)


def test_eval_writes_what_pycocotools_scores_the_same(learned, tmp_path):
    data, run = learned
    assert wbdetr("--eval", resume=run / "checkpoint.pth", output_dir="out") == 0
    truth = COCO(data / "annotations/instances_val2017.json")
    scorer = COCOeval(truth, truth.loadRes("out/detections.json"), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["AP"] == pytest.approx(scorer.stats[0], abs=1e-9)
    assert metrics["AP"] == pytest.approx(log_of(run)[-1]["test_coco_eval_bbox"][0], abs=0.02)
    assert metrics["AP50"] > 0.7, "the quick recipe did not learn"


def test_detections_carry_the_users_own_ids(tiny_run, own_shapes, tmp_path):
    def name_images(coco):
        for entry, key in [
            *((image, "id") for image in coco["images"]),
            *((row, "image_id") for row in coco["annotations"]),
        ]:
            entry[key] = f"shot {entry[key]}"

    edit_coco(own_shapes, "val", name_images)
    assert wbdetr("--eval", resume=tiny_run, data=own_shapes, output_dir="out") == 0
    detections = json.loads((tmp_path / "out/detections.json").read_text())
    assert {row["image_id"] for row in detections} == {f"shot {n}" for n in range(1, 6)}
    assert {row["category_id"] for row in detections} <= {3, 17, 90}


def test_the_stock_decoder_fits_four_images():
    generate_shapes(Path("four"), train=4, val=1, size=(64, 64))
    model = {"dim_feedforward": 64, "dropout": 0, "redraw_every": 0}
    recipe = {"augment": "none", "batch_size": 4, "epochs": 200, "eval_every": 200, "schedule": "cosine", "lr": 4e-3}
    assert wbdetr(cfg=TINY, data="four", warmup_steps=20, output_dir="run", **model, **recipe) == 0
    assert api.evaluate("run/checkpoint.pth", split="train")["AP50"] >= 0.9


def test_runs_get_folders_of_their_own_and_are_never_overwritten(shapes, tiny_run, tmp_path, capsys):
    assert wbdetr(cfg=TINY, data=shapes, epochs=1) == wbdetr(cfg=TINY, data=shapes, epochs=1) == 0
    assert len(list(tmp_path.glob("runs/*/checkpoint.pth"))) == 2
    before = (tiny_run / "checkpoint.pth").read_bytes()
    assert wbdetr(cfg=TINY, data=shapes, output_dir=tiny_run) == 2
    assert "--resume auto" in capsys.readouterr().err and (tiny_run / "checkpoint.pth").read_bytes() == before
    (tmp_path / "config.yaml").write_text("mine: precious")
    assert wbdetr(cfg=TINY, data=shapes, output_dir=".") == 2
    assert (tmp_path / "config.yaml").read_text() == "mine: precious"
    with filelock.FileLock(tmp_path / "busy/.lock"):
        assert wbdetr(cfg=TINY, data=shapes, output_dir="busy") == 2


def test_a_finished_run_says_so_and_more_epochs_continue_it(tiny_run, shapes, capsys):
    shutil.copytree(tiny_run, "run")
    assert wbdetr(resume="run/checkpoint.pth") == 0
    assert "finished" in capsys.readouterr().out and len(log_of("run")) == 2
    assert wbdetr(resume="run/checkpoint.pth", epochs=3, device="cpu") == 0
    assert wbdetr(cfg=TINY, data=shapes, epochs=3, output_dir="whole") == 0
    assert [entry["epoch"] for entry in log_of("run")] == [0, 1, 2]
    torch.testing.assert_close(saved("run")["model"], saved("whole")["model"], atol=0, rtol=0)


def test_a_run_that_continues_elsewhere_takes_its_log_and_best_weights_along(learned):
    assert wbdetr(resume=learned[1], epochs=21, lr=1, output_dir="moved") == 0
    assert len(log_of("moved")) == 21
    assert saved("moved", "best.pth")["metrics"] == saved(learned[1], "best.pth")["metrics"]


def test_snapshots_are_kept_and_resuming_one_leaves_its_run_alone(shapes, tmp_path):
    assert wbdetr(cfg=TINY, data=shapes, epochs=3, lr_drop=2, output_dir="run") == 0
    assert [path.name for path in tmp_path.glob("run/checkpoint0*")] == ["checkpoint0001.pth"]
    assert [entry["train_lr"] for entry in log_of("run")] == pytest.approx([1e-3, 1e-3, 1e-4])
    assert wbdetr(resume="run/checkpoint0001.pth", epochs=4) == 0
    (branch,) = tmp_path.glob("runs/*")
    assert (len(log_of("run")), len(log_of(branch))) == (3, 4) and (branch / "best.pth").exists()
    assert wbdetr(cfg=TINY, data=shapes, epochs=101, start_epoch=99, output_dir="long") == 0
    assert [path.name for path in tmp_path.glob("long/checkpoint0*")] == ["checkpoint0099.pth"]


def test_patience_stops_a_run_that_does_not_improve(shapes, capsys):
    assert wbdetr(cfg=TINY, data=shapes, lr=0, redraw_every=0, epochs=50, patience=2, output_dir="run") == 0
    assert len(log_of("run")) == 3 and "Stopped early" in capsys.readouterr().out


def test_best_holds_the_best_weights(learned):
    _, run = learned
    best = max(entry["test_coco_eval_bbox"][0] for entry in log_of(run) if "test_loss" in entry)
    assert saved(run, "best.pth")["metrics"]["AP"] == best


@pytest.mark.parametrize("decoder", [{}, BOX_AWARE], ids=["detr", "box_aware"])
def test_weights_start_a_new_run_with_a_new_head_for_new_classes(shapes, own_shapes, decoder):
    def change_classes(coco):
        coco["categories"][1]["name"] = "new"  # Id 3, which is label 0.
        coco["categories"].append({"id": 99, "name": "newer"})

    for split in ("train", "val"):
        edit_coco(own_shapes, split, change_classes)
    assert wbdetr(cfg=TINY, data=shapes, epochs=1, output_dir="first", **decoder) == 0
    assert wbdetr(resume="first/checkpoint.pth", data=own_shapes, epochs=2) == 2
    assert wbdetr(weights="first/best.pth", data=own_shapes, lr=0, redraw_every=0, output_dir="second") == 0
    first, second = saved("first")["model"], saved("second")["model"]
    for name, old in first.items():
        if "class_head" in name:
            assert len(second[name]) == len(old) + 1 and not torch.equal(second[name][0], old[0])
            assert torch.equal(second[name][1:3], old[1:3]) and torch.equal(second[name][4:], old[3:])
        else:
            assert torch.equal(second[name], old), name


def test_a_crowded_image_gives_a_new_model_more_queries_and_stops_a_resumed_one(tiny_run, own_shapes, capsys):
    def crowd(coco):
        first = coco["annotations"][0]
        coco["annotations"] += [first | {"id": 900 + n, "bbox": [4 * n, 5, 4, 9]} for n in range(20)]

    edit_coco(own_shapes, "train", crowd)
    assert wbdetr(resume=tiny_run / "checkpoint.pth", data=own_shapes, epochs=3, output_dir="resumed") == 2
    assert "00001.jpg" in capsys.readouterr().err
    assert wbdetr(weights=tiny_run, data=own_shapes, epochs=1, output_dir="run") == 0
    assert len(saved("run")["model"]["decoder.queries"]) > 20
    assert wbdetr(resume="run", num_queries=10, epochs=2) == 0


def test_classes_that_do_not_overlap_are_an_error(tiny_run, own_shapes, capsys):
    edit_coco(own_shapes, "val", lambda coco: [entry.update(name=f"c{entry['id']}") for entry in coco["categories"]])
    assert wbdetr("--eval", resume=tiny_run, data=own_shapes) == 2
    assert "share no class" in capsys.readouterr().err


def test_a_missing_image_is_reported_before_training(own_shapes, capsys, tmp_path):
    (own_shapes / "train2017/00003.jpg").unlink()  # The validation set has another picture of that name.
    assert wbdetr(cfg=TINY, data=own_shapes) == 2
    assert "00003.jpg" in capsys.readouterr().err and not (tmp_path / "runs").exists()


@pytest.mark.parametrize("kept", [0.9, 0], ids=["truncated", "empty"])
@pytest.mark.parametrize(("split", "code"), [("train", 0), ("val", 2)])
def test_a_broken_image_is_skipped_in_training_and_an_error_in_evaluation(own_shapes, capsys, kept, split, code):
    path = own_shapes / f"{split}2017/00002.jpg"
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert wbdetr(cfg=TINY, data=own_shapes, batch_size=1, output_dir="run") == code
    assert capsys.readouterr().err.count(str(path)) == 1
    if kept:  # Its header is sound, so training ran, and none of that is lost.
        assert saved("run")["training"]["state"]["step"] >= 3


class Planted:
    def __reduce__(self):
        return open, ("planted", "w")


def flip_a_weight(path):
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda member: member.file_size)
    contents = bytearray(path.read_bytes())
    contents[largest.header_offset + 1000] ^= 1
    path.write_bytes(contents)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "cut short"),
        (flip_a_weight, "damaged"),
        (lambda path: path.write_text("hello"), "not a WB-DETR checkpoint"),
        (lambda path: torch.save({"model": {}}, path), "not a WB-DETR checkpoint"),
        (lambda path: torch.save({"model": Planted()}, path), "never opened"),
        (lambda path: torch.save(torch.load(path) | {"format_version": 99}, path), "Upgrade"),
    ],
)
def test_a_bad_checkpoint_gets_a_clear_error(tiny_run, tmp_path, capsys, spoil, said):
    spoil(shutil.copy(tiny_run / "checkpoint.pth", tmp_path / "bad.pth"))
    assert wbdetr("--eval", resume="bad.pth") == 2
    error = capsys.readouterr().err
    assert said in error and "bad.pth" in error and not (tmp_path / "planted").exists()


def test_profile(shapes, tmp_path, capsys):
    assert wbdetr("--profile", cfg=TINY, data=shapes, output_dir="run") == 0
    output = capsys.readouterr().out
    assert all(phase in output for phase in ("data", "forward", "matching", "backward", "optimiser"))
    assert json.loads((tmp_path / "run/trace.json").read_text())["traceEvents"]
