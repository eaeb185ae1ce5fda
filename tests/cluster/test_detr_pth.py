"""Files as facebookresearch/detr writes them, made here from torch's own layers, which have DETR's names."""

import argparse
import os
import subprocess
import sys
from pathlib import Path, PosixPath

import pytest
import torch
from helpers import ONE_THREAD, ROOT, noise, saved, shaken, wbdetr
from torch import nn
from torchvision.models import resnet50
from torchvision.ops import FrozenBatchNorm2d

import wbdetr as api
from wbdetr.models.weights import open_checkpoint
from wbdetr.util.legacy_pth import read_legacy
from wbdetr.util.structures import ImageBatch, TokenGrid

WIDTH = 16


@pytest.fixture(scope="module")
def resnet():
    """Each tensor repeats one number, which keeps the files small."""
    with torch.device("meta"):
        shapes = resnet50(norm_layer=FrozenBatchNorm2d).state_dict()
    return {
        f"backbone.0.body.{name}": torch.tensor(1.0 if each.ndim == 1 else 1e-3).expand(each.shape)
        for name, each in shapes.items()
        if not name.startswith("fc.")
    }


def their_model(classes=91, queries=7, heads=8, pre_norm=False):
    transformer = nn.Transformer(WIDTH, heads, 1, 2, 24, dropout=0, norm_first=pre_norm, batch_first=True)
    if not pre_norm:
        transformer.encoder.norm = None
    parts = {
        "transformer": transformer,
        "class_embed": nn.Linear(WIDTH, classes + 1),
        "bbox_embed": nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(WIDTH, out) for out in (WIDTH, WIDTH, 4))}),
        "query_embed": nn.Embedding(queries, WIDTH),
        "input_proj": nn.Conv2d(2048, WIDTH, 1),
    }
    return shaken(nn.ModuleDict(parts), 0.2)


def save_as_training_does(model, resnet, path, zipped=True, **flags):
    optimizer = torch.optim.AdamW(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    contents = {
        "model": model.state_dict() | resnet,
        "optimizer": optimizer.state_dict(),
        "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 200).state_dict(),
        "epoch": 3,
        "args": argparse.Namespace(**{"dilation": False, "output_dir": PosixPath("out"), **flags}),
    }
    torch.save(contents, path, _use_new_zipfile_serialization=zipped)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("zipped", "pre_norm"), [(True, False), (False, True)])
def test_a_training_checkpoint_gives_what_torchs_own_layers_give(resnet, zipped, pre_norm):
    theirs = their_model(classes=4, queries=3, heads=2, pre_norm=pre_norm)
    theirs.query_embed.weight.requires_grad_(False).zero_()  # torch's layers have no positions.
    save_as_training_does(theirs, resnet, "checkpoint.pth", zipped, nheads=2)
    ours, tokens = api.load("checkpoint.pth", precision="fp32", device="cpu").model, torch.randn(1, 2, 3, WIDTH)
    ours.encoder.position = None
    grid = ours.encoder(TokenGrid(tokens, torch.tensor([[2, 3]]), False, 32, 0.5))
    found = ours.decoder([grid], ImageBatch.of([noise(64, 96)])).layers.logits[-1]
    expected = theirs.class_embed(theirs.transformer(tokens.flatten(1, 2), torch.zeros(1, 3, WIDTH)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_released_weights_know_cocos_classes(resnet):
    weights = their_model().state_dict() | resnet
    for contents in ({"model": weights}, weights, {f"module.{name}": each for name, each in weights.items()}):
        torch.save(contents, "detr-r50-e632dc5a.pth", _use_new_zipfile_serialization=False)
        checkpoint = open_checkpoint("detr-r50-e632dc5a.pth")
        assert [tuple(checkpoint.classes[number]) for number in (1, 17, 90)] == [
            (1, "person"),
            (17, "cat"),
            (90, "toothbrush"),
        ]
        assert torch.equal(checkpoint.model["decoder.queries"], weights["query_embed.weight"])


def test_nameless_classes_go_by_id_in_scoring_and_fine_tuning(resnet, shapes, capsys):
    theirs = their_model(classes=100, queries=12)
    save_as_training_does(theirs, resnet, "theirs.pth")
    common = {"data": shapes, "image_size": 32, "max_size": 48, "device": "cpu", "precision": "fp32"}
    assert wbdetr("--eval", resume="theirs.pth", **common) == 0 and "does not know" not in capsys.readouterr().err
    assert wbdetr(weights="theirs.pth", epochs=1, lr=0, lr_backbone=0, output_dir="run", **common) == 0
    rows = [number for number, _ in saved("run")["classes"]]
    assert torch.equal(saved("run")["model"]["decoder.class_head.layers.0.bias"], theirs.class_embed.bias[[*rows, -1]])
    assert wbdetr(resume="theirs.pth", **common) == 2 and "--weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "more", "flags", "cause"),
    [
        ("detr-r50-dc5-f0fb7ef5.pth", "", {}, "DC5"),
        ("checkpoint.pth", "", {"dilation": True}, "DC5"),
        ("checkpoint.pth", "backbone.0.body.layer3.22.conv1.weight", {}, "R101"),
        ("checkpoint.pth", "mask_head.lay1.weight", {}, "mask head"),
        ("checkpoint.pth", "transformer.decoder.query_scale.weight", {}, "differs in decoder.query_scale"),
    ],
)
def test_other_models_are_refused_by_name(resnet, name, more, flags, cause):
    weights = their_model().state_dict() | resnet | ({more: torch.zeros(1)} if more else {})
    torch.save({"model": weights, "args": argparse.Namespace(**flags)}, name)
    with pytest.raises(api.UserError, match=cause):
        open_checkpoint(name)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs_and_a_cut_file_is_refused(resnet, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    save_as_training_does(their_model(), resnet, "code.pth", zipped, extra=MakesAFolder())
    save_as_training_does(their_model(), resnet, "cut.pth", zipped)
    os.truncate("cut.pth", os.path.getsize("cut.pth") - 5000)
    for name in ("code.pth", "cut.pth"):
        with pytest.raises(api.UserError, match="cannot be opened"):
            open_checkpoint(name)
    assert not Path("ran").exists()


def test_the_old_layout_gives_back_views_and_every_usual_type():
    whole = torch.randn(4, 6)
    tensors = [whole, whole[1:, ::2].T, torch.empty(0, 3), torch.tensor(7), whole.half(), whole.double(), whole > 0]
    torch.save(tensors, "old.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_legacy(Path("old.pth")), tensors, atol=0, rtol=0)


def test_the_old_layout_gives_back_what_other_training_scripts_store():
    weight = torch.nn.Parameter(torch.ones(2))
    schedule = torch.optim.lr_scheduler.MultiStepLR(torch.optim.AdamW([weight]), [3]).state_dict()
    plain = [schedule, torch.device("cpu"), torch.Size([2]), {1}, b"\xff"]
    torch.save([weight, plain], "old.pth", _use_new_zipfile_serialization=False)
    found, rest = read_legacy(Path("old.pth"))
    assert torch.equal(found, weight) and rest == plain


RELEASE_WRITES = """
import runpy, torch
from pathlib import Path
runpy.run_path("release/main.py")
from wbdetr import Config, build_model
from wbdetr.util.checkpoint import Checkpoint, save_checkpoint
from wbdetr.util.structures import Category, ImageBatch
config = Config(backbone="resnet50", position_embedding="sine", position_at="attention", hidden_dim=16, enc_layers=2,
                dec_layers=2, dim_feedforward=16, pre_norm=True)
model = build_model(config, 1).eval().requires_grad_(False)
for name, parameter in model.named_parameters():
    if "resnet" not in name:
        parameter += 0.1 * torch.randn_like(parameter)
save_checkpoint(Checkpoint(model.state_dict(), config.stored(), [Category(1, "cat")]), Path("old.pth"))
torch.save(model(ImageBatch.of([torch.load("image.pt")])).layers.logits, "logits.pt")
"""


def test_a_detr_r50_of_format_2_migrates():
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", "--prefix=release/", "7811b75"])
    subprocess.run(["tar", "-x"], input=archive, check=True)
    torch.save(noise(64, 96), "image.pt")
    subprocess.run([sys.executable, "-c", RELEASE_WRITES], env=ONE_THREAD, check=True)
    assert saved(".", "old.pth")["format_version"] == 2
    now = api.load("old.pth", precision="fp32", device="cpu").model(ImageBatch.of([noise(64, 96)]))
    torch.testing.assert_close(now.layers.logits, torch.load("logits.pt"), atol=1e-3, rtol=1e-3)
