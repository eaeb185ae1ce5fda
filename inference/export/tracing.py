"""Records a forward pass as an ONNX graph, in a tenth of a second where `torch.onnx.export` takes many seconds.

It knows the functions in `operators.py`, which are those of a streamlined model, and raises `Untraceable` on any other.
Whatever does not depend on the input is computed now and stored. To learn which sizes follow the input's, the model
is first run on an input of another shape.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .builder import Builder, Length, Untraceable
from .description import FREE_AXES, INPUT
from .operators import OPERATORS

SAME_FOR_EVERY_INPUT = ("device", "dtype", "ndim", "dim")


@torch.no_grad()
def trace(module: nn.Module, images: Tensor, other_images: Tensor) -> onnx.ModelProto:
    """`module` gives a dict of tensors. An axis in which the two inputs differ may have any length."""
    with _ShapeLog() as log:
        module(other_images)
    graph, scopes = Builder(), [""]
    graph.follow(images, INPUT, other_images.shape)

    def enter(part: nn.Module, _inputs: Any) -> None:
        scopes.append(graph.scope)
        if not type(part).__module__.startswith("torch."):
            graph.scope = type(part).__name__

    def leave(*_: Any) -> None:
        graph.scope = scopes.pop()

    with ExitStack() as stack:
        for part in module.modules():
            stack.enter_context(part.register_forward_pre_hook(enter))
            stack.enter_context(part.register_forward_hook(leave))
        with _Tracer(graph, iter(log.calls)):
            outputs = module(images)
    return graph.model(images, FREE_AXES, outputs)


def _name_of(function: Any) -> str:
    return (function.__self__ if function.__name__ == "__get__" else function).__name__  # As in `x.T`, a property.


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, slice):
        return [value.start, value.stop]
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list | tuple) else [value]


def _tensors(result: Any) -> list[Tensor]:
    return [each for each in _leaves(result) if isinstance(each, Tensor)]


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return int(value) if isinstance(value, Length) else value


class _ShapeLog(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[tuple[str, list[torch.Size]]] = []

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if tensors := _tensors(result):
            self.calls.append((_name_of(function), [each.shape for each in tensors]))
        return result


class _Tracer(TorchFunctionMode):
    def __init__(self, graph: Builder, other_calls: Iterator[tuple[str, list[torch.Size]]]) -> None:
        self.graph, self.other_calls = graph, other_calls

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        graph, name, kwargs = self.graph, _name_of(function), kwargs or {}
        result = function(*_plain(args), **kwargs)
        tensors = _tensors(result)
        other_name, other_shapes = next(self.other_calls, ("", [])) if tensors else (name, [])
        if (name, len(tensors)) != (other_name, len(other_shapes)):
            raise Untraceable("a branch on the input's size")
        if name in SAME_FOR_EVERY_INPUT or not any(map(graph.is_traced, _leaves([args, [*kwargs.values()]]))):
            return result
        if name == "shape":
            return graph.shape(args[0])
        if name == "sym_max" and isinstance(args[0], Length):
            return args[0].at_least(args[1])
        if name not in OPERATORS:
            raise Untraceable(name)
        graph.result = result
        try:
            values = OPERATORS[name](graph, *args, **kwargs)
        except TypeError as error:  # An argument that its translation does not take.
            raise Untraceable(f"{name}: {error}") from None
        for tensor, value, other_shape in zip(tensors, _leaves(values), other_shapes, strict=True):
            graph.follow(tensor, graph.name(value), other_shape)
        return result
