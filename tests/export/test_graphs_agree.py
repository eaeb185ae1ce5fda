"""Streamlined modules and traced graphs against the plain model."""

import io
from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import AFFINITY, BOX_AWARE, noise, shaken, tiny_config, tiny_model
from torch import nn

from wbdetr.inference.export.builder import Untraceable
from wbdetr.inference.export.graph import Exportable, blotches, check, disagreement, prepared
from wbdetr.inference.export.onnx import to_onnx, traced
from wbdetr.inference.export.program import Program
from wbdetr.inference.export.runtimes import onnxruntime_session
from wbdetr.inference.export.tracing import trace
from wbdetr.inference.export.writing import serialised
from wbdetr.models.accelerate.encoder import StreamlinedEncoderLayer
from wbdetr.models.accelerate.streamline import streamline
from wbdetr.models.lie_t2t import Gate
from wbdetr.models.pretrained import vit
from wbdetr.models.transformer import EncoderLayer
from wbdetr.util.checkpoint import Checkpoint
from wbdetr.util.errors import UserError
from wbdetr.util.structures import Category

CLASSES = [Category(5, "a"), Category(6, "b"), Category(90, "c")]
QUICK = BOX_AWARE | {"N": 2, "out_stride": 32, "position_embedding": "local", "pre_norm": True, "token_dim": 16}
MODELS = {
    "paper": {},
    "reading_order": {"position_embedding": "sine1d", "position_at": "input"},
    "overlapping_patches": {"patch_size": 12, "backbone": "t2t", "pre_norm": True, "position_embedding": "none"},
    "unpadded_unfold": {"unfold_padding": 0, "feature_ratio": 2.0, "encoder_attention": "performer"},
    "quick": QUICK,
    "post_norm_boxes": BOX_AWARE | {"token_attention": "softmax", "token_samples": 4},
    "points": QUICK | {"element": "point"},
    "quads": QUICK | {"element": "quad"},
    "accurate": QUICK | AFFINITY | {"vit": "dinov2"},
}
# The last has fewer tokens than there are queries, and a grid smaller than the unfold.
SHAPES = [(1, 57, 131), (3, 128, 64), (2, 9, 12)]


def session_of(graph):
    return onnxruntime_session(graph.SerializeToString())


@pytest.mark.parametrize("name", MODELS)
def test_the_traced_graph_gives_the_plain_models_detections_at_other_shapes(name, monkeypatch):
    monkeypatch.setattr(vit, "DEPTH", 2)
    monkeypatch.setattr(vit, "READ_BLOCKS", (1, 2))
    model = shaken(tiny_model(**MODELS[name]), 0.05)
    fast = Exportable(streamline(deepcopy(model)), CLASSES)
    assert not any(isinstance(module, EncoderLayer) for module in fast.modules())
    graph = traced(fast, None)
    check(session_of(graph), Exportable(model, CLASSES), SHAPES)
    assert [node.op_type for node in graph.graph.node if "images" in node.input] == ["Cast"]


def test_a_fixed_size_leaves_no_arithmetic_on_shapes():
    plain, fast = prepared(shaken(tiny_model(**QUICK)), CLASSES)
    graph = traced(fast, (50, 70))
    check(session_of(graph), plain, [(1, 50, 70)])
    assert not {"Shape", "Range"} & {node.op_type for node in graph.graph.node}


def test_a_shape_that_repeats_gives_the_same_answer_each_time():
    run, images = session_of(traced(prepared(shaken(tiny_model(**QUICK)), CLASSES)[1], None)), blotches(1, 40, 72)
    first, *later = (run(images.numpy()) for _ in range(6))
    np.testing.assert_allclose(later[-1]["boxes"], first["boxes"], atol=1e-6)


def test_the_check_sees_a_small_fault():
    plain, fast = prepared(shaken(tiny_model(**QUICK)), CLASSES)
    fast.model.decoder.box_head[-1].layers[0].bias += 0.05
    with pytest.raises(UserError, match="differs from the model"):
        check(session_of(traced(fast, None)), plain, SHAPES)
    found = [each.numpy() for each in list(plain(noise(40, 40)[None]).values())[:3]]
    assert disagreement(found, found) == 0 and disagreement(found, [*found[:2], found[2] + 1]) >= 1


def test_a_plain_module_that_someone_changed_is_not_replaced(monkeypatch):
    def is_streamlined():
        fast = prepared(shaken(tiny_model(**QUICK)), CLASSES)[1]
        return any(isinstance(module, StreamlinedEncoderLayer) for module in fast.modules())

    assert is_streamlined()
    monkeypatch.setattr(Gate, "forward", lambda self, t: self.w2(self.w1(t).relu()).tanh())
    assert not is_streamlined()


def test_a_program_takes_any_shape():
    model = shaken(tiny_model(N=0, dec_layers=1, position_embedding="none"))
    checkpoint = Checkpoint(model.state_dict(), {}, CLASSES)
    contents = serialised(checkpoint, tiny_config(N=0, dec_layers=1, position_embedding="none"), ".pt2")
    check(Program(io.BytesIO(contents)), Exportable(model, CLASSES), SHAPES)


def test_torchs_exporter_takes_over_where_the_tracer_cannot():
    model = shaken(tiny_model(N=0, dec_layers=1, position_embedding="none"))
    model.k_layers.layers[0].ffn.activation = nn.Softplus()
    plain, fast = prepared(model, CLASSES)
    with pytest.raises(Untraceable):
        traced(fast, None)
    graph = to_onnx(plain, fast, None)
    check(session_of(graph), plain, SHAPES)
    assert b"wbdetr/" not in graph.SerializeToString()  # No stack traces.


@pytest.mark.parametrize(
    "function",
    [lambda x: x if x.shape[1] > 3 else -x, lambda x: x if x.sum(1).sum(0) > 0 else -x, lambda x: x / len(x)],
    ids=["size", "values", "len"],
)
def test_the_tracer_refuses_what_it_would_get_wrong(function):
    class Wrapper(nn.Module):
        def forward(self, x):
            return {"y": function(x)}

    with pytest.raises(Untraceable):
        trace(Wrapper(), torch.ones(1, 4), torch.ones(2, 5))
