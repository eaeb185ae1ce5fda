"""`--cfg accurate` through the commands, with the real DINOv2 and the starter weights that the package ships."""

import shutil

import pytest
import torch
from helpers import downloaded, finish, launcher, log_of, noise, saved, start, wbdetr

import wbdetr as api
from wbdetr.datasets.budget import Budget
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.models.pretrained.starter import STARTERS, open_starter, save_starter
from wbdetr.models.weights import open_checkpoint
from wbdetr.settings.detr import DINOV2
from wbdetr.training.schedule import Schedule
from wbdetr.training.state import TrainState

SMALL = {
    "calm_from": 1,
    "cfg": "accurate",
    "image_size": 64,
    "vit_views": 2,
    "device": "cpu",
    "precision": "fp32",
    "eval_every": 99,
}


@pytest.fixture(scope="module")
def dinov2():
    return downloaded(DINOV2)


@pytest.fixture(scope="module")
def run(dinov2, shapes, tmp_path_factory):
    """Its ViT came from a folder that is gone."""
    folder = tmp_path_factory.mktemp("accurate")
    vit = shutil.copytree(dinov2, folder / "vit")
    assert wbdetr(**SMALL, data=shapes, vit_weights=vit, epochs=2, schedule="step", output_dir=folder / "run") == 0
    shutil.rmtree(vit)
    return folder / "run"


@pytest.mark.parametrize("preset", STARTERS)
def test_a_starter_is_small_and_holds_no_vit_and_no_path(preset):
    starter = open_starter("starter", preset)
    assert STARTERS[preset].stat().st_size < 10e6 and len(starter.classes) == 80
    assert {name for name in starter.model if name.startswith("vit.")} <= {"vit.mean", "vit.std"}
    assert not any("/" in str(value) for value in starter.config.values())


def test_the_starter_finds_shapes_in_a_few_steps(dinov2, tmp_path):
    assert wbdetr("shapes", train=24, val=10, output_dir="shapes") == 0
    settings = SMALL | {"image_size": 160, "vit_views": 1, "precision": "auto"}
    assert wbdetr(**settings, data="shapes", epochs=25, output_dir="run") == 0
    assert log_of("run")[-1]["test_coco_eval_bbox"][1] > 0.6


def test_a_checkpoint_and_its_export_stand_alone(run, tmp_path):
    assert wbdetr("export", weights=run, output="model.safetensors") == 0
    assert str(run.parent).encode() not in (tmp_path / "model.safetensors").read_bytes()[:100_000]
    ours, theirs = (api.load(each).predict(noise(50, 70).numpy(), threshold=0) for each in (run, "model.safetensors"))
    assert len(ours) and torch.equal(ours.boxes, theirs.boxes)


def test_a_resumed_run_is_the_uninterrupted_one(run, shapes):
    assert wbdetr(**SMALL, data=shapes, epochs=1, schedule="step", output_dir="halves") == 0
    assert wbdetr(resume="halves", epochs=2) == 0
    first, second = (saved(each)["model"] for each in (run, "halves"))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_two_processes_train_points_on_tiles(dinov2, shapes):
    settings = SMALL | {"element": "point", "tile": 64, "batch_size": 4, "epochs": 1, "vit_views": 1}
    finish(start(through=launcher(2), **settings, data=shapes, output_dir="run"))
    assert api.load("run").predict(shapes / "val2017/00001.jpg", threshold=0).points.shape[1:] == (1, 2)


def test_the_vit_is_frozen_unless_it_has_a_rate_and_a_run_can_be_a_starter(run, shapes, tmp_path):
    save_starter(open_checkpoint(run), tmp_path / "mine.safetensors")
    settings = {name: value for name, value in SMALL.items() if name != "vit_views"}
    assert (
        wbdetr(**settings, data=shapes, pretrained="mine.safetensors", vit_lr=1e-5, epochs=1, output_dir="tuned") == 0
    )
    frozen, tuned = (saved(each)["model"]["vit.layers.3.ffn.expand.weight"] for each in (run, "tuned"))
    assert 0 < (frozen - tuned).abs().max() < 1e-4
    assert wbdetr(**SMALL, data=shapes, pretrained="tuned/checkpoint.pth", epochs=1, output_dir="again") == 0
    assert torch.equal(saved("again")["model"]["vit.layers.3.ffn.expand.weight"], tuned)


def test_a_run_that_tunes_the_vit_on_crops_resumes_exactly_and_trains_on_two_processes(dinov2, shapes):
    settings = {name: value for name, value in SMALL.items() if name != "vit_views"}
    settings |= {"data": shapes, "vit_lr": 1e-4, "crop": 32, "schedule": "step", "precision": "auto"}
    assert wbdetr(**settings, epochs=2, output_dir="whole") == wbdetr(**settings, epochs=1, output_dir="halves") == 0
    assert wbdetr(resume="halves", epochs=2) == 0
    first, second = (saved(each)["model"] for each in ("whole", "halves"))
    assert all(torch.equal(first[name], second[name]) for name in first)
    finish(start(through=launcher(2), **settings, batch_size=4, epochs=1, output_dir="two"))
    assert len(log_of("two")) == 1


def test_another_architecture_needs_no_starter_and_says_so(dinov2, shapes, capsys):
    settings = SMALL | {"data": shapes, "dec_layers": 1, "hidden_dim": 40, "epochs": 1}
    assert wbdetr(**settings) == 2 and "--pretrained none" in capsys.readouterr().err
    assert wbdetr(**settings, pretrained="none", output_dir="run") == 0
    assert (saved("run")["model"]["vit.std"] != 1).all()
    assert wbdetr(**settings, vit_cache_gb=1e-6) == 2 and "--vit_cache_gb" in capsys.readouterr().err


@pytest.mark.parametrize(("copies", "minutes", "views"), [(1, 5, 6), (70, 5, 2), (5000, 600, 0), (5000, 1, 0)])
def test_the_cache_follows_the_time_and_memory_that_there_is(shapes, copies, minutes, views):
    table = open_dataset(shapes).splits["train"].take(torch.arange(10).repeat(copies).numpy())
    budget = Budget(table, epochs=float("inf"), minutes=minutes, cache_gb=2, on_gpu=False)
    assert budget.views(budget.tokens(320, 320)) == views


def test_new_classes_learn_at_a_rate_of_their_own_from_the_first_step(shapes):
    settings = {"cfg": "quick", "data": shapes, "image_size": 64, "epochs": 1, "lr": 4e-3, "warmup_steps": 1000}
    assert wbdetr(**settings, pretrained="starter", output_dir="new") == 0
    starter, run = open_starter("starter", "quick"), saved("new")
    assert run["config"]["class_boost"] == 3 and run["config"]["anchor_size"] == starter.config["anchor_size"]
    head, trunk = "decoder.class_head.1.layers.0.bias", "tokeniser.project.bias"
    # Adam's first step is as long as its rate, and the epoch has one step. The small starter gets a quarter of lr.
    assert (run["model"][head] - starter.model[head].float().mean()).abs().max() == pytest.approx(3e-3, rel=0.01)
    assert (run["model"][trunk] - starter.model[trunk]).abs().max() == pytest.approx(1e-6, rel=0.1)

    assert wbdetr(**settings, weights="new", pretrained="starter") == 2
    assert wbdetr(**settings, weights="new", output_dir="known") == 0
    assert wbdetr(**settings, output_dir="scratch") == 0
    assert saved("known")["config"]["class_boost"] is saved("scratch")["config"]["class_boost"] is None


def test_the_small_starter_needs_no_download_and_finds_shapes_sooner_than_scratch(monkeypatch):
    monkeypatch.setattr("wbdetr.workflows.pretrained.load_dinov2", None)
    assert wbdetr("shapes", train=32, val=16, output_dir="shapes") == 0
    for start_from in ("starter", "none"):
        settings = {"cfg": "quick", "data": "shapes", "image_size": 128, "epochs": 20, "eval_every": 99}
        assert wbdetr(**settings, pretrained=start_from, output_dir=start_from + "-run") == 0
    taught, scratch = (log_of(f"{each}-run")[-1]["test_coco_eval_bbox"][1] for each in ("starter", "none"))
    assert taught > scratch + 0.15


def test_min_lr_is_the_floor_also_at_the_small_starters_lower_rate():
    config = api.Config(decoder="box_aware", pretrained="starter", lr=4e-3, min_lr=1e-4, schedule="linear", epochs=1)
    at_the_end = Schedule(config, steps_per_epoch=10).rate_factor(TrainState(epoch=1, step=10))
    assert at_the_end * config.peak_rate("other") == pytest.approx(1e-4)
