"""An exported file as the network behind a predictor, and under `--eval`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...datasets.loading.augment import Placement, Plan
from ...datasets.loading.render import FILL, Renderer
from ...datasets.loading.samples import Sample
from ...datasets.table import AnnotationTable
from ...models.class_scores import QualityScores
from ...settings.config import Config
from ...util.console import Progress
from ...util.device import pick_dtype
from ...util.errors import UserError
from ...util.structures import Instances, Size
from ..network import Network
from .description import LOGITS, Exported
from .runtimes import ONNX_RUNTIMES, Session, installed_runtime, onnxruntime_session, openvino_session


class ExportedNetwork(Network):
    def __init__(self, exported: Exported, config: Config) -> None:
        super().__init__(config)
        self.exported, self._label_of = exported, {each.id: label for label, each in enumerate(exported.classes)}
        self.runtime: str = config.runtime
        if self.runtime == "auto":
            self.runtime = installed_runtime() if exported.is_onnx else "torch"
        self._refuse_what_cannot_change()
        self._session = self._start() if exported.is_onnx else exported.graph

    def input_size(self, size: Size) -> Size:
        """A fixed size is filled as far as the image's own proportions allow."""
        if (frame := self.exported.size) is None:
            return super().input_size(size)
        scale = min(frame[0] / size[0], frame[1] / size[1])
        return max(1, round(scale * size[0])), max(1, round(scale * size[1]))

    def batch_size(self, input_size: Size) -> int:
        return 1  # A batch gains nothing on a CPU.

    def detect(self, images: Sequence[Tensor], original_sizes: Sequence[Size]) -> list[Instances]:
        return [self._run(image, size)[0].best_classes() for image, size in zip(images, original_sizes, strict=True)]

    def detect_for_scoring(self, table: AnnotationTable) -> dict[Any, Instances]:
        """Every image's objects by its id, with the runner-up classes that a checkpoint's AP counts too."""
        predictions = {}
        with Progress("Evaluating") as progress:
            for sample in self.samples(table, range(len(table))):
                predictions[sample.id] = _with_runners_up(*self._run(sample.inputs, sample.size))
                progress.show(len(predictions) / len(table))
        return predictions

    def samples(self, table: AnnotationTable, images: Iterable[int]) -> Iterator[Sample]:
        """The table's images with these numbers, resized as in evaluation."""
        renderer = Renderer(table)
        for image in images:
            height, width = table.size(image)
            size = self.input_size((height, width))
            yield renderer.sample(Plan(size, [Placement(image, (0, 0, width, height), (0, 0, size[1], size[0]))]))

    def framed(self, image: Tensor) -> np.ndarray:
        """The graph's input for a resized image. In a fixed size, it lies at the top left, on grey."""
        if self.exported.size is None or self.exported.size == image.shape[:2]:
            return np.ascontiguousarray(image.numpy()[None])
        pixels = np.full((1, *self.exported.size, 3), FILL, dtype=np.uint8)
        pixels[0, : image.shape[0], : image.shape[1]] = image.numpy()
        return pixels

    def _run(self, image: Tensor, original: Size) -> tuple[Instances, np.ndarray | None]:
        """One image's objects, and their logits if the graph has them."""
        pixels = self.framed(image)
        frame, size = pixels.shape[1:3], image.shape[:2]
        row = {name: output[0] for name, output in self._session(pixels).items()}
        row["labels"] = np.array([self._label_of[number] for number in row["labels"].tolist()])
        if frame != size:
            row = _unframed(row, np.divide(frame, size, dtype=np.float32)[::-1])
        found = in_pixels(row, original)
        if self.exported.format_version == 1:
            found = replace(found, runner_up=_repeats(found))
        return found, row[LOGITS][row["scores"] > 0] if LOGITS in row else None

    def _start(self) -> Session:
        model = type(self.exported.graph)()
        model.CopyFrom(self.exported.graph)
        model.graph.output.extend(each for each in model.graph.value_info if each.name == LOGITS)
        try:
            if self.runtime == "onnxruntime":
                return onnxruntime_session(model.SerializeToString())
            names = [output.name for output in model.graph.output]
            return openvino_session(model.SerializeToString(), names, pick_dtype(self.config.precision, self.device))
        except UserError:
            raise
        except Exception as error:  # Neither has a base class for its errors.
            raise UserError(f"{self.runtime} cannot run {self.exported.path}: {str(error).strip()[:300]}") from None

    def _refuse_what_cannot_change(self) -> None:
        config, (path, size) = self.config, (self.exported.path, self.exported.size)
        if self.exported.is_onnx != (self.runtime in ONNX_RUNTIMES):
            raise UserError(f"--runtime {self.runtime} cannot run {path}.")
        if config.device not in ("auto", "cpu"):
            raise UserError(f"{path} runs on the CPU here. For --device {config.device}, give the checkpoint.")
        if config.compile:
            raise UserError(f"--compile is for a checkpoint, and {path} is an exported file.")
        if config.precision == "bf16" and self.runtime != "openvino":
            raise UserError(f"{self.runtime} runs {path} in fp32. --precision bf16 needs a checkpoint or OpenVINO.")
        if size and (config.image_size, config.max_size) != (min(size), max(size)):
            raise UserError(f"{path} was exported with --size {size[0]} {size[1]}, so its input size cannot change.")


def in_pixels(row: Mapping[str, np.ndarray], size: Size) -> Instances:
    """From one image's outputs to its pixels. In numpy, whose calls on small arrays cost a fraction of torch's."""
    scale, keep = np.array(size[::-1] * 2, dtype=np.float32), row["scores"] > 0
    columns = {"boxes": row["boxes"] * scale, "labels": row["labels"], "scores": row["scores"]}
    if "points" in row:
        columns["points"] = row["points"] * scale[:2]
    return Instances(**{name: torch.from_numpy(column[keep]) for name, column in columns.items()})


def _unframed(row: dict[str, np.ndarray], stretch: np.ndarray) -> dict[str, np.ndarray]:
    """From fractions of a frame to those of the image in its corner. What lies wholly on the padding scores 0."""
    boxes, points = row["boxes"] * np.tile(stretch, 2), {"points": row["points"] * stretch} if "points" in row else {}
    return row | points | {"boxes": np.minimum(boxes, 1), "scores": row["scores"] * (boxes[:, :2] <= 1).all(1)}


def _repeats(found: Instances) -> Tensor:
    """[n], true where the same place came in an earlier row: the same query under a less likely class."""
    places = found.boxes if found.points is None else torch.cat([found.boxes, found.points.flatten(1)], dim=1)
    repeated = torch.ones(len(found), dtype=torch.bool)
    repeated[np.unique(places.numpy(), axis=0, return_index=True)[1]] = False
    return repeated


def _with_runners_up(best: Instances, logits: np.ndarray | None) -> Instances:
    if logits is None or best.scores is None or not len(best):
        return best
    scores, labels, rows = (column[0] for column in QualityScores().runners_up(torch.from_numpy(logits)[None]))
    scores, labels = torch.cat([best.scores, scores]), torch.cat([best.labels, labels])
    both = best[torch.cat([torch.arange(len(best)), rows])]
    both = replace(both, scores=scores, labels=labels, runner_up=torch.arange(len(scores)) >= len(best))
    return both[scores.argsort(descending=True, stable=True)[: int((scores > 0).sum())]]
