"""SAM, ready to turn boxes into masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...datasets.images import resize
from ...inference.sources import Source, read_source
from ...util.checkpoint import load_checkpoint, locate
from ...util.device import autocast, explaining_memory, pick_device, pick_dtype
from ...util.errors import UserError
from ...util.structures import ImageBatch, Size
from . import masks
from .masks import Rle
from .model import Prompts, Sam, load_sam
from .samples import input_size, scaled_boxes
from .settings import SAM_BASE, AdapterConfig


@dataclass(frozen=True)
class Embedded:
    """An image after the slow half of SAM. Any number of boxes can follow."""

    embedding: Tensor  # [1, D, h, w]
    size: Size  # The original's.


class Segmenter:
    def __init__(
        self, adapter: str | Path | None = None, base: str | None = None, device: str = "auto", precision: str = "auto"
    ) -> None:
        """`adapter` is a .safetensors file or a run's folder. `base` is by default the one that it records."""
        self.device = pick_device(device)
        self.dtype = pick_dtype(precision, self.device)
        saved = load_checkpoint(locate(adapter), AdapterConfig.KIND) if adapter else None
        self.description: dict[str, Any] = saved.config if saved else {"base": SAM_BASE, "rank": 0, "targets": ""}
        self.base: str = base or self.description["base"]
        sam = load_sam(self.base)
        with torch.random.fork_rng([]):
            self.model = Sam(sam, self.dtype, self.description["rank"], self.description["targets"])
        if saved:
            self.model.load_adapter(saved.model)
        self.model.to(self.device).eval()

    def predict(self, image: Source, boxes: Any, best_of_three: bool = False) -> np.ndarray:
        """Masks [n, h, w] at the image's own size, for xyxy boxes [n, 4] in its pixels."""
        embedded = self.embed(image)
        found = [masks.decode(rle) for rle in self.segment(embedded, boxes, best_of_three)]
        return np.array(found, dtype=bool).reshape(-1, *embedded.size)

    @torch.inference_mode()
    def embed(self, image: Source) -> Embedded:
        pixels, size = read_source(image, lambda size: self.model.side / max(size))
        images = ImageBatch.of([resize(pixels, input_size(size, self.model.side))])
        with explaining_memory(), autocast(self.device, self.dtype):
            return Embedded(self.model.embed(images.to(self.device)), size)

    @torch.inference_mode()
    def segment(self, image: Embedded, boxes: Any, best_of_three: bool = False) -> list[Rle]:
        """As `predict`, giving COCO's RLE."""
        if not len(boxes):
            return []
        size = input_size(image.size, self.model.side)
        corners = scaled_boxes(checked_boxes(boxes, image.size), image.size, size)
        prompts = Prompts(image.embedding, torch.tensor([size]), corners, torch.zeros(len(corners), dtype=torch.int64))
        with autocast(self.device, self.dtype):
            return self.model.decode(self.model(prompts.to(self.device), best_of_three), [image.size])[0]


def checked_boxes(boxes: Any, size: Size) -> Sequence[Sequence[float]]:
    """Clipped to the image."""
    values = np.atleast_2d(np.asarray(boxes, dtype=float))
    if values.shape[1:] != (4,):
        raise UserError(f"Boxes must be [n, 4], as x1, y1, x2, y2, and these are {list(values.shape)}.")
    for x1, y1, x2, y2 in values.tolist():
        if not (x1 <= x2 and y1 <= y2 and x1 <= size[1] and y1 <= size[0] and x2 >= 0 and y2 >= 0):
            raise UserError(
                f"The box {x1:g} {y1:g} {x2:g} {y2:g} is not on the {size[1]}x{size[0]} image. "
                "Give its top-left and then its bottom-right corner, in pixels."
            )
    return values.clip(0, [size[1], size[0]] * 2).tolist()
