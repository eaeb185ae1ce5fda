"""What guards a long run: logs, kept checkpoints and averaged weights."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from helpers import TINY, log_of, saved, tiny_config, wbdetr
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wbdetr as api
from wbdetr.training import trackers
from wbdetr.training.run_folder import read_log
from wbdetr.training.schedule import Schedule
from wbdetr.training.state import TrainState
from wbdetr.util.errors import UserError


def test_steps_are_logged_to_a_file_and_every_tracker_across_a_resume(shapes, tmp_path, monkeypatch):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    stores = {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri()}
    for name, value in (folders | stores | {"MLFLOW_ALLOW_FILE_STORE": "true"}).items():
        monkeypatch.setenv(name, value)
    command = {"cfg": TINY, "data": shapes, "log_every": 3, "output_dir": "run", "resume": "auto"}
    for epochs in (1, 2):
        assert wbdetr("--tensorboard", "--wandb", "--mlflow", epochs=epochs, **command) == 0
    assert (os.environ["WANDB_ERROR_REPORTING"], os.environ["MLFLOW_DISABLE_TELEMETRY"]) == ("false", "true")

    steps = read_log(Path("run/steps.jsonl"))
    for name in ("loss", "grad_norm", "lr"):  # An epoch has three steps.
        assert [entry[name] for entry in steps] == pytest.approx([entry[f"train_{name}"] for entry in log_of("run")])
    assert [entry["step"] for entry in steps] == [3, 6] and all(entry["data_wait"] > 0 for entry in steps)

    losses = {entry["step"]: entry["loss"] for entry in steps}
    board = EventAccumulator("run").Reload()
    for tag in ("step/loss", "train/loss"):
        assert {event.step: event.value for event in board.Scalars(tag)} == pytest.approx(losses)
    client = trackers.import_trackers(tiny_config(mlflow=True))["mlflow"].MlflowClient()
    history = client.get_metric_history(Path("run/.mlflow_id").read_text(), "step/loss")
    assert {metric.step: metric.value for metric in history} == pytest.approx(losses)
    records = b"".join(
        map(Path.read_bytes, Path("run/wandb").glob(f"offline*/run-{Path('run/.wandb_id').read_text()}*"))
    )
    assert all(str(loss)[:8].encode() in records for loss in losses.values())


def test_a_failing_tracker_stops_a_run_only_before_it_has_begun(monkeypatch, capsys):
    @contextmanager
    def flaky(*_):
        yield lambda values, step: 1 / 0

    config = tiny_config(tensorboard=True)
    with ExitStack() as exits:
        monkeypatch.setitem(trackers.OPENERS, "tensorboard", flaky)
        started = trackers.Trackers(config, Path(), 0, exits)
        started.log({}, 1)
        started.log({}, 2)
        monkeypatch.setitem(trackers.OPENERS, "tensorboard", lambda *_: 1 / 0)
        trackers.Trackers(config, Path(), 5, exits)
        with pytest.raises(UserError, match="--tensorboard cannot start"):
            trackers.Trackers(config, Path(), 0, exits)
    assert capsys.readouterr().err.count("goes on without it") == 2


def test_the_last_few_checkpoints_are_kept_beside_detrs_snapshots_and_resume(shapes):
    settings = {"epochs": 7, "eval_every": 7, "lr_drop": 4, "save_minutes": 0, "keep_checkpoints": 2, "batch_size": 10}
    assert wbdetr(cfg=TINY, data=shapes, output_dir="run", **settings) == 0
    assert sorted(path.stem[-1] for path in Path("run").glob("checkpoint0*")) == ["3", "4", "5"]
    assert wbdetr(resume="run/checkpoint0004.pth", output_dir="again") == 0
    torch.testing.assert_close(saved("again")["model"], saved("run")["model"], atol=0, rtol=0)
    assert wbdetr(resume="run/checkpoint0004.pth", output_dir="again") == 0  # As when it is requeued.
    assert wbdetr(resume="run/checkpoint0005.pth", output_dir="again") == 2


def test_a_checkpoint_from_before_a_divergence_outlasts_those_after_it():
    schedule = Schedule(tiny_config(epochs=500), steps_per_epoch=10)
    assert schedule.epochs_to_keep(TrainState(epoch=90, best_epoch=41, kept_epochs=[40, 87, 88, 89])) == [
        40,
        88,
        89,
        90,
    ]
    assert schedule.epochs_to_keep(TrainState(epoch=90, best_epoch=90, kept_epochs=[40, 87, 88, 89])) == [88, 89, 90]


def test_the_averaged_weights_are_scored_and_saved_and_leave_training_alone(shapes):
    common = {"cfg": TINY, "data": shapes, "batch_size": 10, "output_dir": "plain", "resume": "auto"}
    weights = []
    for epochs, lr in ((1, 0), (2, 0.01), (3, 0.01)):  # A step each. The first leaves the starting weights.
        assert wbdetr(epochs=epochs, lr=lr, **common) == 0
        assert wbdetr("--ema", epochs=epochs, lr=lr, ema_decay=0.2, **common | {"output_dir": "run"}) == 0
        weights.append(saved("plain")["model"])
    checkpoint = saved("run")
    for name, unaveraged in checkpoint["training"]["unaveraged"].items():
        first, second, third = (each[name] for each in weights)
        assert torch.equal(unaveraged, third)
        torch.testing.assert_close(checkpoint["model"][name], 0.2 * (2 / 11 * first + 9 / 11 * second) + 0.8 * third)
    features = [name for name in checkpoint["model"] if name.endswith("features")]
    assert features and all(torch.equal(checkpoint["model"][name], weights[-1][name]) for name in features)
    assert log_of("run")[-1]["test_loss"] != log_of("plain")[-1]["test_loss"]
    assert api.evaluate("run/checkpoint.pth")["AP"] == checkpoint["metrics"]["AP"]
