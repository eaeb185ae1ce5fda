"""Reads the layout that `torch.save` had before 1.6, in which DETR's weights were published.

torch now opens it only by running whatever the file names. Here a file can name nothing but tensors and plain values.
"""

import pickle
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

MAGIC = 0x1950A86A20F9469CFC6C
COUNT_BYTES = 8  # Each storage's values follow their number.
DTYPES = {"Float": "f4", "Double": "f8", "Half": "f2", "Long": "i8", "Int": "i4", "Byte": "u1", "Bool": "?"}
PLAIN: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "Counter"): Counter,
    ("__builtin__", "set"): set,
    ("torch", "Size"): torch.Size,
    ("torch", "device"): torch.device,
    ("torch._utils", "_rebuild_parameter"): lambda values, *_: values,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # How pickle writes bytes.
}


class _Reader(pickle.Unpickler):
    """Its tensors are views of `storages`, which the rest of the file then fills."""

    def __init__(self, file: BinaryIO, bytes_left: int) -> None:
        super().__init__(file)
        self.bytes_left = bytes_left
        self.storages: dict[str, np.ndarray] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each answer is new or immutable, because a pickle may set attributes on whatever it is given.
        match module, name:
            case known if known in PLAIN:
                return lambda *values: PLAIN[known](*values)
            case "argparse", "Namespace":
                return type(name, (Namespace,), {})
            case "pathlib" | "pathlib._local", "PosixPath":
                return lambda *parts: str(PurePosixPath(*parts))
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda values, offset, size, stride, *_: Tensor.as_strided(values, size, stride, offset)
            case "torch", _ if name.endswith("Storage"):
                return DTYPES[name.removesuffix("Storage")]
        raise pickle.UnpicklingError(f"{module}.{name} is neither a tensor nor a plain value")

    def persistent_load(self, description: Any) -> Tensor:
        _, code, key, _, count, view = description
        if key not in self.storages:
            self.bytes_left -= count * np.dtype(code).itemsize
            if code not in DTYPES.values() or view or self.bytes_left < 0:
                raise pickle.UnpicklingError("the file cannot hold this storage")
            self.storages[key] = np.zeros(count, code)
        return torch.from_numpy(self.storages[key])


def read_legacy(path: Path) -> Any:
    """Five pickles (magic number, version, system, contents and the storages' order), then the storages."""
    with path.open("rb") as file:
        magic, _, system = (_Reader(file, 0).load() for _ in range(3))
        if magic != MAGIC or not system["little_endian"]:
            raise pickle.UnpicklingError("not one of torch's files")
        reader = _Reader(file, path.stat().st_size)
        contents = reader.load()
        for key in _Reader(file, 0).load():
            values = reader.storages.pop(key)
            count = int.from_bytes(file.read(COUNT_BYTES), "little")
            if count != len(values) or file.readinto(values.data) != values.nbytes:
                raise EOFError
    if reader.storages:
        raise EOFError
    return contents
