"""onnxruntime and OpenVINO behind one call. Both report usage to their makers by default; here neither does."""

import importlib.util
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...util.errors import import_extra
from .description import FREE_AXES, INPUT

ONNX_RUNTIMES = ("onnxruntime", "openvino")
TELEMETRY = "openvino_telemetry"
# Each special session takes a tenth of a second to start, and holds the weights again.
SPECIAL_AFTER, MOST_SPECIAL_SHAPES, MOST_SPECIAL_BYTES = 4, 3, 20_000_000
BF16_MODULES = {"StreamlinedTokeniser", "StreamlinedLIET2T", "StreamlinedEncoderLayer", "Encoder", "LocalPosition"}
BF16_MODULES |= {"PerformerMixing", "SoftmaxMixing", "StreamlinedAttention", "FeedForward", "Folded", "Pyramid"}
BF16_MODULES |= {"StreamlinedBoxLayer", "StreamlinedReader", "StreamlinedOverlapAttention", "DecoderLayer"}
BF16_MODULES |= {"DeepPyramid", "StreamlinedAffinity", "Backbone", "Bottleneck", "FrozenBatchNorm2d"}

Session = Callable[[np.ndarray], dict[str, np.ndarray]]  # From RGB bytes [B, H, W, 3] to the outputs by name.


def installed_runtime() -> str:
    only_openvino = importlib.util.find_spec("openvino") and not importlib.util.find_spec("onnxruntime")
    return "openvino" if only_openvino else "onnxruntime"


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, when the library starts.
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()  # For a program that had started it already.
    return runtime


def import_openvino() -> Any:
    """Importing it sends an event, unless its telemetry package cannot be imported."""
    earlier = sys.modules.get(TELEMETRY)
    sys.modules[TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_extra("openvino", "openvino")
    finally:
        del sys.modules[TELEMETRY]
        sys.modules.update({TELEMETRY: earlier} if earlier else {})


def onnxruntime_session(contents: bytes) -> Session:
    """A shape that keeps coming gets a session of its own, in which all arithmetic on sizes is done beforehand."""
    runtime = import_onnxruntime()

    def start(shape: Sequence[int] = ()) -> Any:
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()  # Its own default ignores a job's share of the cores.
        options.log_severity_level = 3  # errors
        for axis, length in zip(FREE_AXES, shape, strict=False):
            options.add_free_dimension_override_by_name(axis, length)
        return runtime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])

    general, special, seen = start(), dict[tuple[int, ...], Any](), Counter[tuple[int, ...]]()
    names = [output.name for output in general.get_outputs()]
    gains = len(contents) < MOST_SPECIAL_BYTES and FREE_AXES[1] in general.get_inputs()[0].shape

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        seen[images.shape] += 1
        if gains and seen[images.shape] == SPECIAL_AFTER and len(special) < MOST_SPECIAL_SHAPES:
            special[images.shape] = start(images.shape)
        return dict(zip(names, special.get(images.shape, general).run(names, {INPUT: images}), strict=True))

    return run


def openvino_session(contents: bytes, names: list[str], dtype: torch.dtype) -> Session:
    openvino = import_openvino()
    core = openvino.Core()
    model = core.read_model(contents)
    has_int8 = any(node.get_friendly_name().endswith("_bytes") for node in model.get_ops())
    if dtype == torch.bfloat16 and not has_int8:  # Conversions between them would hide the int8 products.
        _mix_precisions(openvino, model)
    options = {
        "INFERENCE_PRECISION_HINT": "dynamic",  # As the graph says.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    request, one_at_a_time = core.compile_model(model, "CPU", options).create_infer_request(), threading.Lock()

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        with one_at_a_time:
            return dict(zip(names, request.infer(images, share_inputs=True).values(), strict=True))

    return run


def _mix_precisions(openvino: Any, model: Any) -> None:
    """Left to itself, OpenVINO would also round the boxes, to one part in 256.

    Our tracer names each node after its module. Another exporter's graph has no such names, and stays in fp32.
    """
    fp32, bf16, converted = openvino.Type.f32, openvino.Type.bf16, {}
    nodes, modules = model.get_ordered_ops(), dict[str, str]()
    for node in reversed(nodes):  # OpenVINO reads some of ONNX's nodes as several, and names only the last.
        if "/" in (name := node.get_friendly_name()):
            modules[name] = name.partition("/")[0]
        for source in node.input_values():
            modules[source.get_node().get_friendly_name()] = modules.get(name, "")
    for node in nodes:
        wanted = bf16 if modules.get(node.get_friendly_name()) in BF16_MODULES else fp32
        for port in node.inputs():
            source = port.get_source_output()
            if port.get_element_type() in (fp32, bf16) and port.get_element_type() != wanted:
                if source not in converted:
                    converted[source] = openvino.opset13.convert(source, wanted).output(0)
                port.replace_source_output(converted[source])
        node.validate_and_infer_types()
