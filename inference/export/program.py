"""Runs a .pt2 file without trusting it.

`torch.export.load` unpickles parts of the archive, evaluates its shape expressions and loads any compiled code in it.
This reader takes the graph's JSON and the tensors' raw bytes, and calls nothing but ATen's operators and arithmetic.
"""

import json
import operator
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

DESCRIPTION = "wbdetr.json"
# The numbers are those of torch's export schema.
DTYPES = {1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64, 6: torch.float16}
DTYPES |= {7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16}
MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}
LITERALS: dict[str, Callable[[Any], Any]] = {
    "as_int": int,
    "as_float": float,
    "as_bool": bool,
    "as_string": str,
    "as_none": lambda _: None,
    "as_scalar_type": DTYPES.__getitem__,
    "as_memory_format": MEMORY_FORMATS.__getitem__,
    "as_layout": lambda _: torch.strided,
    "as_device": lambda _: torch.device("cpu"),
}
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "eq", "ne", "lt", "le", "gt", "ge")
FUNCTIONS = {f"_operator.{name}": getattr(operator, name) for name in ARITHMETIC}
FUNCTIONS |= {f"torch.{name}": getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "sym_int")}
FILE_OPERATORS = ("from_file", "save")
KEYWORD = 2


class Name(str):
    """Refers to a value in the graph."""


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]
    results: list[Any]


class Program:
    """Called as a runtime's session is."""

    def __init__(self, file: Path | IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
            extra = root / "extra" / DESCRIPTION
            self.description: dict[str, str] = json.loads(extra.read_bytes()) if extra.exists() else {}
            module = json.loads((root / "models/model.json").read_bytes())["graph_module"]
            stored = dict(_tensors(root, "weights")) | dict(_tensors(root, "constants"))
        self.constants: dict[str, Tensor] = {}
        for ((kind, spec),) in map(dict.items, module["signature"]["input_specs"]):
            if kind == "user_input":
                self.input = _parsed(spec["arg"])
            else:
                self.constants[spec["arg"]["name"]] = stored[spec[f"{kind}_name"]]
        self.steps = [_step(node) for node in module["graph"]["nodes"]]
        self.outputs = dict(
            zip(json.loads(self.description.get("outputs", "[]")), module["graph"]["outputs"], strict=False)
        )
        last_uses = {name: number for number, step in enumerate(self.steps) for name in _names(step)}
        self.spent: list[list[str]] = [[] for _ in self.steps]  # What may be freed after each step.
        for name in last_uses.keys() - set(map(_parsed, self.outputs.values())):
            self.spent[last_uses[name]].append(name)

    @torch.inference_mode()
    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
        values: dict[str, Any] = self.constants | {self.input: torch.from_numpy(images)}

        def value(argument: Any) -> Any:
            if isinstance(argument, list):
                return [value(each) for each in argument]
            return values[argument] if isinstance(argument, Name) else argument

        for (function, arguments, keywords, results), spent in zip(self.steps, self.spent, strict=True):
            result = function(*value(arguments), **{key: value(each) for key, each in keywords.items()})
            values.update(_assigned(results[0] if len(results) == 1 else results, result) if results else ())
            for name in spent:
                del values[name]
        return {name: values[_parsed(output)].numpy() for name, output in self.outputs.items()}


def _tensors(root: zipfile.Path, kind: str) -> Iterator[tuple[str, Tensor]]:
    folder = root / "data" / kind
    for name, entry in json.loads((folder / f"model_{kind}_config.json").read_bytes())["config"].items():
        if entry["use_pickle"]:
            raise PermissionError(f"{name} is pickled")
        meta = entry["tensor_meta"]
        storage = torch.frombuffer(bytearray((folder / entry["path_name"]).read_bytes()), dtype=DTYPES[meta["dtype"]])
        sizes, strides = ([_parsed(each) for each in meta[key]] for key in ("sizes", "strides"))
        yield name, storage.as_strided(sizes, strides, _parsed(meta["storage_offset"])).clone()


def _step(node: dict[str, Any]) -> Step:
    arguments = [_parsed(each["arg"]) for each in node["inputs"] if each["kind"] != KEYWORD]
    keywords = {each["name"]: _parsed(each["arg"]) for each in node["inputs"] if each["kind"] == KEYWORD}
    return Step(_function(node["target"]), arguments, keywords, [_parsed(each) for each in node["outputs"]])


def _function(target: str) -> Callable[..., Any]:
    if target in FUNCTIONS:
        return FUNCTIONS[target]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    function = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if not isinstance(function, torch._ops.OpOverload) or name in FILE_OPERATORS:
        raise PermissionError(f"it calls {target}")
    return function


def _parsed(argument: Any) -> Any:
    """The schema wraps each value in its kind, as in {"as_ints": [1, 2]} or {"as_tensor": {"name": "x"}}."""
    ((kind, content),) = argument.items()
    if kind in ("name", "as_name"):
        return Name(content)
    if kind in LITERALS:
        return LITERALS[kind](content)
    if isinstance(content, list):
        return [_parsed(each if isinstance(each, dict) else {kind.removesuffix("s"): each}) for each in content]
    return _parsed(content)


def _names(argument: Any) -> Iterator[Name]:
    if isinstance(argument, Name):
        yield argument
    elif isinstance(argument, list | tuple | dict):
        for each in argument.values() if isinstance(argument, dict) else argument:
            yield from _names(each)


def _assigned(names: Any, result: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(names, list):
        for name, each in zip(names, result, strict=True):
            yield from _assigned(name, each)
    elif names is not None:
        yield names, result
