"""What `build_model` gives is made of stock modules, so PyTorch's own tools work on it, and so can a researcher."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import BOX_AWARE, ONE_THREAD, ROOT, TINY, noise, saved, shaken, tiny_config, tiny_model, wbdetr
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import wbdetr as api
from wbdetr import Config, ImageBatch, accelerate, build_model

both_decoders = pytest.mark.parametrize("settings", [{}, BOX_AWARE], ids=["detr", "box_aware"])
PLUGIN = ROOT / "docs/window_attention.py"


def test_the_flop_counter_agrees_with_a_count_by_hand():
    d, features, queries, classes = 256, 64, 100, 81
    first, second, last = 8 * 12, 4 * 6, 2 * 3  # Tokens of a 64 x 96 image at strides 8, 16 and 32.

    def layer(tokens):
        return tokens * (4 * d * d + 2 * d * 4 * d)

    def lie_t2t(tokens):
        return tokens * (2 * 9 * d * (9 * d // 16) + 9 * d * d)

    products = first * 16 * 16 * 3 * d
    products += sum(layer(tokens) + 4 * tokens * features * d for tokens in (first, second))
    products += lie_t2t(second) + lie_t2t(last) + 8 * (layer(last) + 2 * last * last * d)
    self_attention = 4 * queries * d * d + 2 * queries * queries * d
    cross_attention = 2 * (queries + last) * d * d + 2 * queries * last * d
    heads = queries * (d * classes + 2 * d * d + 4 * d)
    products += 6 * (self_attention + cross_attention + 2 * queries * d * 2048 + heads)

    with FlopCounterMode(display=False) as counter:
        build_model(Config(), 80).eval()(ImageBatch.of([noise(64, 96)]))
    assert counter.get_total_flops() == 2 * products


@both_decoders
def test_torch_export_takes_the_model_as_it_is(settings):
    model = shaken(tiny_model(**settings)).eval()
    program = torch.export.export(model, (ImageBatch.of([noise(40, 56), noise(48, 40)]),))
    other = ImageBatch.of([noise(48, 30, seed=1), noise(33, 56, seed=2)])
    torch.testing.assert_close(program.module()(other).layers.shapes, model(other).layers.shapes)


@both_decoders
@pytest.mark.parametrize("fast", [False, True])
def test_a_deep_copy_has_its_own_weights(settings, fast):
    model, images = shaken(tiny_model(**settings)).eval(), ImageBatch.of([noise(40, 56)])
    if fast:
        accelerate(model, tiny_config(grad_checkpoint=True))
    twin, expected = copy.deepcopy(model), model(images).layers.shapes
    assert not torch.equal(shaken(model)(images).layers.shapes, expected)
    assert torch.equal(twin(images).layers.shapes, expected)


@both_decoders
def test_every_linear_layer_is_stock_and_its_hook_sees_its_own_output(settings):
    model, calls = tiny_model(**settings), []
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for module in linears:
        module.register_forward_hook(lambda *call: calls.append(call))
    model(ImageBatch.of([noise(40, 56)]))
    assert {type(module) for module in linears} == {nn.Linear}
    assert {module for module, _, _ in calls} == set(linears)
    for module, (x,), y in calls:
        torch.testing.assert_close(y, x @ module.weight.T + module.bias)


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_converts_every_linear_layer():
    model, images = shaken(tiny_model()).eval(), ImageBatch.of([noise(40, 56)])
    small = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert not any(isinstance(module, nn.Linear) for module in small.modules())
    torch.testing.assert_close(small(images).layers.shapes, model(images).layers.shapes, atol=2, rtol=0)


def test_the_papers_forward_pass_runs_through_seven_files():
    model, images, files = tiny_model(), ImageBatch.of([noise(40, 56), noise(48, 40)]), set()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        model(images)
    finally:
        sys.setprofile(None)
    ours = {path.stem for path in files if path.is_relative_to(ROOT / "models")}
    assert ours == {"wbdetr", "tokeniser", "positions", "transformer", "attention", "lie_t2t", "elements"}


def test_torch_hub_builds_the_checkouts_models():
    script = f"""
import torch
model = torch.hub.load({str(ROOT)!r}, "wbdetr_2_8", source="local", num_classes=3, K=1)
from wbdetr import ImageBatch
print(model.title, *model(ImageBatch.of([torch.zeros(32, 32, 3, dtype=torch.uint8)])).layers.logits.shape)
"""
    done = subprocess.run([sys.executable, "-c", script], env=ONE_THREAD, capture_output=True, text=True)
    assert done.stdout == "WB-DETR(2-1) 6 1 100 4\n", done.stderr


def test_a_plugin_declares_a_setting_and_replaces_the_attention(shapes, capsys):
    assert wbdetr(cfg=TINY, plugin=PLUGIN, model="windowed", window=3, data=shapes, output_dir="run") == 0
    assert saved("run")["config"]["window"] == 3
    model = api.load("run", plugin=PLUGIN).model
    assert model.n_layers[0].layers[0].attention.window == 3
    together, alone = (model(ImageBatch.of([noise(30, 41), *more])) for more in ([noise(90, 90)], []))
    torch.testing.assert_close(together.layers.shapes[:, :, :1], alone.layers.shapes, atol=1e-3, rtol=0)
    assert wbdetr(cfg="run/config.yaml", plugin=PLUGIN, epochs=1, output_dir="again") == 0

    for settings, said in (
        ({"resume": "run", "epochs": 3}, "--plugin"),
        ({"resume": "run", "plugin": PLUGIN, "window": 4}, "contradicts"),
        ({"cfg": TINY, "plugin": PLUGIN, "window": 4}, "--model windowed"),
    ):
        assert wbdetr(**settings) == 2 and said in capsys.readouterr().err
