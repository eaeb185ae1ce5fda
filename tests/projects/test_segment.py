"""SAM with LoRA, on a tiny random SAM."""

import json
import shutil
import sys
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from helpers import TINY, edit_coco, log_of, noise, saved, wbdetr
from PIL import Image
from safetensors import safe_open

from wbdetr import UserError
from wbdetr.datasets.loading.samples import Draw
from wbdetr.projects.segment import masks
from wbdetr.projects.segment.data import open_masks, photos_in
from wbdetr.projects.segment.model import Prompts, Sam, load_sam
from wbdetr.projects.segment.samples import Prompted
from wbdetr.projects.segment.segmenter import Segmenter

CPU = {"device": "cpu", "precision": "fp32"}


def prompts():
    boxes = torch.tensor([[5.0, 6, 40, 30], [20, 10, 60, 44], [1, 2, 30, 30]])
    return Prompts(
        torch.stack([noise(48, 64), noise(48, 64, 1)]), torch.tensor([[48, 64]] * 2), boxes, torch.tensor([0, 0, 1])
    )


@pytest.fixture(scope="module")
def adapter(tiny_sam, rings, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "adapter"
    recipe = {
        "targets": "both",
        "rank": 4,
        "epochs": 60,
        "lr": 1e-2,
        "batch_size": 2,
        "effective_batch": 2,
        "patience": 0,
    }
    assert wbdetr("segment", "train", data=rings, base=tiny_sam, output_dir=run, **recipe, **CPU) == 0
    return run / "adapter.safetensors"


@pytest.mark.parametrize("best_of_three", [False, True])
def test_an_untrained_adapter_gives_transformers_own_masks(tiny_sam, best_of_three):
    model, inputs = Sam(load_sam(str(tiny_sam)), torch.float32, rank=4, targets="both"), prompts()
    planes = (
        (inputs.images / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    ).permute(0, 3, 1, 2)
    planes = torch.nn.functional.pad(planes, (0, 0, 0, 16))[inputs.owners]
    theirs = load_sam(str(tiny_sam))(planes, input_boxes=inputs.boxes[:, None], multimask_output=best_of_three)
    expected = theirs.pred_masks[torch.arange(3), 0, theirs.iou_scores[:, 0].argmax(1)]
    torch.testing.assert_close(model(inputs, best_of_three).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("targets", "parts"), [("encoder", {"vision_encoder"}), ("decoder", {"mask_decoder"})])
def test_only_queries_and_values_are_adapted_and_recomputation_changes_no_gradient(tiny_sam, targets, parts):
    gradients = []
    for recompute in (False, True):
        torch.manual_seed(0)
        model = Sam(load_sam(str(tiny_sam)), torch.float32, 3, targets, recompute)
        wanted = [torch.full((count, 48, 64), 255, dtype=torch.uint8) for count in (2, 1)]
        sum(model.loss(model(prompts()), wanted).values()).backward()
        gradients.append({name: each.grad for name, each in model.named_parameters() if each.grad is not None})
    torch.testing.assert_close(*gradients)
    assert gradients[0].keys() == model.weights().keys() and {name.split(".")[1] for name in gradients[0]} == parts
    assert all(any(word in name for word in ("lora_query", "lora_value", "q_proj", "v_proj")) for name in gradients[0])


@pytest.mark.parametrize("fault", ["inverted", "resized", "missing"])
def test_a_mask_that_cannot_be_trusted_is_named(rings, fault):
    path = Path(shutil.copytree(rings, "data"), "train/masks/ring1.png")
    if fault == "missing":
        path.unlink()
    else:
        (Image.open(path).resize((30, 30)) if fault == "resized" else Image.open(path).point(lambda v: 255 - v)).save(
            path
        )
    with pytest.raises(UserError, match=r"ring1\.png"):
        open_masks("data")


def test_coco_polygons_and_both_kinds_of_rle_agree(own_shapes):
    square = np.zeros((72, 96), dtype=bool)
    square[10:30, 20:50] = True
    runs = np.diff([0, *np.flatnonzero(np.diff(square.ravel("F"))) + 1, square.size]).tolist()
    kinds = [[[20, 10, 50, 10, 50, 30, 20, 30]], masks.encode(square), {"size": [72, 96], "counts": runs}]

    def outline(coco):
        for row, segmentation in zip(coco["annotations"], kinds, strict=False):
            row["segmentation"] = segmentation

    with pytest.raises(UserError, match="has no masks"):
        open_masks(str(own_shapes))
    edit_coco(own_shapes, "train", outline)
    found = [
        masks.decode(rle) for photo in photos_in(open_masks(str(own_shapes)).split("train")) for rle in photo.masks
    ]
    assert len(found) == 3 and all((mask == square).all() for mask in found)


def test_augmentation_keeps_pixels_masks_and_jittered_boxes_together(rings):
    samples, boxes = Prompted(photos_in(open_masks(str(rings)).split("train")), 64, jitter=0.05, augment=True), set()
    for seed in range(12):
        (pixels, _, (box,)), (mask,), *_ = samples.sample(Draw(0, seed))
        golden = pixels.amax(2).int() - pixels.amin(2) > 50
        assert (golden != (mask > 127)).float().mean() < 0.06
        assert np.allclose(box, masks.box_of(masks.encode(mask.numpy() > 127)), atol=3.5)
        boxes.add(tuple(box.tolist()))
    assert len(boxes) == 12


def test_an_adapter_is_small_describes_itself_and_beats_untuned_sam(adapter, tiny_sam, rings):
    with safe_open(adapter, "pt") as file:
        description = json.loads(file.metadata()["wbdetr"])["config"]
    assert description == {"base": str(tiny_sam), "rank": 4, "targets": "both"} and adapter.stat().st_size < 40_000
    assert wbdetr("segment", "train", data=rings, base=tiny_sam, rank=1, epochs=1, output_dir="other", **CPU) == 0
    assert wbdetr("segment", "eval", "other", adapter, data=rings, output_dir="out", **CPU) == 0
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics[str(adapter)]["Dice"] > metrics["untuned"]["Dice"] + 0.03
    assert {path.name for path in Path("out").iterdir()} == {
        "metrics.json",
        "dice_by_rank.png",
        "ring5.jpg",
        "ring6.jpg",
    }


def test_with_only_the_decoder_adapted_each_photo_is_embedded_once_and_a_run_resumes(tiny_sam, rings, monkeypatch):
    calls, embed = [], Sam.embed
    monkeypatch.setattr(Sam, "embed", lambda *arguments: calls.append(1) or embed(*arguments))
    common = {"data": rings, "base": tiny_sam, "targets": "decoder", "schedule": "step", **CPU}
    assert wbdetr("segment", "train", epochs=3, output_dir="whole", **common) == 0 and len(calls) == 5
    assert wbdetr("segment", "train", epochs=1, output_dir="parts", **common) == 0
    assert wbdetr("segment", "train", resume="parts", rank=2) == 2
    assert wbdetr("segment", "train", resume="parts", epochs=3, device="cpu") == 0
    torch.testing.assert_close(saved("parts")["model"], saved("whole")["model"], atol=0, rtol=0)
    assert wbdetr("segment", "train", epochs=30, lr=0, patience=2, eval_every=1, output_dir="stuck", **common) == 0
    assert len(log_of("stuck")) == 3


def test_predict_writes_masks_at_the_original_size_for_given_and_detected_boxes(adapter, rings, tiny_run, capsys):
    photo = rings / "test/images/ring5.png"
    assert wbdetr("segment", "predict", photo, "--box", 25, 13, 80, 70, adapter=adapter, output_dir="out", **CPU) == 0
    ((found,),) = (entry["detections"] for entry in json.loads(Path("out/masks.json").read_text()))
    (expected,) = Segmenter(adapter, **CPU).predict(photo, [[25, 13, 80, 70]])
    assert expected.shape == (80, 120) and expected.any() and (masks.decode(found["segmentation"]) == expected).all()
    assert (np.asarray(Image.open(Path("out", found["mask"]))) == 255 * expected).all()
    assert wbdetr("segment", "predict", photo, adapter=adapter, weights=tiny_run, threshold=0, output_dir="all") == 0
    assert len(list(Path("all/masks").iterdir())) == 10
    assert wbdetr("segment", "predict", photo, "--box", 80, 70, 25, 13, adapter=adapter) == 2
    assert "top-left" in capsys.readouterr().err
    assert wbdetr("segment", "predict", photo, adapter=adapter) == 2
    assert wbdetr("segment", "predict", photo, "--box", 0.1, 0.1, 0.9, 0.9, adapter=adapter) == 2
    assert wbdetr("segment", "predict", photo, "--box", 1, 1, 9, 9, adapter=tiny_run) == 2


def test_the_core_runs_without_the_extra_and_segment_says_what_is_missing(shapes, rings, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert wbdetr(cfg=TINY, data=shapes, epochs=1) == 0
    assert wbdetr("segment", "train", data=rings) == 2 and ".[segment]" in capsys.readouterr().err


def test_a_hub_name_reaches_the_hub_as_typed_and_pinned_even_on_windows(tiny_sam, monkeypatch):
    class WindowsPath(PureWindowsPath):
        def expanduser(self):
            return self

        def is_dir(self):
            return False

    asked = set()

    def hf_hub_download(repository, name, revision):
        asked.add((repository, len(revision)))
        return str(tiny_sam / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", hf_hub_download)
    monkeypatch.setattr("wbdetr.projects.segment.model.Path", WindowsPath)
    Segmenter(**CPU)
    assert asked == {("facebook/sam-vit-base", 40)}


def test_cvats_brushed_masks_train(own_shapes, tiny_sam, capsys):
    def brush(coco):
        coco["info"] = {"contributor": "", "date_created": "", "description": "", "url": "", "version": "", "year": ""}
        for row in coco["annotations"]:
            x, y, width, height = map(round, row["bbox"])
            (mask := np.zeros((72, 96), dtype=bool))[y : y + height, x : x + width] = True
            counts = np.diff([0, *np.flatnonzero(np.diff(mask.ravel("F"), prepend=False)), mask.size]).tolist()
            row |= {
                "segmentation": {"size": [72, 96], "counts": counts},
                "iscrowd": 1,
                "attributes": {"occluded": False},
            }
        brushed.append(len(coco["annotations"]))

    brushed = []
    for split in ("train", "val"):
        edit_coco(own_shapes, split, brush)
    assert [len(table.labels) for table in open_masks(str(own_shapes)).splits.values()] == brushed
    assert wbdetr("segment", "train", data=own_shapes, base=tiny_sam, targets="decoder", epochs=1, **CPU) == 0


def test_unsplit_data_keeps_its_held_out_photos_in_a_resumed_run_and_in_eval(rings, tiny_sam, capsys):
    data = shutil.copytree(rings / "train", Path("data"))
    common = {"data": data, "base": tiny_sam, "targets": "decoder", "output_dir": "run", **CPU}
    assert wbdetr("segment", "train", epochs=1, **common) == 0
    held_out = saved("run")["split"]["val"]
    shutil.copytree(rings / "test", data, dirs_exist_ok=True)
    assert wbdetr("segment", "train", epochs=2, resume="auto", **common) == 0
    assert saved("run")["split"]["val"] == held_out and len(saved("run")["split"]["train"]) == 6
    assert wbdetr("segment", "eval", "run/adapter.safetensors", data=data, **CPU) == 0
    assert "Scoring 1 val photos" in capsys.readouterr().out
    assert wbdetr("segment", "eval", base=tiny_sam, data=data, **CPU) == 0
    assert "Scoring 7 " in capsys.readouterr().out


def test_a_test_photo_is_not_trained_on(rings):
    data = shutil.copytree(rings, Path("data"))
    for kind in ("images", "masks"):
        shutil.copy(data / "test" / kind / "ring5.png", data / "train" / kind / "again.png")
    assert len(open_masks("data").split("train")) == 5
