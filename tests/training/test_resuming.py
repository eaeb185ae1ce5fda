"""What a run takes from an earlier one, by `--resume` or `--weights`, and how its clock runs."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from helpers import TINY, edit_coco, log_of, saved, wbdetr

from wbdetr import Config
from wbdetr.projects.cards.settings import ReaderConfig
from wbdetr.runner import task_settings
from wbdetr.settings.resolve import read_settings
from wbdetr.training import clock
from wbdetr.training.optimiser import Optimiser
from wbdetr.util.checkpoint import Checkpoint, save_checkpoint
from wbdetr.workflows import train, train_settings


@pytest.fixture
def now(monkeypatch):
    """The run's clock, which moves a second in each step."""
    time, step = SimpleNamespace(seconds=0), Optimiser.step

    def timed_step(*arguments):
        time.seconds += 1
        return step(*arguments)

    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: time.seconds))
    monkeypatch.setattr(Optimiser, "step", timed_step)
    return time


def state_of(run):
    return saved(run)["training"]["state"]


def settings_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def edit_checkpoint(run, change):
    change(checkpoint := saved(run))
    torch.save(checkpoint, Path(run, "checkpoint.pth"))


def test_max_minutes_fits_the_schedule_and_counts_time_already_spent(shapes, now):
    assert wbdetr(cfg=TINY, data=shapes, epochs=500, max_minutes=0.25, output_dir="run") == 0
    log = log_of("run")
    assert state_of("run")["step"] == 15 and log[-1]["train_lr"] == pytest.approx(1e-4) and "test_loss" in log[-1]
    assert wbdetr(resume="run/checkpoint.pth", max_minutes=0.3) == 0
    assert state_of("run")["step"] == 18


def test_preparing_counts_as_time_and_the_rate_runs_its_course_in_the_rest(shapes, now, monkeypatch, capsys):
    def prepare():
        now.seconds += 10

    run_job = train.run_job
    monkeypatch.setattr(train, "run_job", lambda job, *others: run_job(replace(job, prepare=prepare), *others))
    common = {"cfg": TINY, "data": shapes, "epochs": "auto", "schedule": "linear", "log_every": 1}
    assert wbdetr(max_minutes=0.25, output_dir="run", **common) == 0
    rates = [yaml.safe_load(line)["lr"] for line in Path("run/steps.jsonl").read_text().splitlines()]
    assert rates == pytest.approx([1e-3, 8e-4, 6e-4, 4e-4, 2e-4]) and state_of("run")["seconds"] == 15
    assert wbdetr(max_minutes=0.1, output_dir="slow", **common) == 0 and "00:06 over" in capsys.readouterr().out
    assert state_of("slow")["step"] == 2


def test_asking_a_finished_run_for_more_trains_on_and_repeating_its_command_does_not(shapes, now, capsys):
    command = {"cfg": TINY, "data": shapes, "max_minutes": 0.05, "output_dir": "run", "resume": "auto"}
    assert wbdetr(**command) == wbdetr(**command) == wbdetr(**command | {"epochs": 9}) == 0
    assert len(log_of("run")) == 1 and capsys.readouterr().out.count("set --max_minutes above") == 2
    assert wbdetr(cfg=TINY, resume="run") == 0 and len(log_of("run")) == 1
    assert wbdetr(resume="run", epochs=2) == wbdetr(resume="run", epochs=2) == 0 and len(log_of("run")) == 2
    assert wbdetr(resume="run", max_minutes=0.15) == 0 and len(log_of("run")) == 3


def test_more_epochs_give_a_run_that_stopped_early_new_patience(shapes):
    command = {"cfg": TINY, "data": shapes, "lr": 0, "redraw_every": 0, "patience": 1, "epochs": 9}
    assert wbdetr(output_dir="run", **command) == wbdetr(resume="run", **command) == 0 and len(log_of("run")) == 2
    assert wbdetr(resume="run", epochs=10) == 0 and len(log_of("run")) == 3


@pytest.mark.parametrize("released", [False, True])
def test_earlier_flags_outrank_the_yaml_and_changes_are_printed(shapes, capsys, released):
    Path("mine.yaml").write_text(f"{TINY.read_text()}optimizer: adamw\nweight_decay: 0.1\n")
    assert wbdetr(cfg="mine.yaml", data=shapes, lr=5e-5, optimizer="sgd", epochs=1, output_dir="run") == 0
    if released:  # It does not say what was typed.
        edit_checkpoint("run", lambda checkpoint: checkpoint["training"].pop("typed"))
    Path("mine.yaml").write_text(Path("mine.yaml").read_text().replace("decay: 0.1", "decay: 0.2"))
    for epochs in (2, 3):
        assert wbdetr(cfg="mine.yaml", resume="run", epochs=epochs) == 0
    settings, output = settings_of("run"), capsys.readouterr().out
    assert (settings["lr"], settings["optimizer"]) == (5e-5, "sgd") and "lr 5e-05 (not 0.001)" in output
    assert settings["weight_decay"] == (0.1 if released else 0.2)
    assert f"changes epochs from 1 to 2{'' if released else ', weight_decay from 0.1 to 0.2'}." in output


def test_a_projects_resumed_run_keeps_its_flags_and_trains_on():
    config = ReaderConfig(lr=1e-5, max_minutes=1).stored()
    training = {"state": {"epoch": 3, "seconds": 60}, "typed": ["lr", "max_minutes"]}
    save_checkpoint(Checkpoint({}, config, [], training=training, kind=ReaderConfig.KIND), Path("run/checkpoint.pth"))
    Path("mine.yaml").write_text("lr: 1\nweight_decay: 2\n")
    config, _ = task_settings(ReaderConfig, {"cfg": "mine.yaml", "resume": "run", "epochs": 9})
    assert (config.lr, config.weight_decay, config.epochs, config.max_minutes) == (1e-5, 2, 9, None)


@pytest.mark.parametrize("change", ["nothing", "labels", "size", "released"])
def test_the_old_best_is_scored_again_where_its_score_may_not_hold(tiny_run, own_shapes, change):
    def plant_a_high_score(checkpoint):
        checkpoint["training"]["state"]["best"] = 0.99
        if change == "released":
            del checkpoint["training"]["state"]["best_scored_on"]

    edit_checkpoint(shutil.copytree(tiny_run, "run"), plant_a_high_score)
    if change == "labels":
        edit_coco(own_shapes, "val", lambda coco: coco["annotations"].pop())
    assert wbdetr(resume="run", data=own_shapes, epochs=3, image_size=48 if change == "size" else 64) == 0
    if change == "nothing":
        assert state_of("run")["best"] == 0.99
    else:
        best = saved("run", "best.pth")
        assert state_of("run")["best"] == best["metrics"]["AP"] >= log_of("run")[-1]["test_coco_eval_bbox"][0]
        assert best["config"]["coco_path"] == str(own_shapes)


def test_weights_are_the_first_best_when_the_classes_are_the_same(learned, capsys):
    data, run = learned
    assert wbdetr(cfg="quick", weights=run, data=data, max_minutes=0.002, lr=9, warmup_steps=0, output_dir="run") == 0
    first, best = saved(run, "best.pth"), saved("run", "best.pth")
    torch.testing.assert_close(best["model"], first["model"], atol=0, rtol=0)
    assert best["metrics"]["AP"] == pytest.approx(first["metrics"]["AP"], abs=1e-3)
    assert "No evaluation reached the starting weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cfg", "flags", "expected"),
    [
        (None, {}, (256, 256, 640)),
        ("quick", {}, (256, 256, 640)),
        ("finetune", {}, (320, 533, 640)),
        (None, {"image_size": 512, "tile": 0}, (512, None, 0)),
        (None, {"image_size": None}, (None, None, 640)),
    ],
)
def test_weights_keep_their_input_size_unless_another_is_stated(cfg, flags, expected):
    source = Checkpoint({}, Config(image_size=256, max_size=256, tile=640).stored(), [], ["image_size", "max_size"])
    config, _ = train_settings.from_source(read_settings(cfg) if cfg else {}, flags, source)
    assert (config.image_size, config.max_size, config.tile) == expected


def test_small_data_with_no_model_named_gets_the_preset_for_it_and_resumes(shapes, monkeypatch, capsys):
    monkeypatch.setattr(train_settings, "read_settings", lambda preset: read_settings(TINY) | {"schedule": "linear"})
    for epochs in (1, 2):
        assert wbdetr(data=shapes, epochs=epochs, output_dir="run", resume="auto") == 0
    first_line = capsys.readouterr().out.splitlines()[0]
    assert "--cfg accurate" in first_line and "--cfg config.yaml" in first_line
    assert settings_of("run")["hidden_dim"] == 32 and len(log_of("run")) == 2

    widths = []
    monkeypatch.setattr(train, "_build_job", lambda config, *_: (widths.append(config.hidden_dim), config))
    monkeypatch.setattr(train, "run_job", lambda *_: None)
    assert wbdetr(data=shapes, K=3) == wbdetr(data=shapes, lr_drop=3) == 0
    monkeypatch.setattr(train, "FEWEST_IMAGES_FOR_THE_PAPER", 10)
    assert wbdetr(data=shapes) == 0 and widths == [256] * 3
