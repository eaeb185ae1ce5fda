"""RetinaNet and Wheatlo. test_model.py holds them to the contract that every detector keeps."""

import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from helpers import (
    RETINANET,
    TINY,
    WHEATLO,
    downloaded,
    finish,
    launcher,
    log_of,
    noise,
    objects,
    saved,
    shaken,
    start,
    tiny_config,
    tiny_model,
    wbdetr,
)
from torchvision.models.detection import RetinaNet
from torchvision.ops import box_iou

import wbdetr as api
from wbdetr import build_model
from wbdetr.datasets.loading.detection import train_loader
from wbdetr.datasets.scoring.boxes import METRICS
from wbdetr.datasets.splits import load_data
from wbdetr.datasets.statistics import fit_anchors
from wbdetr.models.baselines.darknet import Darknet53
from wbdetr.models.boxes import to_corners
from wbdetr.settings.baselines import WheatloSettings
from wbdetr.settings.resolve import read_settings
from wbdetr.training.optimiser import Optimiser
from wbdetr.util.structures import ImageBatch, Instances

ONE_CLASS = {"classes": "dañado"}
TINY_WHEATLO = {"cfg": "wheatlo", "darknet_width": 2, "image_size": 64, "max_size": 96, "device": "cpu", **ONE_CLASS}


@pytest.mark.parametrize(
    "settings", [RETINANET, WHEATLO | ONE_CLASS | {"optimizer": "sgd"}], ids=["retinanet", "wheatlo"]
)
def test_they_train_resume_evaluate_and_predict_through_the_same_commands(settings, shapes, capsys):
    common = {"cfg": TINY, "data": shapes, **settings}
    assert wbdetr(output_dir="whole", **common) == wbdetr(output_dir="parts", epochs=1, **common) == 0
    assert wbdetr(resume="parts", epochs=2) == 0
    torch.testing.assert_close(saved("parts")["model"], saved("whole")["model"], atol=0, rtol=0)
    assert wbdetr("--eval", resume="whole", output_dir="scores") == 0
    assert wbdetr("predict", shapes / "val2017", weights="whole", threshold=0, output_dir="pictures") == 0
    assert len(list(Path("pictures").glob("*.jpg"))) == 5
    assert wbdetr(weights="whole", data=shapes, classes="<script>", epochs=1) == 0
    assert wbdetr("export", weights="whole", output="w.safetensors") == 0 and api.load("w.safetensors").classes
    assert wbdetr("export", weights="whole", output="w.onnx") == wbdetr(N=3, **common) == 2
    assert wbdetr(element="point", **common) == 2 and "boxes only" in capsys.readouterr().err


def test_retinanets_loss_is_torchvisions():
    model = shaken(tiny_model(**RETINANET)).eval()
    targets = [objects(4, 128, 128), objects(0), objects(1, 128, 128)]
    raw = model(ImageBatch.of([noise(128, 128, seed) for seed in range(3)]))
    theirs = RetinaNet(model.backbone, 3, anchor_generator=model.generator, head=model.head).compute_loss(
        [{"boxes": each.boxes, "labels": each.labels} for each in targets],
        {"cls_logits": raw.logits, "bbox_regression": raw.changes},
        list(to_corners(raw.anchors)),
    )
    ours = model.loss(raw, targets)
    torch.testing.assert_close(
        [ours["loss_ce"], ours["loss_bbox"]], [theirs["classification"], theirs["bbox_regression"]]
    )


def test_retinanet_starts_from_imagenet_with_its_batch_norm_left_alone(shapes):
    from safetensors.torch import load_file

    published = load_file(downloaded("timm/resnet18.a1_in1k") / "model.safetensors")
    assert wbdetr(cfg="retinanet_small", data=shapes, image_size=64, epochs=1, output_dir="run") == 0
    trained = saved("run")["model"]
    for name, moves in {
        "conv1.weight": False,
        "layer4.0.bn1.running_var": False,
        "layer4.0.conv1.weight": True,
    }.items():
        change = (trained[f"backbone.body.{name}"] - published[name]).abs().max()
        assert 0 < change < 1e-3 if moves else change == 0
    assert wbdetr(cfg="retinanet", data=shapes, pretrained="timm/resnet18.a1_in1k") == 2


def test_wheatlo_has_five_outputs_for_each_of_its_five_anchors_and_darknets_size():
    model = api.build_model(api.Config.selected(read_settings("wheatlo")), 1)
    assert model.sides.tolist() == [[21, 24], [36, 31], [49, 34], [12, 23], [76, 40]]
    assert model.detect[-1].out_channels == 25
    assert sum(parameter.numel() for parameter in model.darknet.parameters()) == 40_584_928


def test_outputs_that_minimise_wheatlos_loss_decode_to_the_objects():
    model, boxes = tiny_model(**WHEATLO), torch.tensor([[5.0, 8, 30, 31], [50, 20, 95, 60]])
    raw = model.eval()(ImageBatch.of([noise(64, 96)]))
    free = [torch.zeros_like(each, requires_grad=True) for each in (raw.changes, raw.logits)]
    raw, optimizer = type(raw)(*free, raw.anchors, raw.valid, raw.input_sizes), torch.optim.Adam(free, 0.1)
    for _ in range(150):
        optimizer.zero_grad()
        sum(model.loss(raw, [Instances(boxes, torch.zeros(2).long())]).values()).backward()
        optimizer.step()
    (found,) = model.decode(raw, [(64, 96)])
    assert (found.scores > 0.6).sum() == 2 and box_iou(found.boxes[:2], boxes).amax(0).min() > 0.95


def test_wheatlo_stays_finite_on_wild_outputs_and_hairline_boxes():
    model = tiny_model(**WHEATLO)
    torch.nn.init.normal_(model.detect[-1].weight, std=1e3)
    edge_cases = Instances(torch.tensor([[63.999, 63.999, 64, 64], [0, 0, 64, 1e-4]]), torch.zeros(2).long())
    losses = model.loss(raw := model(ImageBatch.of([noise(64, 64)] * 2)), [edge_cases, objects(0)])
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.decode(raw, [(64, 64)] * 2)[0].boxes.isfinite().all()


def test_sgd_skips_a_first_step_that_is_not_finite():
    model = tiny_model(**WHEATLO)
    optimiser, before = Optimiser(model, tiny_config(optimizer="sgd"), torch.float32), model.detect[-1].bias.clone()
    for gradient in (torch.nan, 0.0):
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, gradient)
        optimiser.step(1.0)
    torch.testing.assert_close(model.detect[-1].bias, before, atol=1e-4, rtol=0)


def test_wheatlos_two_stages_change_the_images_the_augmentation_and_the_weights(shapes):
    settings = {"epochs": 3, "first_stage_images": 4, "batch_size": 2, "effective_batch": 2}
    assert wbdetr(data=shapes, output_dir="run", **TINY_WHEATLO, **settings) == 0
    assert saved("run")["training"]["state"]["step"] == 2 + 5 + 5
    names = ("centre", "size", "object", "no_object")
    weights = [[entry[f"train_loss_{n}"] / entry[f"train_loss_{n}_unscaled"] for n in names] for entry in log_of("run")]
    assert np.allclose(weights, [[1, 1, 1, 1], [1.5, 1.5, 1, 0.8], [1.5, 1.5, 1, 0.8]], rtol=1e-4)

    config = api.Config(**saved("run")["config"])
    table = load_data(config, 0).split("train")
    loader = build_model(config, 1).train_loader(
        config, lambda settings, n: train_loader(table.take(np.arange(len(table))[:n]), settings, torch.device("cpu"))
    )
    first_stage = loader.steps(0, 0, lambda _: 0.0)
    assert sorted(image for (batch,) in first_stage for image in batch.ids) == [1, 2, 3, 4]
    for stage, share in ((loader.first, 0.5), (loader.second, 0.8)):
        augment, progress = stage.planner.augment, 0.0
        changed = [augment(0, Random(seed), progress) != augment.base(0) for seed in range(500)]
        assert np.mean(changed) == pytest.approx(share, abs=0.06)


def test_two_processes_share_a_short_first_stage_and_score_what_they_save(shapes):
    settings = TINY_WHEATLO | {"epochs": 2, "first_stage_images": 3, "batch_size": 1, "effective_batch": 2}
    finish(start(through=launcher(2), data=shapes, output_dir="run", precision="fp32", **settings))
    assert saved("run")["training"]["state"]["step"] == 2 + 5
    again, then = api.evaluate("run/checkpoint.pth", device="cpu"), saved("run")["metrics"]
    assert all(again[name] == then[name] for name in (*METRICS, "per_class"))


def test_anchors_are_fitted_to_the_data_or_read_as_people_type_them(shapes, tmp_path, capsys):
    kinds = np.array([[10, 30], [40, 12], [30, 30], [60, 45], [90, 90]])
    sides = (kinds[:, None] * np.random.default_rng(0).uniform(0.95, 1.05, (5, 40, 2))).reshape(-1, 2)
    assert np.allclose(fit_anchors(sides), kinds, rtol=0.03)
    (tmp_path / "listed.yaml").write_text("anchors: [[21, 24], [36, 31]]\n")
    for typed in ("21x24,36x31", "21,24 36,31", read_settings("listed.yaml")["anchors"]):
        assert WheatloSettings(anchors=typed).anchor_sides() == [(21, 24), (36, 31)]
    assert wbdetr(data=shapes, anchors="21x24,36", **TINY_WHEATLO) == 2
    assert wbdetr(data=shapes, **TINY_WHEATLO | {"classes": ""}) == 2 and "--classes" in capsys.readouterr().err


@pytest.mark.parametrize("header", [(0, 1, 0, 7), (0, 2, 0, 7, 0)], ids=["old", "new"])
def test_a_darknet_file_is_read_in_darknets_order(header, tmp_path):
    net = Darknet53(2)
    count = sum(each.numel() for name, each in net.state_dict().items() if "num_batches" not in name)
    path = tmp_path / "darknet53.conv.74"
    path.write_bytes(np.array(header, "<i4").tobytes() + np.arange(count + 9, dtype="<f4").tobytes())
    net.load_darknet_file(path)
    convolution, norm, _ = net.stem
    assert torch.cat([norm.bias, norm.weight, norm.running_mean, norm.running_var]).tolist() == [*range(8)]
    assert convolution.weight.flatten().tolist() == [*range(8, 62)]
    assert net.stages[-1][-1].widen[0].weight.flatten()[-1] == count - 1
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(api.UserError, match="Darknet-53 has"):
        net.load_darknet_file(path)


def test_the_classifier_learns_and_its_extractor_then_stays_frozen(shapes, rings, capsys):
    shutil.copytree(rings / "train/images", "others")
    folders = {"wheat": shapes / "train2017", "others": "others", "darknet_width": 2, "image_size": 64, "device": "cpu"}
    assert wbdetr("wheat", "pretrain", epochs=4, lr_drop=1, min_lr=1e-5, output_dir="classifier", **folders) == 0
    assert wbdetr("wheat", "pretrain", resume="classifier", epochs=5) == 0
    log = log_of("classifier")
    assert [entry["train_lr"] for entry in log] == pytest.approx([1e-3, 1e-4, 1e-5, 1e-5, 1e-5])
    assert log[-1]["train_loss"] < log[0]["train_loss"]
    assert wbdetr(data=shapes, pretrained="classifier", epochs=1, output_dir="run", **TINY_WHEATLO) == 0
    extractor = {name: each for name, each in saved("classifier", "best.pth")["model"].items() if "darknet" in name}
    trained = saved("run")["model"]
    assert all(trained[name].equal(each) for name, each in extractor.items())
    assert wbdetr("predict", shapes / "val2017", weights="classifier") == 2
    assert "holds a wheat classifier" in capsys.readouterr().err
