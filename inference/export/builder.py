"""An ONNX graph under construction, in which PyTorch's tensors and sizes stand for the graph's values."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

OPSET, IR_VERSION = 20, 10


class Untraceable(Exception):
    """The model does something that this tracer cannot record."""


def _arithmetic(op: str, function: Callable[[int, int], int], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Length", other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        if not isinstance(other, int):
            self.refuse()
        a, b = (other, self) if reflected else (self, other)
        return Length(function(int(a), int(b)), self.graph, self.graph.add(op, [a], [b]))

    return method


class Length(int):
    """A size that follows the input's. It counts as its value in this pass, and arithmetic on it is recorded."""

    graph: "Builder"
    name: str  # Of an int64 [1].

    def __new__(cls, value: int, graph: "Builder", name: str) -> "Length":
        length = super().__new__(cls, value)
        length.graph, length.name = graph, name
        return length

    def refuse(self, *_: object) -> NoReturn:
        raise Untraceable("a branch on, or a fraction of, a size that follows the input's")

    __add__ = __radd__ = _arithmetic("Add", operator.add)
    __mul__ = __rmul__ = _arithmetic("Mul", operator.mul)
    __sub__, __rsub__ = _arithmetic("Sub", operator.sub), _arithmetic("Sub", operator.sub, reflected=True)
    __floordiv__ = _arithmetic("Div", operator.floordiv)  # They agree, because sizes are not negative.
    at_least = _arithmetic("Max", max)
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = refuse
    __neg__ = __mod__ = __truediv__ = __rtruediv__ = __rfloordiv__ = __pow__ = refuse


def onnx_type(dtype: torch.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)


class Builder:
    def __init__(self) -> None:
        self.scope = ""  # Begins the names of the nodes that are added now.
        self.result: Any = None  # What PyTorch gave for the call that is being translated.
        self._nodes: dict[str, onnx.NodeProto] = {}  # By what they compute, so that nothing is computed twice.
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._traced: dict[int, tuple[Tensor, str, Sequence[int]]] = {}  # By id, which holding the tensor keeps unique.

    def follow(self, tensor: Tensor, name: str, other_shape: Sequence[int]) -> None:
        """From now on `tensor` stands for the value `name`. In the other pass it had `other_shape`."""
        self._traced[id(tensor)] = tensor, name, other_shape

    def is_traced(self, value: object) -> bool:
        return isinstance(value, Length) or id(value) in self._traced

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """With a `Length` for each axis that follows the input."""
        others = self._traced[id(tensor)][2] if self.is_traced(tensor) else tensor.shape
        return tuple(
            side if side == other else Length(side, self, self.add("Shape", tensor, start=axis, end=axis + 1))
            for axis, (side, other) in enumerate(zip(tensor.shape, others, strict=True))
        )

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, and gives its output's name. An input is a name, a tensor, a number, a list of sizes or None."""
        return self.add_several(op, 1, *inputs, **attributes)[0]

    def add_several(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        names = [self.name(each) for each in inputs]
        key, title = repr((op, names, attributes)), f"{self.scope}/{op}_{len(self._nodes)}"
        if key not in self._nodes:
            outputs = [f"{title}_{number}" for number in range(count)]
            self._nodes[key] = helper.make_node(op, names, outputs, title, **attributes)
        return list(self._nodes[key].output)

    def name(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, Length):
            return self.add("Squeeze", value.name)
        if self.is_traced(value):
            return self._traced[id(value)][1]
        if isinstance(value, list | tuple) and any(map(self.is_traced, value)):
            parts = [each.name if isinstance(each, Length) else [each] for each in value]
            return self.add("Concat", *parts, axis=0) if len(parts) > 1 else self.name(parts[0])
        array = value.detach().numpy() if isinstance(value, Tensor) else np.array(value, dtype=np.int64)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, f"constant_{len(self._constants)}")
        return self._constants[key].name

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not self.is_traced(value):
            return torch.as_tensor(value, dtype=dtype)
        return value if getattr(value, "dtype", torch.int64) == dtype else self.add("Cast", value, to=onnx_type(dtype))

    def model(self, images: Tensor, axes: Sequence[str], outputs: Mapping[str, Tensor]) -> onnx.ModelProto:
        """What the outputs need of all that was added. `axes` names the input's, of which outputs have the first."""

        def described(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
            shape = [axes[axis] if self.is_traced(side) else side for axis, side in enumerate(self.shape(tensor))]
            return helper.make_tensor_value_info(name, onnx_type(tensor.dtype), shape)

        ends = [helper.make_node("Identity", [self.name(each)], [name], name) for name, each in outputs.items()]
        nodes, needed = [], set(outputs)
        for node in reversed([*self._nodes.values(), *ends]):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        constants = [each for each in self._constants.values() if each.name in needed]
        inputs, results = [described(self.name(images), images)], [described(*each) for each in outputs.items()]
        graph = helper.make_graph(nodes[::-1], "wbdetr", inputs, results, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="wbdetr")
