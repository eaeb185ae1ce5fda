"""`export`, and its files as models."""

import json
import os
import pickle
import re
import runpy
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
from helpers import ONE_THREAD, ROOT, saved, wbdetr
from PIL import Image

import wbdetr as api
from wbdetr.inference.export import int8
from wbdetr.inference.export.graph import Exportable, blotches
from wbdetr.inference.export.tracing import trace
from wbdetr.models.accelerate.streamline import streamline
from wbdetr.models.weights import restore_model
from wbdetr.workflows import int8 as int8_workflow

CLIENT = ROOT / "docs/onnx_client.py"


@pytest.fixture(scope="module")
def detector(learned):
    return api.load(learned[1], precision="fp32", device="cpu", runtime="torch")


@pytest.fixture(scope="module")
def files(detector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    detector.export(folder / "any.onnx")
    detector.export(folder / "fixed.onnx", size=(96, 128))
    detector.export(folder / "fixed.pt2", size=(96, 128))
    return folder


@pytest.fixture
def photo(learned):
    return learned[0] / "val2017/00001.jpg"


def assert_same(found, expected, pixels=0.02, score=1e-3):
    assert found.names == expected.names and torch.equal(found.labels, expected.labels) and len(found)
    torch.testing.assert_close(found.boxes, expected.boxes, atol=pixels, rtol=0)
    torch.testing.assert_close(found.scores, expected.scores, atol=score, rtol=0)


@pytest.mark.parametrize(
    ("name", "runtime"), [("any.onnx", "auto"), ("fixed.onnx", "auto"), ("any.onnx", "openvino"), ("fixed.pt2", "auto")]
)
def test_a_file_predicts_and_scores_as_its_checkpoint(name, runtime, files, detector, learned, photo, tmp_path):
    exported = api.load(files / name, runtime=runtime, precision="fp32")
    assert exported.names == detector.names and exported.threshold == detector.threshold
    assert_same(exported.predict(photo), detector.predict(photo))

    def scored(weights, folder, **settings):
        metrics = api.evaluate(weights, data=learned[0], precision="fp32", output_dir=folder, **settings)
        return metrics["AP"], len(json.loads((tmp_path / folder / "detections.json").read_text()))

    assert scored(files / name, "file", runtime=runtime) == pytest.approx(scored(learned[1], "checkpoint"), abs=1e-3)


def test_openvino_keeps_boxes_exact_in_bf16(files, detector, photo):
    found = api.load(files / "fixed.onnx", runtime="openvino", precision="bf16").predict(photo, threshold=0)
    assert torch.cdist(detector.predict(photo).boxes, found.boxes, p=torch.inf).amin(1).max() < 0.5
    fractions = found.boxes / torch.tensor([96, 72, 96, 72])
    assert (fractions - fractions.bfloat16()).abs().max() > 1e-3  # They were never rounded to it.


def test_a_small_checkpoint_predicts_through_onnxruntime_unless_told_not_to(detector, learned, photo):
    def runs_in_torch(**settings):
        predictor, calls = api.load(learned[1], device="cpu", **settings), []
        with predictor.network.model.register_forward_hook(lambda *_: calls.append(1)):
            found = predictor.predict(photo)
        if not calls:
            assert_same(found, detector.predict(photo))
            assert_same(pickle.loads(pickle.dumps(predictor)).predict([photo] * 2)[1], found)
        return bool(calls)

    assert not runs_in_torch() and runs_in_torch(runtime="torch") and runs_in_torch(precision="bf16")


def test_a_change_to_the_predictors_model_reaches_its_detections(learned, photo):
    predictor = api.load(learned[1], device="cpu")
    assert len(predictor.predict(photo))
    torch.nn.init.constant_(predictor.model.decoder.class_head[-1].layers[0].bias, -50)
    assert not len(predictor.predict(photo))


def test_a_fixed_size_takes_other_proportions_and_refuses_another_size(files, detector, photo):
    upright = Image.open(photo).crop((0, 0, 54, 72))  # It fills 72 of the 128 columns, at the scale of training.
    expected = api.load(files / "any.onnx", image_size=72).predict(upright, threshold=0.7)
    found = api.load(files / "fixed.onnx").predict(upright, threshold=0)
    assert len(expected) and torch.cdist(expected.boxes, found.boxes[:10], p=torch.inf).amin(1).max() < 3
    assert (found.boxes <= torch.tensor([54, 72, 54, 72])).all()
    with pytest.raises(api.UserError, match="--size 96 128"):
        api.load(files / "fixed.onnx", image_size=64)


def test_the_file_has_the_documented_outputs_and_no_paths(files, detector, learned):
    graph = onnx.load(files / "any.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert [output.name for output in graph.graph.output] == ["boxes", "scores", "labels"]
    names = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}["names"]
    assert names == {str(number): name for number, name in detector.names.items()}
    for path in files.iterdir():
        assert str(ROOT).encode() not in path.read_bytes() and str(learned[0]).encode() not in path.read_bytes()


def test_torch_itself_runs_the_program(files, detector, photo):
    outputs = torch.export.load(files / "fixed.pt2").module()(detector.prepare(photo).tiles[0][None].contiguous())
    expected = detector.predict(photo).scores
    torch.testing.assert_close(outputs["scores"][0, : len(expected)], expected, atol=1e-3, rtol=0)


def test_a_file_of_the_released_form_gives_each_object_once(detector, photo):
    class Released(Exportable):
        """A row for each of the 100 likeliest pairs of a query and a class."""

        def forward(self, images):
            outputs = super().forward(images)
            best, places = outputs["logits"].flatten(1).topk(100)
            rows = places // 3
            return {"boxes": outputs["boxes"][0][rows], "scores": best.sigmoid(), "labels": self.ids[places - 3 * rows]}

    module = Released(streamline(restore_model(detector.config, detector.checkpoint)), detector.classes)
    graph = trace(module, *[blotches(1, 96, 128)] * 2)
    facts = {"names": detector.names, "threshold": detector.threshold, "image_size": 128, "max_size": 128, "tile": 0}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in facts.items()})
    onnx.save(graph, "old.onnx")
    found = api.load("old.onnx").predict(photo, threshold=0)
    assert len(found.boxes.unique(dim=0)) == len(found) < 100
    assert_same(found, detector.predict(photo, threshold=0)[: len(found)])


def test_the_commands_export_and_predict_and_overwrite_nothing_unasked(detector, learned, photo, tmp_path, capsys):
    assert wbdetr("export", "--size", 96, 128, weights=learned[1], output="out/model.onnx") == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.onnx"]
    assert wbdetr("predict", photo, weights="out/model.onnx", output_dir="found") == 0
    assert len(json.loads((tmp_path / "found/predictions.json").read_text())[0]["detections"])
    for name in ("mine.onnx", "mine.pt2", "mine.safetensors"):
        (tmp_path / name).write_text("mine")
        assert wbdetr("export", weights=learned[1], output=name) == 2
        with pytest.raises(api.UserError, match="exists already"):
            detector.export(name)
        assert (tmp_path / name).read_text() == "mine"
    assert wbdetr("export", "--overwrite", weights=learned[1], output="mine.safetensors") == 0
    capsys.readouterr()
    for words, cause in [
        (["--weights", "out/model.onnx", "--output", "again.onnx"], "an export already"),
        (["--weights", learned[1], "--output", "a.engine"], "must end in"),
        (["--weights", learned[1], "--output", "a.onnx", "--size", 0], "--size"),
        (["--weights", learned[1], "--output", "a.safetensors", "--size", 64], "--size"),
    ]:
        assert wbdetr("export", *words) == 2 and cause in capsys.readouterr().err


def test_int8_scores_before_and_after_and_refuses_a_loss(
    files, detector, learned, photo, tmp_path, monkeypatch, capsys
):
    def export(name):
        return wbdetr("export", "--int8", weights=learned[1], output=name), "".join(capsys.readouterr())

    code, said = export("narrow.onnx")
    assert code == 2 and "no faster" in said
    monkeypatch.setattr(int8, "NARROWEST", 128)
    monkeypatch.setattr(int8_workflow, "LARGEST_LOSS", 3.0)  # Twenty images give a noisy score.
    code, said = export("small.onnx")
    before, after = map(float, re.search(r"([\d.]+) in fp32, ([\d.]+) in int8", said).groups())
    assert code == 0 and before == pytest.approx(100 * detector.metrics["AP"], abs=1)
    assert (tmp_path / "small.onnx").stat().st_size < 0.6 * (files / "any.onnx").stat().st_size
    assert 100 * api.evaluate("small.onnx", data=learned[0])["AP"] == pytest.approx(after, abs=0.051)
    monkeypatch.setattr(int8, "WEIGHT_LEVELS", 1)
    monkeypatch.setattr(int8, "LARGEST_ERROR", 100)
    code, said = export("poor.onnx")
    assert code == 2 and "loses" in said and not (tmp_path / "poor.onnx").exists()


def test_safetensors_hold_the_weights_and_no_paths(detector, learned, photo, tmp_path):
    assert wbdetr("export", weights=learned[1] / "checkpoint.pth", output="last.safetensors") == 0
    assert str(learned[0]).encode() not in (tmp_path / "last.safetensors").read_bytes()
    torch.testing.assert_close(api.load("last.safetensors").checkpoint.model, saved(learned[1])["model"])
    shared = api.load(detector.export("best.safetensors"), precision="fp32", device="cpu", runtime="torch")
    assert shared.predict(photo).to_list() == detector.predict(photo).to_list()


def test_a_bad_file_or_setting_is_named(files, tmp_path):
    for name in ("any.onnx", "fixed.pt2"):
        (tmp_path / name).write_bytes((files / name).read_bytes()[:100_000])
        with pytest.raises(api.UserError, match=f"{name} cannot be opened"):
            api.load(name)
    graph = onnx.load(files / "any.onnx")
    del graph.metadata_props[:]
    onnx.save(graph, "foreign.onnx")
    for name, settings, cause in [
        ("foreign.onnx", {}, "lacks the class names"),
        ("nowhere.onnx", {}, "no exported model"),
        (files / "any.onnx", {"precision": "bf16"}, "in fp32"),
        (files / "any.onnx", {"runtime": "torch"}, "--runtime torch"),
        (files / "fixed.pt2", {"runtime": "openvino"}, "--runtime openvino"),
    ]:
        with pytest.raises(api.UserError, match=cause):
            api.load(name, **settings)


@pytest.mark.parametrize(
    ("old", "new", "opens"),
    [
        (b"", b"", True),
        (b'"use_pickle": false', b'"use_pickle": true', False),
        (b"torch.ops.aten.sigmoid.default", b"torch.os.getcwd", False),
        (b"torch.ops.aten.sigmoid.default", b"torch.ops.aten.from_file.default", False),
    ],
)
def test_opening_a_program_unpickles_nothing_and_calls_only_operators(old, new, opens, files, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with zipfile.ZipFile(files / "fixed.pt2") as source, zipfile.ZipFile("changed.pt2", "w") as changed:
        for name in source.namelist():
            contents = pickle.dumps(Marker()) if "sample_inputs" in name else source.read(name)
            changed.writestr(name, contents.replace(old, new) if name.endswith(".json") else contents)
    if opens:
        assert api.load("changed.pt2").predict(np.zeros((20, 30, 3), np.uint8), threshold=0).size == (20, 30)
    else:
        with pytest.raises(api.UserError, match=r"changed\.pt2"):
            api.load("changed.pt2")
    assert not (tmp_path / "unpickled").exists()


def test_neither_runtime_may_report_usage(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('imported')")
    script = f"""
import os, runpy, sys
runpy.run_path({str(ROOT / "main.py")!r})
from wbdetr.inference.export import runtimes
assert not {{"onnxruntime", "openvino"}} & set(sys.modules)
runtimes.import_openvino(), runtimes.import_onnxruntime()
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=ONE_THREAD | {"ORT_DISABLE_TELEMETRY": "true"})


@pytest.mark.parametrize("name", ["any.onnx", "fixed.onnx"])
def test_the_example_client_gives_predicts_detections(name, files, photo):
    picture, exif = Image.open(photo), Image.Exif()
    exif[0x0112] = 8
    picture.resize((1000, 700)).transpose(Image.Transpose.ROTATE_270).save("sideways.jpg", exif=exif)
    picture.crop((0, 0, 61, 72)).resize((203, 240)).save("upright.png")
    picture.putalpha(Image.linear_gradient("L").resize(picture.size).point(lambda value: 192 + value // 4))
    picture.save("clear.png")
    client, predictor = runpy.run_path(str(CLIENT))["Detector"](str(files / name)), api.load(files / name)
    for path in (photo, "sideways.jpg", "upright.png", "clear.png"):
        rows, expected = client.predict(path), predictor.predict(path)
        assert [row["name"] for row in rows] == expected.names != []
        np.testing.assert_allclose([row["box"] for row in rows], expected.boxes, atol=0.001 * max(expected.size))
        np.testing.assert_allclose([row["score"] for row in rows], expected.scores, atol=0.005)


def test_the_example_client_needs_neither_torch_nor_wbdetr(files, photo):
    script = "import runpy, sys; sys.modules.update(torch=None, wbdetr=None, onnx=None); del sys.argv[0]; "
    script += "runpy.run_path(sys.argv[0], run_name='__main__')"
    output = subprocess.check_output([sys.executable, "-c", script, CLIENT, files / "any.onnx", photo])
    assert json.loads(output)["detections"]
