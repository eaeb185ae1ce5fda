"""Opens whatever is given as weights: a checkpoint, or an exported file."""

from pathlib import Path

from ...models.weights import open_checkpoint
from ...settings.config import Config
from ...util.checkpoint import Checkpoint
from ...util.errors import UserError, import_extra
from ..network import Network, TorchNetwork
from .description import Exported, described
from .network import ExportedNetwork
from .program import Program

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
    if config.get("runtime", "auto") != "auto" and not (isinstance(checkpoint, Exported) and checkpoint.is_onnx):
        raise UserError("--runtime is for .onnx files. Write one with wbdetr export.")
    return ExportedNetwork(checkpoint, config) if isinstance(checkpoint, Exported) else TorchNetwork(checkpoint, config)


def _read_onnx(path: Path) -> Exported:
    model = import_extra("onnx", "onnx").load(path, format="protobuf")
    shapes = {output.name: output.type.tensor_type.shape.dim for output in model.graph.output}
    element = ELEMENTS_BY_POINTS.get(shapes["points"][2].dim_value if "points" in shapes else 0, "box")
    return described(path, model, {entry.key: entry.value for entry in model.metadata_props}, element)


def _read_program(path: Path) -> Exported:
    program = Program(path)
    return described(path, program, program.description)
