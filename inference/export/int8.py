"""Turns an ONNX graph's large matrix products into int8 ones, with ranges calibrated on images.

A few of a transformer's channels are far larger than the rest, and would leave those only a few of the 256 levels. So
each channel is first scaled, and the weights that read it the other way (SmoothQuant; Xiao et al., 2023).
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .runtimes import onnxruntime_session

NARROWEST = 384  # A narrower product gains too little to pay for converting its input.
# With larger weights, x86 processors without VNNI overflow when they add two products in 16 bits.
WEIGHT_LEVELS = 63
SMOOTHING = 0.75  # The share of the channels' imbalance that moves to the weights.
LARGEST_ERROR = 0.05  # A product whose typical row changes by more than this share stays in fp32.
SAMPLED_ROWS = 8  # of each image
TINY = 1e-6


class Seen(NamedTuple):
    """What calibration saw of a product's input."""

    low: np.ndarray  # [channels]
    high: np.ndarray
    rows: np.ndarray  # [n, channels], a sample


class Rounding:
    """Of the input that some matrices share: bytes = x * gain / step + zero."""

    def __init__(self, seen: Seen, matrix: np.ndarray) -> None:
        self.gain = (np.abs(matrix).max(0) + TINY) ** (1 - SMOOTHING) / (seen.high - seen.low + TINY) ** SMOOTHING
        least, most = min(0, (seen.low * self.gain).min()), max(TINY, (seen.high * self.gain).max())
        self.step = np.float32((most - least) / 255)
        self.zero = np.uint8(round(-least / self.step))

    def weights(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[outputs, inputs] in int8, and each row's step."""
        steps = np.abs(matrix / self.gain).max(1) / WEIGHT_LEVELS + TINY**2
        return (matrix / self.gain / steps[:, None]).round().astype(np.int8), steps

    def error(self, rows: np.ndarray, matrix: np.ndarray) -> float:
        (levels, steps), exact = self.weights(matrix), rows @ matrix.T
        rounded = (rows * self.gain / self.step).round() @ levels.T * (self.step * steps)
        spread = np.linalg.norm(exact - exact.mean(0), axis=1) + TINY
        return float(np.median(np.linalg.norm(rounded - exact, axis=1) / spread))


def large_products(model: onnx.ModelProto) -> dict[str, list[onnx.NodeProto]]:
    """By the name of their input, which the queries, keys and values share."""
    shapes, products = {each.name: each.dims for each in model.graph.initializer}, defaultdict(list)
    for node in model.graph.node:
        is_linear = node.op_type == "Gemm" and any(each.name == "transB" and each.i for each in node.attribute)
        if is_linear and min(shapes.get(node.input[1], [0])) >= NARROWEST:
            products[node.input[0]].append(node)
    return products


def quantised(original: onnx.ModelProto, images: Iterable[np.ndarray]) -> onnx.ModelProto:
    """`images` are inputs of the graph, [1, H, W, 3]."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    products, graph = large_products(model), model.graph
    seen, stored = _calibrate(original, list(products), images), {each.name: each for each in graph.initializer}

    def constant(name: str, values: np.ndarray | np.generic) -> str:
        stored[name] = numpy_helper.from_array(np.asarray(values), name)
        return name

    def node(op: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def integers(name: str, values: np.ndarray, steps: np.ndarray) -> str:
        parts = {"values": values, "steps": steps, "zeros": np.zeros(len(steps), values.dtype)}
        return node("DequantizeLinear", name, *(constant(f"{name}_{key}", each) for key, each in parts.items()), axis=0)

    def convert(readers: list[onnx.NodeProto]) -> None:
        source, name = readers[0].input[0], readers[0].name
        matrices = [numpy_helper.to_array(stored[reader.input[1]]) for reader in readers]
        rounding = Rounding(seen[source], np.vstack(matrices))
        if rounding.error(seen[source].rows, np.vstack(matrices)) > LARGEST_ERROR:
            return
        levels = constant(f"{name}_step", rounding.step), constant(f"{name}_zero", rounding.zero)
        x = node("Mul", f"{name}_smooth", source, constant(f"{name}_gain", rounding.gain))
        x = node("DequantizeLinear", f"{name}_input", node("QuantizeLinear", f"{name}_bytes", x, *levels), *levels)
        for reader, (weights, steps) in zip(readers, map(rounding.weights, matrices), strict=True):
            reader.input[:2] = x, integers(f"{reader.name}_weight", weights, steps)
            if len(reader.input) > 2:  # The bias is added to the integer sums.
                bias = numpy_helper.to_array(stored[reader.input[2]]) / (rounding.step * steps)
                reader.input[2] = integers(f"{reader.name}_bias", bias.round().astype(np.int32), rounding.step * steps)

    nodes: list[onnx.NodeProto] = []
    for each in graph.node:
        if each.op_type == "Gemm" and each.input[0] in products:
            convert(products.pop(each.input[0]))
        nodes.append(each)

    needed = {name for each in nodes for name in each.input}
    constants = [each for name, each in stored.items() if name in needed]
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, constants, value_info=graph.value_info)
    )
    return model


def _calibrate(model: onnx.ModelProto, names: list[str], images: Iterable[np.ndarray]) -> dict[str, Seen]:
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    run, seen = onnxruntime_session(probe.SerializeToString()), defaultdict(list)
    for image in images:
        for name, rows in run(image).items():
            seen[name].append(Seen(rows.min(0), rows.max(0), rows[:: 1 + len(rows) // SAMPLED_ROWS].copy()))
    columns = {name: [np.vstack(column) for column in zip(*each, strict=True)] for name, each in seen.items()}
    return {name: Seen(lows.min(0), highs.max(0), rows) for name, (lows, highs, rows) in columns.items()}
