"""The checkpoint format: tensors and plain values only, so that opening one can never run code."""

import argparse
import io
import json
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .errors import UserError
from .files import replacing
from .legacy_pth import read_legacy
from .structures import Category

FORMAT = "wbdetr"
FORMAT_VERSION = 3
DETECTOR = "detector"
UNVALIDATED_THRESHOLD = 0.7
LAST, BEST = "checkpoint.pth", "best.pth"


class ForeignCheckpoint(UserError):
    """A file that opens, but that another program wrote."""

    def __init__(self, path: Path, contents: Any) -> None:
        super().__init__(f"{path} is not a WB-DETR checkpoint.")
        self.contents = contents


@dataclass(frozen=True)
class Checkpoint:
    model: dict[str, Tensor]
    config: dict[str, Any]
    classes: list[Category]
    chosen: list[str] = field(default_factory=list)  # The settings that were worked out from the data.
    metrics: dict[str, Any] = field(default_factory=dict)  # Of the latest evaluation.
    training: dict[str, Any] | None = None  # What resuming needs. See `Trainer.save`.
    kind: str = DETECTOR
    split: dict[str, list[str]] | None = None  # Which images the automatic split put where. Formats 1 and 2 lack it.

    @property
    def threshold(self) -> float:
        """The score that gave the best F1 on validation."""
        return self.metrics.get("threshold") or UNVALIDATED_THRESHOLD


def locate(source: str | Path, prefer: str = BEST) -> Path:
    """A checkpoint's path. A run's folder stands for its preferred checkpoint, or else the other."""
    path = Path(source).expanduser()
    return next((path / name for name in (prefer, LAST, BEST) if (path / name).is_file()), path)


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Writes atomically. A name ending in .safetensors gets the weights and their description only."""
    contents = {"format": FORMAT, "format_version": FORMAT_VERSION, **vars(checkpoint)}
    contents["classes"] = [list(category) for category in checkpoint.classes]
    with replacing(path) as file:
        if path.suffix == ".safetensors":
            weights = {name: tensor.contiguous() for name, tensor in checkpoint.model.items()}
            description = {name: value for name, value in contents.items() if name not in ("model", "training")}
            file.write(safetensors.torch.save(weights, {FORMAT: json.dumps(description)}))
        else:
            # Through memory, because torch.save hides why a write failed.
            torch.save(contents, buffer := io.BytesIO())
            file.write(buffer.getbuffer())


def load_checkpoint(path: Path, kind: str = DETECTOR) -> Checkpoint:
    """Opens a checkpoint that holds this kind of model, in any released format."""
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}.")
    if path.suffix.lower() in (".onnx", ".pt2"):
        raise UserError(f"{path} is an exported graph, which can only predict and be scored. Give its checkpoint.")
    try:
        contents = _read_safetensors(path) if path.suffix == ".safetensors" else _read_torch(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception:  # Unpickling foreign bytes can raise nearly anything.
        raise UserError(
            f"{path} cannot be opened: it is cut short, damaged, or not a WB-DETR checkpoint "
            "(files that hold more than tensors and plain values are never opened)."
        ) from None
    if not isinstance(contents, dict) or contents.pop("format", None) != FORMAT:
        raise ForeignCheckpoint(path, contents)
    if (version := contents.pop("format_version")) > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, newer than this release's {FORMAT_VERSION}. Upgrade wbdetr.")
    if version == 1:  # It knew one kind of model.
        contents |= {"kind": DETECTOR, "config": {"model": "detr", "element": "box", **contents["config"]}}
    if contents["kind"] != kind:
        raise UserError(f"{path} holds a {contents['kind']}, and this needs a {kind}.")
    return Checkpoint(**contents | {"classes": [Category(*pair) for pair in contents["classes"]]})


def _read_torch(path: Path) -> Any:
    """Tensors and plain values, in the zip or the legacy layout. DETR's checkpoints also hold their flags."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # zipfile.is_zipfile would deny it of one that is cut short.
    if not is_zip:
        return read_legacy(path)
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load would take damaged weights without a word.
            raise zipfile.BadZipFile
    path_names = ("pathlib.PosixPath", "pathlib._local.PosixPath")  # Python 3.13 writes the second.
    inert: list[Any] = [argparse.Namespace, *((PurePosixPath, name) for name in path_names)]
    with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(inert):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads((file.metadata() or {}).get(FORMAT, "{}"))
    return description | {"model": safetensors.torch.load_file(path)}
