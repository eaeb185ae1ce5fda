"""PyTorch's functions as ONNX nodes. Each takes the graph and PyTorch's own arguments, and names the result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .builder import Builder, Untraceable

END = 2**62


def _only(condition: object, what: str) -> None:
    if not condition:
        raise Untraceable(what)


def _sizes(arguments: Sequence[Any]) -> list[int]:
    """`x.view(a, b)` and `x.view((a, b))` mean the same."""
    return list(arguments[0] if isinstance(arguments[0], list | tuple) else arguments)


# Arithmetic


def _elementwise(op: str, g: Builder, *operands: Any) -> str:
    return g.add(op, *(g.cast(each, g.result.dtype) for each in operands))


def _reflected(op: str, g: Builder, a: Any, b: Any) -> str:
    return _elementwise(op, g, b, a)


def _floor_divide(g: Builder, a: Tensor, b: Any) -> str:
    _only(not g.result.is_floating_point() and a.min() >= 0, "// of anything but sizes")
    return _elementwise("Div", g, a, b)


def _compare(op: str, g: Builder, a: Tensor, b: Any) -> str:
    return g.add(op, *(g.cast(each, torch.result_type(a, b)) for each in (a, b)))


def _where(g: Builder, condition: Tensor, yes: Any, no: Any) -> str:
    return g.add("Where", condition, g.cast(yes, g.result.dtype), g.cast(no, g.result.dtype))


def _clamp(g: Builder, x: Tensor, min: Any = None, max: Any = None) -> str:
    if not x.is_floating_point():
        x = x if min is None else g.add("Max", x, min)  # type: ignore[assignment]
        return g.name(x) if max is None else g.add("Min", x, max)
    return g.add("Clip", x, *(None if each is None else g.cast(each, x.dtype) for each in (min, max)))


def _reduce(op: str, g: Builder, x: Tensor, dim: int, keepdim: bool = False) -> str:
    return g.add(op, x, [dim], keepdims=int(keepdim))


def _max(g: Builder, x: Tensor, dim: int) -> list[str]:
    _only(isinstance(dim, int), "max of two tensors")
    return [_reduce("ReduceMax", g, x, dim), g.add("ArgMax", x, axis=dim, keepdims=0)]


# Layers


def _linear(g: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> str:
    rows = x if x.ndim == 2 else g.add("Reshape", x, [-1, weight.shape[1]])
    y = g.add("Gemm", rows, weight, *([] if bias is None else [bias]), transB=1)
    return y if x.ndim == 2 else g.add("Reshape", y, [*g.shape(x)[:-1], weight.shape[0]])


def _pair(value: int | Sequence[int]) -> list[int]:
    return [value] * 2 if isinstance(value, int) else list(value)


def _window(size: Any, stride: Any, padding: Any, dilation: Any) -> dict[str, list[int]]:
    _only(not isinstance(padding, str), f"{padding} padding")
    return {
        "kernel_shape": _pair(size),
        "strides": _pair(stride),
        "pads": _pair(padding) * 2,
        "dilations": _pair(dilation),
    }


def _conv2d(
    g: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> str:
    window = _window(weight.shape[2:], stride, padding, dilation)
    return g.add("Conv", x, weight, *([] if bias is None else [bias]), group=groups, **window)


def _max_pool2d(g: Builder, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, **options: bool) -> str:
    _only(not any(options.values()), "this pooling")
    return g.add("MaxPool", x, **_window(size, stride or size, padding, dilation))


def _layer_norm(g: Builder, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> str:
    weight, bias = torch.ones(shape) if weight is None else weight, torch.zeros(shape) if bias is None else bias
    return g.add("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)


def _batch_norm(g: Builder, x: Tensor, mean: Tensor, variance: Tensor, eps: float, **options: Any) -> str:
    _only(options["weight"] is None and not options["training"], "a batch norm that learns")
    return g.add("BatchNormalization", x, torch.ones_like(mean), torch.zeros_like(mean), mean, variance, epsilon=eps)


def _grid_sample(g: Builder, x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> str:
    _only(mode == "bilinear", f"{mode} sampling")
    return g.add("GridSample", x, grid, mode="linear", padding_mode=padding_mode, align_corners=int(align_corners))


def _pad(g: Builder, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> str:
    _only(mode == "constant", f"{mode} padding")
    pad = [*pad, *[0] * (2 * x.ndim - len(pad))]  # PyTorch's run from the last axis, in pairs.
    return g.add("Pad", x, [*pad[-2::-2], *pad[::-2]], *([g.cast(value, x.dtype)] if value else []))


# Layout


def _reshape(g: Builder, x: Tensor, *shape: Any) -> str:
    return g.add("Reshape", x, _sizes(shape))


def _flatten(g: Builder, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> str:
    return _reshape(g, x, [*[0] * (start_dim % x.ndim), -1, *g.shape(x)[end_dim % x.ndim + 1 :]])  # 0 keeps a size.


def _unflatten(g: Builder, x: Tensor, dim: int, sizes: Sequence[int]) -> str:
    return _reshape(g, x, [*[0] * (dim % x.ndim), *sizes, *g.shape(x)[dim % x.ndim + 1 :]])


def _reorder(function: Callable[..., Tensor], g: Builder, x: Tensor, *arguments: Any) -> str:
    """Applied to a tensor whose axis i has the length i, the function shows its own permutation."""
    return g.add("Transpose", x, perm=list(function(torch.empty(*range(x.ndim)), *arguments).shape))


def _index(g: Builder, x: Tensor, index: Any) -> str:
    parts = index if isinstance(index, tuple) else (index,)
    _only(sum(isinstance(part, Tensor | list) for part in parts) <= 1, "indexing by several tensors")
    value, axis = g.name(x), 0
    for part in parts:
        if part is Ellipsis:
            axis += x.ndim - sum(each is not None for each in parts) + 1
        elif part is None:
            value, axis = g.add("Unsqueeze", value, [axis]), axis + 1
        elif isinstance(part, slice):
            bounds = [0 if part.start is None else part.start], [END if part.stop is None else part.stop]
            whole = part.start is None and part.stop is None and part.step is None
            value, axis = value if whole else g.add("Slice", value, *bounds, [axis], [part.step or 1]), axis + 1
        else:
            _only(torch.as_tensor(part).dtype == torch.int64, "indexing by a mask")
            value, axis = g.add("Gather", value, part, axis=axis), axis + torch.as_tensor(part).ndim
    return value


def _cat(g: Builder, tensors: Sequence[Tensor], dim: int = 0) -> str:
    return g.add("Concat", *(g.cast(each, g.result.dtype) for each in tensors), axis=dim)


def _stack(g: Builder, tensors: Sequence[Tensor], dim: int = 0) -> str:
    return g.add("Concat", *(g.add("Unsqueeze", g.cast(each, g.result.dtype), [dim]) for each in tensors), axis=dim)


def _split(g: Builder, x: Tensor, _size: Any, dim: int = 0) -> list[str]:
    _only(not g.is_traced(g.shape(x)[dim]), "splitting an axis that follows the input")
    return g.add_several("Split", len(g.result), x, [part.shape[dim] for part in g.result], axis=dim)


def _expand(g: Builder, x: Any, *shape: Any) -> str:
    return g.add("Expand", x, [side if g.is_traced(side) else max(side, 1) for side in _sizes(shape)])


def _full(g: Builder, shape: Sequence[int], value: Any) -> str:
    return _expand(g, g.cast(value, g.result.dtype), shape)


def _meshgrid(g: Builder, x: Tensor, y: Tensor, indexing: str) -> list[str]:
    _only(indexing == "xy", "this meshgrid")
    return [_expand(g, each, *g.shape(y), *g.shape(x)) for each in (x, g.add("Unsqueeze", y, [1]))]


def _arange(g: Builder, stop: int, device: Any = None) -> str:
    return g.add("Range", 0, stop, 1)


ELEMENTWISE = {
    "add": "Add",
    "add_": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "minimum": "Min",
    "maximum": "Max",
}
ELEMENTWISE |= {name: name.title() for name in ("abs", "cos", "exp", "log", "neg", "sigmoid", "sin", "sqrt", "tanh")}
REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_elementwise, op) for name, op in ELEMENTWISE.items()},
    **{name: partial(_reduce, op) for name, op in REDUCTIONS.items()},
    **dict.fromkeys(("float", "to"), lambda g, x, *_: g.cast(x, g.result.dtype)),
    **dict.fromkeys(("view", "reshape"), _reshape),
    **{name: partial(_reorder, getattr(Tensor, name)) for name in ("permute", "transpose", "movedim")},
    "T": partial(_reorder, lambda x: x.T),
    "mT": partial(_reorder, lambda x: x.mT),
    "__rsub__": partial(_reflected, "Sub"),
    "__rdiv__": partial(_reflected, "Div"),
    "__floordiv__": _floor_divide,
    "__getitem__": _index,
    "arange": _arange,
    "batch_norm": _batch_norm,
    "cat": _cat,
    "clamp": _clamp,
    "conv2d": _conv2d,
    "dropout": lambda g, x, p, training, inplace: x,
    "einsum": lambda g, equation, *operands: g.add("Einsum", *operands, equation=equation),
    "expand": _expand,
    "flatten": _flatten,
    "flip": lambda g, x, dim: g.add("Slice", x, [-1], [-END], [dim], [-1]),
    "full": _full,
    "full_like": lambda g, x, value: _full(g, g.shape(x), value),
    "gather": lambda g, x, dim, index: g.add("GatherElements", x, index, axis=dim),
    "gelu": lambda g, x, approximate="none": g.add("Gelu", x, approximate=approximate),
    "grid_sample": _grid_sample,
    "index_select": lambda g, x, dim, index: g.add("Gather", x, index, axis=dim),
    "layer_norm": _layer_norm,
    "le": partial(_compare, "LessOrEqual"),
    "linear": _linear,
    "masked_fill": lambda g, x, mask, value: _where(g, mask, value, x),
    "matmul": partial(_elementwise, "MatMul"),
    "max": _max,
    "max_pool2d": _max_pool2d,
    "meshgrid": _meshgrid,
    "new_zeros": lambda g, x, *shape: _full(g, _sizes(shape), 0),
    "pad": _pad,
    "relu": lambda g, x, inplace=False: g.add("Relu", x),
    "softmax": lambda g, x, dim: g.add("Softmax", x, axis=dim),
    "split": _split,
    "stack": _stack,
    "topk": lambda g, x, k: g.add_several("TopK", 2, x, [k]),
    "unbind": lambda g, x, dim=0: [g.add("Gather", x, place, axis=dim) for place in range(x.shape[dim])],
    "unflatten": _unflatten,
    "where": _where,
}
