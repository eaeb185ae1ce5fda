"""Exports a checkpoint: to ONNX, checked in onnxruntime first, or to safetensors for sharing."""

import json
import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...datasets.images import resize
from ...models.accelerate import accelerate
from ...models.set_detector import SetDetector
from ...models.weights import restore_model
from ...settings.config import Config
from ...settings.data import Data
from ...settings.schema import names_in
from ...util.checkpoint import Checkpoint, save_checkpoint
from ...util.errors import UserError, import_extra
from ...util.files import replacing
from ...util.structures import Category, ImageBatch

TOLERANCE = 1e-3
TRACED_SHAPE = (2, 200, 264)
CHECKED_SHAPES = ((1, 256, 320), (3, 161, 97), (2, 96, 243))
OUTPUTS = ("boxes", "scores", "labels", "points")


class Exportable(nn.Module):
    """RGB bytes [B, H, W, 3] to boxes [B, n, 4] (xyxy, fractions of the image), scores and class ids [B, n].

    An element with points adds them, as fractions [B, n, P, 2].
    """

    ids: Tensor

    def __init__(self, model: SetDetector, classes: list[Category]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("ids", torch.tensor([category.id for category in classes]))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        sizes = torch.stack([torch.full((images.shape[0],), side) for side in images.shape[1:3]], dim=1)
        boxes, scores, labels, *points = self.model.detections(self.model(ImageBatch(images, sizes, padded=False)))
        return boxes, scores, self.ids[labels], *points


def export(checkpoint: Checkpoint, config: Config, path: Path) -> Path:
    if path.suffix == ".safetensors":
        # A file for sharing does not say where its data lay.
        settings = {name: value for name, value in config.stored().items() if name not in names_in(Data)}
        if config.reads("pretrained"):
            settings["pretrained"] = Path(settings["pretrained"]).name
        save_checkpoint(replace(checkpoint, config=settings), path)
    elif path.suffix == ".onnx":
        contents = _to_onnx(checkpoint, config)
        with replacing(path) as file:
            file.write(contents)
    else:
        raise UserError(f"Cannot export to {path}: the name must end in .onnx or .safetensors.")
    return path


def _to_onnx(checkpoint: Checkpoint, config: Config) -> bytes:
    runtime, _ = import_extra("onnxruntime", "onnx"), import_extra("onnxscript", "onnx")
    model = accelerate(restore_model(config, checkpoint))
    if not isinstance(model, SetDetector):
        raise UserError(f"ONNX export is for WB-DETR and DETR. Export {model.title} as .safetensors.")
    module = Exportable(model, checkpoint.classes).eval().requires_grad_(False)
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (_test_images(*TRACED_SHAPE),),
                input_names=["images"],
                output_names=OUTPUTS[: len(module(_test_images(*TRACED_SHAPE)))],
                dynamic_shapes=({0: "batch", 1: "height", 2: "width"},),
                verbose=False,
            )
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported.
    facts: dict[str, Any] = {"names": dict(checkpoint.classes), "threshold": checkpoint.threshold}
    facts |= {name: getattr(config, name) for name in ("image_size", "max_size", "tile")}
    program.model.metadata_props.update({name: json.dumps(value, ensure_ascii=False) for name, value in facts.items()})
    contents: bytes = program.model_proto.SerializeToString()

    session = runtime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    for shape in CHECKED_SHAPES:
        images = _test_images(*shape)
        error = disagreement(
            [output.numpy() for output in module(images)], session.run(None, {"images": images.numpy()})
        )
        if not error <= TOLERANCE:
            raise UserError(
                f"The ONNX model differs from PyTorch by {error:.2g} at shape {shape}, so it was not written."
            )
    return contents


def _test_images(batch: int, height: int, width: int) -> Tensor:
    """Blotches, which unlike noise give tokens that differ and scores that are not all tied."""
    coarse = torch.randint(256, (batch, 9, 9, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return torch.stack([resize(image, (height, width)) for image in coarse])


def disagreement(expected: list[np.ndarray], got: list[np.ndarray]) -> float:
    """How far the worst expected detection is from its nearest. Near ties may swap, or fall either side of the cut."""
    ours, theirs = (  # [B, n, 6 or more]
        np.dstack([each.reshape(*each.shape[:2], -1) for each in outputs]).astype(float) for outputs in (expected, got)
    )
    distances = np.abs(ours[:, :, None] - theirs[:, None]).max(-1).min(-1)
    safely_kept = ours[..., 4] > 1.001 * ours[:, -1:, 4]
    score_gap = np.abs(ours[..., 4] - theirs[..., 4]).max()
    # The median covers a model whose scores are all tied.
    return float(np.max([distances[safely_kept].max(initial=0), np.median(distances), score_gap]))
