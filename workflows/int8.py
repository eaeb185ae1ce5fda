"""`export --int8`: calibrates on the training images, and scores the validation images before and after."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..datasets.splits import Earlier, scored_table
from ..datasets.tiles import cut_into_tiles
from ..inference.export.description import Exported
from ..inference.export.network import ExportedNetwork
from ..inference.export.opening import in_memory
from ..inference.export.writing import writable, write
from ..models.build import build_element
from ..settings.config import Config
from ..settings.resolve import combine
from ..util.checkpoint import Checkpoint
from ..util.console import say
from ..util.errors import UserError
from .evaluate import score_checkpoint

CALIBRATION_IMAGES = 32
LARGEST_LOSS = 1.0  # points


def export_int8(
    checkpoint: Checkpoint, config: Config, name: str | Path, size: Sequence[int] | None, overwrite: bool
) -> Path:
    if (path := writable(name, overwrite)).suffix != ".onnx":
        raise UserError(f"--int8 is for .onnx files, not {path}.")
    exact = in_memory(checkpoint, config, size)
    from ..inference.export.int8 import large_products, quantised  # It needs the onnx extra.

    if not large_products(exact.graph):
        raise UserError("--int8 is for wide layers, such as those of `accurate`. This model would be no faster.")
    # The export stands in for the checkpoint, with the run's own data and split.
    data = {"coco_path": checkpoint.config.get("coco_path", ""), "images": checkpoint.config.get("images", "")}
    exact = replace(exact, config=exact.config | data, split=checkpoint.split)
    flags = {"coco_path": config.coco_path, "images": config.images, "plugin": config.plugin, "runtime": "onnxruntime"}

    def points(exported: Exported) -> tuple[str, float]:
        evaluator, result = score_checkpoint(exported, combine({}, flags, exact), torch.device("cpu"), torch.float32)
        return evaluator.headline, 100 * result.metrics[evaluator.headline]

    images = _calibration_images(exact, combine({}, flags | {"split": "train"}, exact))
    rounded = replace(exact, graph=quantised(exact.graph, images))
    (metric, before), (_, after) = points(exact), points(rounded)
    say(f"{metric} on the validation images: {before:.1f} in fp32, {after:.1f} in int8.")
    if not before - after <= LARGEST_LOSS:
        raise UserError(f"--int8 loses {before - after:.1f} points, so {path} was not written. Export without it.")
    write(path, rounded.graph.SerializeToString(), overwrite)
    return path


def _calibration_images(exported: Exported, config: Config) -> list[np.ndarray]:
    table = scored_table(config, build_element(config).keypoints, Earlier(exported.split, exported.config["coco_path"]))
    table, network = cut_into_tiles(table, config.tile), ExportedNetwork(exported, config)
    chosen = np.random.default_rng(0).permutation(len(table))[:CALIBRATION_IMAGES].tolist()
    return [network.framed(sample.inputs) for sample in network.samples(table, chosen)]
