"""Opens whatever is given as weights: a checkpoint, or an exported file."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ...models.weights import open_checkpoint
from ...settings.config import Config
from ...util.checkpoint import Checkpoint
from ...util.errors import UserError, import_extra
from ..network import Network, TorchNetwork
from .description import Exported, described
from .network import ExportedNetwork
from .program import Program
from .runtimes import ONNX_RUNTIMES
from .shortcut import TracingNetwork
from .writing import serialised

ELEMENTS_BY_POINTS = {0: "box", 1: "point", 4: "quad"}


def open_weights(source: str | Path) -> Checkpoint:
    """An .onnx or .pt2 file gives an `Exported`."""
    path = Path(source).expanduser()
    read = {".onnx": _read_onnx, ".pt2": _read_program}.get(path.suffix.lower())
    if read is None or path.is_dir():
        return open_checkpoint(source)
    if not path.is_file():
        raise UserError(f"There is no exported model at {path}.")
    try:
        return read(path)
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception:  # Parsing foreign bytes can raise nearly anything.
        raise UserError(f"{path} cannot be opened: it is cut short, damaged, or not from wbdetr export.") from None


def open_network(checkpoint: Checkpoint, config: Config) -> Network:
    if isinstance(checkpoint, Exported) or config.runtime in ONNX_RUNTIMES:
        return exported_network(checkpoint, config)
    return TorchNetwork(checkpoint, config) if config.runtime == "torch" else TracingNetwork(checkpoint, config)


def exported_network(checkpoint: Checkpoint, config: Config) -> ExportedNetwork:
    """A checkpoint is exported first, in memory."""
    return ExportedNetwork(checkpoint if isinstance(checkpoint, Exported) else in_memory(checkpoint, config), config)


def in_memory(checkpoint: Checkpoint, config: Config, size: Sequence[int] | None = None) -> Exported:
    """The checkpoint's ONNX export."""
    return _read_onnx(Path("model.onnx"), io.BytesIO(serialised(checkpoint, config, ".onnx", size)))


def _read_onnx(path: Path, contents: IO[bytes] | None = None) -> Exported:
    model = import_extra("onnx", "onnx").load(contents or path, format="protobuf")
    shapes = {output.name: output.type.tensor_type.shape.dim for output in model.graph.output}
    element = ELEMENTS_BY_POINTS.get(shapes["points"][2].dim_value if "points" in shapes else 0, "box")
    texts = {entry.key: entry.value for entry in model.metadata_props}
    rows = shapes["scores"][1].dim_value if "scores" in shapes else 0
    return described(path, model, texts, element=element, num_queries=rows or None)


def _read_program(path: Path) -> Exported:
    program = Program(path)
    return described(path, program, program.description)
