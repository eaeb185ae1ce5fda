"""From a model to an ONNX graph that has been seen to agree with it."""

import logging
import warnings
from contextlib import suppress

import onnx
import torch

from ...util.errors import import_extra
from ...util.structures import Size
from .description import FREE_AXES, INPUT, LOGITS
from .graph import Exportable, as_program, blotches, check, checked_shapes
from .runtimes import onnxruntime_session
from .tracing import trace

TRACED_SHAPES = ((1, 41, 57), (2, 97, 130))  # Every grid has other sides in the two.


def to_onnx(plain: Exportable, module: Exportable, size: Size | None) -> onnx.ModelProto:
    """By our own tracer where it can, and else by torch's exporter, which knows every operator."""
    with suppress(Exception):  # Code that the tracer does not know may trip it in any way.
        return _checked(traced(module, size), plain, size)
    return _checked(_by_torch(module, size), plain, size)


def traced(module: Exportable, size: Size | None) -> onnx.ModelProto:
    shapes = [(1, *size)] * 2 if size else TRACED_SHAPES
    return _with_logits_inside(trace(module, *(blotches(*shape) for shape in shapes)))


def _checked(model: onnx.ModelProto, plain: Exportable, size: Size | None) -> onnx.ModelProto:
    check(onnxruntime_session(model.SerializeToString()), plain, checked_shapes(size))
    return model


def _by_torch(module: Exportable, size: Size | None) -> onnx.ModelProto:
    import_extra("onnxscript", "onnx")
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = torch.onnx.export(
                as_program(module, size),
                input_names=[INPUT],
                output_names=list(module(blotches(1, 64, 64))),
                dynamic_shapes=None if size else (dict(enumerate(FREE_AXES)),),
                verbose=False,
            )
    finally:
        exporter_log.setLevel(level)
    assert result is not None
    for node in result.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported.
    return _with_logits_inside(result.model_proto)


def _with_logits_inside(model: onnx.ModelProto) -> onnx.ModelProto:
    """They stay in the graph, for scoring, but are no output: a client need not know of them."""
    if model.graph.output[-1].name == LOGITS:
        model.graph.value_info.append(model.graph.output.pop())
    return model
