"""The Python API and `predict`, with real models."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, noise, wbdetr
from PIL import Image
from stubs import entries
from torchvision.ops import box_iou

import wbdetr as api
from wbdetr.datasets.formats.discover import open_dataset
from wbdetr.inference.attention_maps import look_inside


@pytest.fixture(scope="module")
def detector(learned):
    return api.load(learned[1], precision="fp32", device="cpu")


@pytest.fixture
def photo(learned):
    return learned[0] / "val2017/00001.jpg"


def test_train_predict_and_draw_in_three_lines(shapes, capsys):
    before = torch.get_rng_state()
    detector = api.train(cfg=TINY, data=shapes, epochs=1)
    found = detector.predict(shapes / "val2017/00001.jpg", threshold=0)
    assert len(found) == 10 and set(found.labels.tolist()) <= {3, 17, 90}
    assert found.names == [dict(detector.classes)[label] for label in found.labels.tolist()]
    assert found.draw(keep_size=True).size == (96, 72) and (detector.run_folder / "best.pth").exists()
    assert torch.equal(torch.get_rng_state(), before)
    assert api.evaluate(detector.run_folder, device="cpu")["AP"] == detector.metrics["AP"]
    with pytest.raises(api.UserError, match="Did you mean epochs"):
        api.train(epoch=3)


def test_importing_changes_no_global_state():
    script = f"""
import logging, runpy, signal, warnings, torch, scipy.optimize, scipy.sparse.csgraph, PIL.Image
def state():
    return (torch.get_num_threads(), torch.get_rng_state().tolist(), torch.backends.cuda.matmul.allow_tf32,
            float(torch.tensor(1e-40) * 1), PIL.Image.MAX_IMAGE_PIXELS, signal.getsignal(signal.SIGTERM),
            logging.root.level, list(logging.root.handlers), list(warnings.filters))
before = state()
runpy.run_path({str(ROOT / "main.py")!r})
from wbdetr import build_model, load, train
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_kind_of_input_gives_the_same_detections(detector, photo):
    expected, array = detector.predict(photo), np.array(Image.open(photo))
    assert len(expected) and expected.scores.min() >= detector.threshold == detector.metrics["threshold"]
    planes = torch.from_numpy(array).permute(2, 0, 1)
    kinds = [str(photo), Image.open(photo), Image.open(photo).convert("RGBA"), array, array / 255, planes, planes / 255]
    for found in [*detector.predict(kinds), *detector.predict(planes[None]), *detector.predict(iter([photo]))]:
        torch.testing.assert_close(found.boxes, expected.boxes, atol=1e-3, rtol=0)
    assert detector.predict([]) == []
    for bad in (array / 100 - 1, array[..., :2], 7.5, "nowhere.jpg"):
        with pytest.raises(api.UserError):
            detector.predict(bad)


def test_boxes_are_in_the_original_upright_pixels(detector, photo):
    exif = Image.Exif()
    exif[0x0112] = 8
    Image.open(photo).resize((960, 720)).transpose(Image.Transpose.ROTATE_270).save("large.jpg", exif=exif)
    small, large = detector.predict([photo, "large.jpg"], threshold=0)
    assert large.draw(keep_size=True).size == (960, 720) and box_iou(10 * small.boxes[:1], large.boxes[:5]).max() > 0.85


def test_a_trained_model_finds_the_same_alone_and_padded(detector, photo):
    pixels = detector.prepare(photo).tiles[0]
    alone, padded = (
        detector.model.detections(detector.network.run(batch)) for batch in ([pixels], [pixels, noise(151, 203)])
    )
    torch.testing.assert_close([each[0, :10] for each in padded], [each[0, :10] for each in alone], atol=1e-4, rtol=0)


def test_each_object_comes_once_and_load_filters_classes(detector, learned, photo):
    found = detector.predict(photo, threshold=0)
    assert len(found.boxes.unique(dim=0)) == len(found) == detector.config.num_queries
    chosen = api.load(learned[1], precision="fp32", device="cpu", classes=[found[0].name], threshold=0)
    assert chosen.predict(photo).to_list() == found[found[0].name].to_list() != found.to_list()


def test_predict_and_eval_agree(detector, learned, photo, tmp_path):
    assert wbdetr("--eval", resume=learned[1], precision="fp32", output_dir="out") == 0
    rows = [row for row in json.loads((tmp_path / "out/detections.json").read_text()) if row["image_id"] == 1]
    boxes = [row["bbox"] for row in rows]
    rows = [row for place, row in enumerate(rows) if row["bbox"] not in boxes[:place]][:10]  # Without AP's runners-up.
    found = detector.predict(photo, threshold=0)
    assert found.scores[:10].tolist() == pytest.approx([row["score"] for row in rows], abs=1e-4)
    assert found.boxes[0, :2].tolist() == pytest.approx(rows[0]["bbox"][:2], abs=0.01)


def test_the_command_survives_a_bad_file_and_equal_names(learned, photo, tmp_path, capsys):
    for name in ("in/a/x.jpg", "in/b/x.jpg", "in/b/X.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(photo).save(name)
    (tmp_path / "in/a/broken.jpg").write_text("oops")
    assert wbdetr("predict", "in", weights=learned[1], output_dir="out") == 2
    assert "broken.jpg" in capsys.readouterr().err
    rows = entries(tmp_path / "out")
    assert len({entry["picture"].lower() for entry in rows}) == 3 and all(entry["detections"] for entry in rows)
    drawn = np.array(Image.open(tmp_path / "out" / rows[0]["picture"]))[: 7 * 72].astype(int)
    assert np.abs(drawn - np.array(Image.open(photo).resize((7 * 96, 7 * 72)))).max() > 100
    before = (tmp_path / "in/b/x.jpg").read_bytes()
    assert wbdetr("predict", "in/b", weights=learned[1], output_dir="in/b") == 2
    assert (tmp_path / "in/b/x.jpg").read_bytes() == before


def test_tiles_find_what_one_pass_is_too_coarse_for(learned, tmp_path):
    table = open_dataset(learned[0]).split("val")
    large, truth = Image.new("RGB", (5 * 96, 4 * 72)), []
    for image, path in enumerate(table.paths):
        corner = (96 * (image % 5), 72 * (image // 5))
        large.paste(Image.open(path), corner)
        truth.append(torch.from_numpy(table.objects(image)[0] + np.tile(corner, 2)).float())
    large.save("large.png")

    def found_share(*words):
        assert wbdetr("predict", *words, "large.png", weights=learned[1], output_dir=len(words)) == 0
        boxes = [row["box"] for row in entries(tmp_path / str(len(words)))[0]["detections"]]
        assert len(boxes) < 1.5 * len(torch.cat(truth))
        return (box_iou(torch.cat(truth), torch.tensor(boxes).view(-1, 4)) > 0.5).any(1).float().mean()

    assert found_share("--tile", 96) > 0.6 and found_share() < 0.3 < found_share("--tile")


def test_a_model_trained_on_tiles_predicts_on_tiles(shapes):
    detector = api.train(cfg=TINY, data=shapes, tile=48, epochs=1)
    photo = shapes / "val2017/00001.jpg"
    assert len(detector.predict(photo, threshold=0)) > len(detector.predict(photo, threshold=0, tile=0)) == 10


@pytest.mark.parametrize("layout", ["coco", "yolo"])
def test_pre_labelled_data_is_marked_read_back_and_trained_on(learned, tmp_path, capsys, layout):
    assert wbdetr("predict", learned[0] / "val2017", weights=learned[1], format=layout, output_dir="out") == 0
    dataset = open_dataset("out")
    read_back = sorted(box for table in dataset.splits.values() for box in table.boxes.tolist())
    written = sorted(row["box"] for entry in entries(tmp_path / "out") for row in entry["detections"])
    assert len(read_back) == len(written) > 20 and np.sum(read_back) == pytest.approx(np.sum(written), abs=1)
    assert wbdetr(cfg=TINY, data="out", epochs=1) == 0
    assert "model-labelled" in capsys.readouterr().out


def test_attention_lies_on_its_detection(detector, learned, photo, tiny_run, tmp_path):
    pixels = detector.prepare(photo).tiles[0]
    attention, gates = look_inside(detector, pixels)
    assert attention.min() >= 0 and attention.max() <= 1.001
    row, column = np.unravel_index(attention[0].argmax().item(), attention.shape[1:])
    x1, y1, x2, y2 = detector.predict(photo).boxes[0] * attention.shape[2] / 96
    assert x1 - 1.5 < column < x2 + 0.5 and y1 - 1.5 < row < y2 + 0.5
    assert len(gates) == detector.config.N and all(0 < gate.min() < gate.max() < 1 for gate in gates)
    for run in (learned[1], tiny_run):
        assert wbdetr("predict", photo, "--attention", weights=run, output_dir=run.name) == 0
        assert Image.open(tmp_path / run.name / "attention/00001.jpg").width > 400


def test_convert_and_predict_never_write_over_anything(shapes, tiny_run):
    shutil.copytree(shapes, "taken")
    assert (
        wbdetr("convert", data=shapes, output_dir="taken")
        == wbdetr("convert", data="taken", output_dir="taken/in")
        == 2
    )
    assert wbdetr("predict", shapes, weights=tiny_run, format="coco", output_dir="taken") == 2
