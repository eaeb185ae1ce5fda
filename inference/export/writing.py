"""Exports a checkpoint: as an ONNX model or a torch.export program, each checked first, or as safetensors to share."""

import io
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ...models.set_detector import SetDetector
from ...models.weights import restore_model
from ...settings.config import Config
from ...util.checkpoint import Checkpoint, save_checkpoint
from ...util.errors import UserError, import_extra
from ...util.files import replacing
from ...util.structures import Size
from .description import Exported, describe
from .graph import as_program, blotches, check, checked_shapes, prepared
from .program import DESCRIPTION, Program
from .runtimes import import_onnxruntime

SMALLEST_SIDE, LARGEST_SIDE = 8, 4096
LOCAL_SETTINGS = (*Config.PATHS, "mix_share", "vit_weights")


def export(
    checkpoint: Checkpoint,
    config: Config,
    path: str | Path,
    size: int | Sequence[int] | None = None,
    overwrite: bool = False,
) -> Path:
    """The name's ending picks the form. `size` is a side, or a height and a width, that the input is fixed to."""
    path = writable(path, overwrite)
    if path.suffix != ".safetensors":
        write(path, serialised(checkpoint, config, path.suffix, size), overwrite)
        return path
    _require_checkpoint(checkpoint)
    if size is not None:
        raise UserError("--size is for .onnx and .pt2. A .safetensors file takes images of any size.")
    # A file for sharing does not say where its data lay.
    settings = {name: value for name, value in config.stored().items() if name not in LOCAL_SETTINGS}
    if config.reads("pretrained"):
        settings["pretrained"] = Path(settings["pretrained"]).name
    save_checkpoint(replace(checkpoint, config=settings, split=None), path)
    return path


def writable(name: str | Path, overwrite: bool) -> Path:
    path = Path(name).expanduser()
    if path.suffix not in (".onnx", ".pt2", ".safetensors"):
        raise UserError(f"Cannot export to {path}: the name must end in .onnx, .pt2 or .safetensors.")
    if os.path.lexists(path) and not overwrite:
        raise UserError(f"{path} exists already. Choose another name, or add --overwrite (overwrite=True in Python).")
    return path


def write(path: Path, contents: bytes, overwrite: bool) -> None:
    with replacing(writable(path, overwrite)) as file:  # Asked again, because exporting takes a while.
        file.write(contents)


def serialised(checkpoint: Checkpoint, config: Config, suffix: str, size: int | Sequence[int] | None = None) -> bytes:
    """The contents of an .onnx or a .pt2 file that has been seen to agree with the plain model."""
    _require_checkpoint(checkpoint)
    fixed, model = _input_size(size), restore_model(config, checkpoint)
    if not isinstance(model, SetDetector):
        raise UserError(f"{suffix} export is for WB-DETR and DETR. Export {model.title} as .safetensors.")
    (plain, module), description = prepared(model, checkpoint.classes), describe(checkpoint, config, fixed)
    if suffix == ".onnx":
        import_onnxruntime()  # If either is missing, say so before the work.
        set_metadata = import_extra("onnx", "onnx").helper.set_model_props
        from .onnx import to_onnx

        set_metadata(graph := to_onnx(plain, module, fixed), description)
        return graph.SerializeToString()
    description["outputs"] = json.dumps(list(module(blotches(1, 64, 64))))
    contents = _to_pt2(as_program(module, fixed), description)
    check(Program(io.BytesIO(contents)), plain, checked_shapes(fixed))
    return contents


def _to_pt2(program: torch.export.ExportedProgram, description: dict[str, str]) -> bytes:
    if any(node.op == "get_attr" for node in program.graph.nodes):
        program = program.run_decompositions({})  # Inlines the subgraphs of `autocast` and `no_grad` blocks.
    program.example_inputs = None  # They would be pickled.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of the machine that exported.
    torch.export.save(program, buffer := io.BytesIO(), extra_files={DESCRIPTION: json.dumps(description)})
    return buffer.getvalue()


def _require_checkpoint(checkpoint: Checkpoint) -> None:
    if isinstance(checkpoint, Exported):
        raise UserError(f"{checkpoint.path} is an export already. Export from its checkpoint or .safetensors file.")


def _input_size(size: int | Sequence[int] | None) -> Size | None:
    if size is None:
        return None
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2) or not all(side in range(SMALLEST_SIDE, LARGEST_SIDE + 1) for side in sides):
        raise UserError(
            f"--size is a side, or a height and a width, from {SMALLEST_SIDE} to {LARGEST_SIDE}, not {size}."
        )
    return int(sides[0]), int(sides[-1])
