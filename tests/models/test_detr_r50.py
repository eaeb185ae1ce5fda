"""Our pipeline, proved with weights that we did not train."""

import json
import sys

import numpy as np
import pytest
import torch
from helpers import downloaded, noise, objects, real, saved, wbdetr
from PIL import Image
from torchvision.ops import box_convert, box_iou

import wbdetr as api
from wbdetr.models.baselines.hub import DETR_R50
from wbdetr.util.structures import ImageBatch


@pytest.fixture(scope="module")
def detr():
    downloaded(DETR_R50)
    return api.load(DETR_R50, precision="fp32", device="cpu")


def test_logits_boxes_matching_and_loss_equal_transformers(detr):
    from transformers import DetrForObjectDetection

    theirs = DetrForObjectDetection.from_pretrained(downloaded(DETR_R50), auxiliary_loss=False).eval()
    blotches = [np.array(Image.fromarray(noise(8, 8, seed).numpy()).resize((352, 250))) for seed in (0, 1)]
    images = ImageBatch.of([torch.from_numpy(each) for each in blotches])
    targets = [objects(4, 250, 352, classes=91), objects(7, 250, 352, classes=91)]
    scale = torch.tensor([352, 250, 352, 250])
    labels = [
        {"class_labels": each.labels, "boxes": box_convert(each.boxes / scale, "xyxy", "cxcywh")} for each in targets
    ]
    with torch.no_grad():
        raw = detr.model(images)
        expected = theirs(detr.model.normalise(images).pixels.permute(0, 3, 1, 2), labels=labels)
    torch.testing.assert_close(raw.layers.logits[-1], expected.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(raw.layers.shapes[:, -1].movedim(0, -1) / scale, expected.pred_boxes, atol=1e-4, rtol=0)

    raw.layers.logits[-1], raw.layers.shapes[:, -1] = expected.logits, (expected.pred_boxes * scale).movedim(-1, 0)
    losses = detr.model.loss(raw, targets)
    for name in ("loss_ce", "loss_bbox", "loss_giou"):
        torch.testing.assert_close(losses.notes[f"{name}_unscaled"], expected.loss_dict[name], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(losses["loss_ce"] + losses["loss_bbox"] + losses["loss_giou"], expected.loss)


def test_it_finds_the_labelled_objects_upright_or_rotated(detr, tmp_path):
    data = real("coco_sample")
    coco = json.loads((data / "annotations/instances_val2017.json").read_text())
    row = max((row for row in coco["annotations"] if row["category_id"] == 17), key=lambda row: row["area"])
    photo = data / "val2017" / next(image["file_name"] for image in coco["images"] if image["id"] == row["image_id"])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(photo).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif, quality=95)
    for found in detr.predict([photo, tmp_path / "turned.jpg"]):
        overlaps = box_iou(found.boxes, box_convert(torch.tensor([row["bbox"]]), "xywh", "xyxy"))[:, 0]
        assert overlaps.max() > 0.8
        assert (found.names[overlaps.argmax()], found.labels[overlaps.argmax()]) == ("cat", 17)


def test_it_fine_tunes_without_transformers_and_with_frozen_batch_norm(detr, shapes, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    sizes = {"image_size": 64, "max_size": 96, "batch_size": 10, "effective_batch": 10, "precision": "fp32"}
    assert wbdetr(weights=DETR_R50, data=shapes, epochs=1, lr_backbone=1e-6, output_dir="run", **sizes) == 0
    tuned = saved("run", "best.pth")["model"]

    def moved(name):
        return (tuned[name] - detr.checkpoint.model[name]).abs().max().item()

    assert moved("backbone.resnet.layer4.0.bn1.running_mean") == moved("backbone.resnet.layer4.0.bn1.weight") == 0
    assert moved("backbone.resnet.layer1.0.conv1.weight") == 0
    assert moved("backbone.resnet.layer4.0.conv1.weight") == pytest.approx(1e-6, rel=0.2)
    assert moved("backbone.project.weight") == pytest.approx(1e-4, rel=0.2)
    assert len(tuned["decoder.class_head.layers.0.bias"]) == 4
