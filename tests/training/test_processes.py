"""Real processes, launchers and signals."""

import json
import re
from pathlib import Path

import pytest
import torch
from helpers import TINY, edit_coco, finish, free_port, launcher, log_of, saved, start, wbdetr

from wbdetr.datasets.shapes import generate_shapes
from wbdetr.training.run_folder import read_log

STOPPED = 130


def assert_same_run(run, reference):
    torch.testing.assert_close(saved(run)["model"], saved(reference)["model"], atol=0, rtol=0)
    torch.testing.assert_close(saved(run, "best.pth")["model"], saved(reference, "best.pth")["model"], atol=0, rtol=0)
    assert saved(run)["training"]["state"]["best"] == saved(reference)["training"]["state"]["best"]
    assert [entry | {"seconds": 0} for entry in log_of(run)] == [entry | {"seconds": 0} for entry in log_of(reference)]


def mean_gradients(run):
    return [state["exp_avg"] for state in saved(run)["training"]["optimizer"]["adamw"]["state"].values()]


def test_processes_batches_and_accumulation_make_the_same_update(tmp_path):
    # Only two of five images have objects, so a process has none; the second step has one image for two processes.
    generate_shapes(tmp_path / "data", train=5, val=3, size=(72, 96))
    edit_coco(
        "data", "train", lambda coco: coco.update(annotations=[r for r in coco["annotations"] if r["image_id"] == 1])
    )
    common = {"cfg": TINY, "data": "data", "epochs": 2, "dropout": 0, "lr": 1e-6, "clip_max_norm": 0}
    two = start(
        through=[*launcher(2, "torch.distributed.launch"), "--use_env"], batch_size=2, output_dir="two", **common
    )
    assert (
        wbdetr(batch_size=4, output_dir="large", **common) == wbdetr(batch_size=2, output_dir="summed", **common) == 0
    )
    finish(two)
    assert max(gradient.abs().max() for gradient in mean_gradients("large")) > 0.01
    for run in ("two", "summed"):
        torch.testing.assert_close(mean_gradients(run), mean_gradients("large"), atol=2e-5, rtol=1e-3)
        assert log_of(run)[-1]["train_loss"] == pytest.approx(log_of("large")[-1]["train_loss"], rel=1e-4)


def test_evaluation_counts_each_image_once_with_more_processes_than_images(tiny_run, own_shapes, tmp_path):
    def keep_two(coco):
        coco.update(images=coco["images"][:2], annotations=[row for row in coco["annotations"] if row["image_id"] <= 2])

    edit_coco(own_shapes, "val", keep_two)
    common = {"resume": tiny_run, "data": own_shapes, "batch_size": 1, "device": "cpu"}
    three = start("--eval", through=launcher(3, "torch.distributed.launch"), output_dir="three", **common)
    assert wbdetr("--eval", output_dir="one", **common) == 0
    finish(three)
    for name in ("detections.json", "metrics.json"):
        assert json.loads((tmp_path / "three" / name).read_text()) == json.loads((tmp_path / "one" / name).read_text())


def on_two_nodes(**settings):
    port = free_port()
    return [start(through=launcher(1, nodes=2, node=node, port=port), cfg=TINY, **settings) for node in (0, 1)]


def test_two_nodes_train_together_and_a_preempted_run_resumes_exactly(shapes):
    common = {"data": shapes, "epochs": 30, "eval_every": 10, "num_workers": 1, "ema": True, "log_every": 1}
    assert "2 x cpu" in "".join(map(finish, on_two_nodes(output_dir="whole", **common)))
    common |= {"cfg": TINY, "output_dir": "run", "resume": "auto"}
    assert "Stopped and saved" in finish(start(through=launcher(2), fault="preempt:4", **common), None)
    assert 4 < saved("run")["training"]["state"]["step"] < 90
    finish(start(through=launcher(2), **common))
    assert_same_run("run", "whole")
    resumed, whole = (read_log(Path(run, "steps.jsonl")) for run in ("run", "whole"))
    assert [entry["step"] for entry in resumed] == list(range(1, 91))
    assert [entry["loss"] for entry in resumed] == [entry["loss"] for entry in whole]


def test_a_preflight_on_two_processes_keeps_the_stated_batch_and_leaves_nothing(shapes, tmp_path):
    # The YAML's batch_size of 2 would make a step of 4.
    settings = {"cfg": TINY, "data": shapes, "effective_batch": 2, "epochs": 10**6, "max_minutes": 0.02}
    output = finish(start("--preflight", through=launcher(2), output_dir="run", **settings))
    assert "2 x cpu" in output and "5 x 2 images" in output and not list(tmp_path.iterdir())
    for figure in (r"Peak memory +(\S+) GiB", r"(\S+) images a second", r"a step's (\S+) ms"):
        (found,) = re.findall(figure, output)
        assert float(found.replace(",", "")) > 0
    assert re.search(r"Time to finish +0.00 days", output)


def test_two_processes_write_test_dev_results_in_cocos_ids(tiny_run, own_shapes, tmp_path):
    generate_shapes(tmp_path / "other", train=3, val=1, size=(80, 64))
    (tmp_path / "other/train2017").rename(own_shapes / "test2017")
    val = json.loads((own_shapes / "annotations/instances_val2017.json").read_text())
    images = [{"id": 500 + n, "file_name": f"0000{n}.jpg", "height": 80, "width": 64} for n in (1, 2, 3)]
    for name, listed in (("test-dev2017", images[:2]), ("test2017", images)):
        info = {"images": listed, "categories": val["categories"]}
        (own_shapes / f"annotations/image_info_{name}.json").write_text(json.dumps(info))
    finish(start("--eval", through=launcher(2), resume=tiny_run, data=own_shapes, split="test", output_dir="out"))
    results = json.loads((tmp_path / "out/detections.json").read_text())
    assert {row["image_id"] for row in results} == {501, 502} and not (tmp_path / "out/metrics.json").exists()
    assert all(row.keys() == {"image_id", "category_id", "bbox", "score"} for row in results)
    assert {row["category_id"] for row in results} <= {3, 17, 90}


def test_when_one_node_fails_all_exit_with_the_cause(shapes):
    for node in on_two_nodes(data=shapes, fault="crash:1", output_dir="run"):
        assert "the planted fault" in finish(node, None)


@pytest.mark.parametrize(("fault", "workers"), [("SIGTERM:3", 2), ("SIGINT:0", 1), ("stop_evaluating", 0)])
def test_a_signal_saves_and_the_resumed_run_is_the_uninterrupted_one(shapes, tiny_run, fault, workers):
    common = {"cfg": TINY, "data": shapes, "output_dir": "run", "resume": "auto"}
    output = finish(start(fault=fault, num_workers=workers, **common), STOPPED)
    assert "Stopped and saved" in output and "Traceback" not in output
    assert saved("run")["training"]["state"]["epoch_step"] > 0
    assert wbdetr(**common) == 0
    assert_same_run("run", tiny_run)


def test_a_killed_quick_run_resumes_from_its_last_save_within_an_epoch(shapes):
    common = {"cfg": "quick", "data": shapes, "image_size": 64, "epochs": 4, "batch_size": 2, "effective_batch": 2}
    common |= {"device": "cpu", "resume": "auto"}
    finish(start(fault="SIGKILL:7", save_minutes=0, output_dir="run", **common), None)
    assert saved("run")["training"]["state"]["step"] == 7
    assert wbdetr(output_dir="run", **common) == wbdetr(output_dir="whole", **common) == 0
    assert_same_run("run", "whole")


def test_a_run_resumes_on_another_number_of_processes(shapes):
    common = {"cfg": TINY, "data": shapes, "dropout": 0, "lr": 1e-6, "resume": "auto"}
    finish(start(through=launcher(2), fault="SIGTERM:0", output_dir="run", **common), None)
    assert saved("run")["training"]["state"]["step"] == 1
    assert wbdetr(output_dir="run", **common) == wbdetr(output_dir="whole", **common) == 0
    torch.testing.assert_close(mean_gradients("run"), mean_gradients("whole"), atol=1e-6, rtol=1e-3)


def test_a_full_disk_leaves_the_last_checkpoint_whole(shapes, tiny_run, tmp_path):
    common = {"cfg": TINY, "data": shapes, "output_dir": "run", "resume": "auto"}
    output = finish(start(fault="full_disk:4", **common), 2)
    assert "Cannot write run/checkpoint.pth" in output and "Traceback" not in output
    assert saved("run")["training"]["state"]["step"] == 3 and not list(tmp_path.glob("run/*.partial"))
    assert wbdetr(**common) == 0
    assert_same_run("run", tiny_run)


def test_a_step_that_is_not_finite_on_one_process_is_skipped_by_all(shapes):
    output = finish(start(through=launcher(2), fault="infinite_loss:1", cfg=TINY, data=shapes, output_dir="run"))
    assert len(re.findall(r"Step 1 was skipped.*Image ids: \d+, \d+, \d+, \d+\.", output)) == 1
    checkpoint = saved("run")
    assert checkpoint["training"]["optimizer"]["adamw"]["state"][0]["step"] == 5
    assert all(tensor.isfinite().all() for tensor in checkpoint["model"].values())
    assert log_of("run")[0]["train_loss"] < 1000


def test_several_such_steps_in_a_row_stop_the_run(shapes):
    output = finish(
        start(fault="nan_gradients:3", cfg=TINY, data=shapes, epochs=9, optimizer="muon", output_dir="run"), 2
    )
    assert "5 steps in a row" in output and "--lr" in output
    assert all(tensor.isfinite().all() for tensor in saved("run")["model"].values())


def test_running_out_of_memory_names_what_helps(shapes):
    output = finish(start(fault="memory:0", cfg=TINY, data=shapes, output_dir="run"), 2)
    assert "--batch_size" in output and "--grad_checkpoint" in output and "Traceback" not in output
    assert wbdetr(cfg=TINY, data=shapes, batch_size=1, output_dir="run") == 0  # The folder is still free.
