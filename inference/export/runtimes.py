"""onnxruntime and OpenVINO behind one call. Both report usage to their makers by default; here neither does."""

import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...util.errors import import_extra
from .description import INPUT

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
    hidden = sys.modules.setdefault("openvino_telemetry", None) is None  # type: ignore[arg-type]
    try:
        return import_extra("openvino", "openvino")
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]


def onnxruntime_session(contents: bytes) -> Session:
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # Its own default ignores a job's share of the cores.
    options.log_severity_level = 3  # errors
    session = runtime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda images: dict(zip(names, session.run(names, {INPUT: images}), strict=True))


def openvino_session(contents: bytes, names: list[str], dtype: torch.dtype) -> Session:
    core = import_openvino().Core()
    model = core.read_model(contents)
    options = {
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    request, one_at_a_time = core.compile_model(model, "CPU", options).create_infer_request(), threading.Lock()

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        with one_at_a_time:
            return dict(zip(names, request.infer(images, share_inputs=True).values(), strict=True))

    return run
