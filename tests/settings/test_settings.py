import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import ROOT, TINY, tiny_config, wbdetr

import wbdetr as api
from wbdetr import Config
from wbdetr.settings.resolve import combine, presets, read_settings
from wbdetr.training.schedule import Schedule
from wbdetr.training.state import TrainState
from wbdetr.util.checkpoint import Checkpoint
from wbdetr.util.errors import UserError


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--epoch 3", "Did you mean --epochs?"),
        ("--batch-size 3", "Did you mean --batch_size?"),
        ("--epochs 2.5", "whole number"),
        ("--lr 0,001", "lr must be a number"),
        ("--dropout 2", "between"),
        ("--backbone resnet101", "Did you mean resnet50?"),
        ("--hidden_dim 100", "multiple of nheads"),
        ("--masks", "no mask head"),
        ("--dilation", "--out_stride"),
        ("--enc_layers 3", "--N and --K"),
        ("--num_classes 3", "come from the data"),
        ("--cfg quik", "Did you mean quick?"),
        ("--eval", "--resume"),
        ("--eval --resume a --weights b", "each name one"),
        ("--eval --resume a --lr 1 --hflip 0", "does not read --lr, --hflip"),
        ("--eval --resume a --tensorboard", "does not read --tensorboard"),
        ("--split test", "for --eval"),
        ("--runtime openvino", "for --eval"),
        ("--ema_decay 0.9", "a run with --ema"),
        ("--resume a --start_epoch 3", "for a new run"),
        ("cards train --data a --lr_drop 3", "--schedule step"),
        ("--resume auto", "--output_dir"),
        ("--resume nowhere.pth", "nowhere.pth"),
        ("--device tpu", "--device tpu"),
        ("--data nowhere", "nowhere"),
        ("predcit", "Did you mean predict?"),
        ("predict --weights x --treshold 1 y", "Did you mean --threshold?"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(words, said, capsys, tmp_path):
    assert wbdetr(*words.split()) == 2
    assert said in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("contents", "said"),
    [
        (b"weight_deacy: 1", "Did you mean weight_decay?"),
        (b"lr: 1\nlr: 2", "lr is given twice"),
        (b"lr: [1", "not valid YAML"),
        (b"- lr", "name: value"),
        ("lr: 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_yaml_file_is_named(contents, said, capsys, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(contents)
    assert wbdetr(cfg="mine.yaml") == 2
    error = capsys.readouterr().err
    assert said in error and "mine.yaml" in error


def test_yaml_reads_as_people_write_it(tmp_path):
    text = "\ufefflr: 1e-4\r\nN: 3\r\npre_norm: yes\r\nmax_minutes: null\r\nseed: 010\r\ndata: donn\u00e9es\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    expected = {"lr": 0.0001, "N": 3, "pre_norm": True, "max_minutes": None, "seed": 10, "coco_path": "données"}
    assert read_settings("mine.yaml") == expected


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid(name):
    assert Config.selected(read_settings(name)).stored()


def test_flags_beat_yaml_which_beats_the_checkpoint_except_for_its_model_and_size():
    checkpoint = Checkpoint({}, Config(N=1, image_size=64, max_size=70, lr=1, epochs=7, seed=3).stored(), [])
    config = combine({"N": 5, "image_size": 500, "lr": 2, "epochs": 8}, {"epochs": 9, "max_size": 99}, checkpoint)
    assert (config.N, config.image_size, config.max_size, config.seed, config.lr, config.epochs) == (1, 64, 99, 3, 2, 9)


def test_a_flag_may_not_contradict_the_checkpoint(tiny_run, capsys):
    assert wbdetr("--eval", resume=tiny_run, K=5) == 2
    assert "--K 5 contradicts the checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: api.load("run", lr=1), "does not read lr"),
        (lambda: api.load("run", data="other", batch_size=2), "does not read coco_path, batch_size"),
        (lambda: api.load("run", conf=0.5), "Did you mean threshold"),
        (lambda: api.evaluate("run", epochs=3), "does not read --epochs"),
        (lambda: api.evaluate("run", resume="other"), "does not read resume"),
        (lambda: api.train(TINY, split="test"), "does not read --split"),
        (lambda: api.train(TINY, preflight=True), "no model to return"),
    ],
)
def test_a_setting_that_a_call_does_not_read_is_an_error(call, said):
    with pytest.raises(UserError, match=said):
        call()


def test_detrs_command_for_scoring_works_with_the_training_yaml(tiny_run, shapes):
    assert wbdetr("--no_aux_loss", "--eval", batch_size=2, resume=tiny_run, cfg="config.yaml", coco_path=shapes) == 0


@pytest.mark.parametrize(
    ("settings", "typed", "processes", "expected"),
    [
        ({}, (), 8, (4, 32)),
        ({}, (), 16, (2, 32)),
        ({}, (), 32, (1, 32)),
        ({}, (), 12, (2, 32)),
        ({}, (), 64, (1, 64)),
        ({}, ("batch_size",), 16, (4, 64)),
        ({"batch_size": 64}, (), 1, (64, 64)),
        ({"effective_batch": 2}, ("effective_batch",), 1, (2, 2)),
    ],
)
def test_the_stated_batch_is_kept_where_it_can_be_and_recorded(settings, typed, processes, expected):
    used = Config(typed=typed, **settings).for_processes(processes).stored()
    assert (used["batch_size"], used["effective_batch"]) == expected


def test_help_and_import_do_not_load_torch():
    script = f"import runpy, sys\ntry: runpy.run_path({str(ROOT / 'main.py')!r}, run_name='__main__')\n"
    script += "except SystemExit: assert 'torch' not in sys.modules"
    output = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True).stdout
    assert "--patch_step" in output and "predict" in output


def rate(state, **settings):
    return Schedule(tiny_config(**settings), steps_per_epoch=10).rate_factor(state)


def test_schedules():
    step = {"epochs": 500, "lr_drop": 400}
    assert [rate(TrainState(epoch, at), **step) for epoch, at in ((399, 9), (400, 0))] == [1, 0.1]
    assert [rate(TrainState(seconds=at), max_minutes=10, **step) for at in (479, 481)] == [1, 0.1]
    assert rate(TrainState(epoch=5), epochs=10, schedule="cosine") == pytest.approx(0.5)
    assert rate(TrainState(seconds=45), epochs=None, max_minutes=1, schedule="linear") == pytest.approx(0.25)
    assert [rate(TrainState(step=at), warmup_steps=4) for at in (0, 1, 3, 9)] == [0.25, 0.5, 1, 1]


@pytest.mark.parametrize(("epoch_seconds", "evaluation_seconds"), [(1, 1), (10, 3), (2, 0.01), (100, 90)])
def test_evaluations_take_at_most_a_tenth_of_a_timed_run(epoch_seconds, evaluation_seconds):
    schedule, state = Schedule(tiny_config(epochs=None, max_minutes=30), 10), TrainState()
    while True:
        state = replace(state, seconds=state.seconds + epoch_seconds, step=state.step + 10, epoch_step=10)
        due = schedule.evaluation_due(state, evaluation_seconds / epoch_seconds)
        if schedule.progress(state) >= 1:
            break
        spent = due * evaluation_seconds
        state = replace(state, seconds=state.seconds + spent, evaluation_seconds=state.evaluation_seconds + spent)
        state = replace(state, epoch=state.epoch + 1, epoch_step=0)
    assert due and 0 < state.evaluation_seconds <= 180


def test_the_papers_recipe_warns_when_it_is_too_short(shapes, capsys):
    assert wbdetr(cfg=TINY, data=shapes, epochs=1) == 0
    assert "--cfg quick" in capsys.readouterr().err
