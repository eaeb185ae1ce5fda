"""A trained detector, ready for images."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..datasets.images import fitted_size, resize
from ..datasets.tiles import merge_tiles, tile_windows
from ..models.weights import inference_model
from ..settings.config import Config
from ..settings.data import SMALLEST_TILE
from ..util.checkpoint import Checkpoint
from ..util.device import autocast, explaining_memory, pick_device, pick_dtype
from ..util.errors import UserError
from ..util.structures import ImageBatch, Instances, Size
from .drawing import class_colour, draw_objects
from .sources import Source, read_source, source_picture

T = TypeVar("T")
U = TypeVar("U")
BATCH_PIXELS = {"cpu": 1 << 20, "mps": 1 << 22, "cuda": 1 << 23}
MOST_IMAGES_AT_ONCE = 16


@dataclass(frozen=True)
class Detections:
    """What was found in one image, best first."""

    boxes: Tensor  # [n, 4], xyxy in the original, upright image's pixels
    scores: Tensor  # [n]
    labels: Tensor  # [n], the dataset's own class ids
    names: list[str]
    size: Size  # The image's height and width.
    source: Source = field(repr=False)
    points: Tensor | None = None  # [n, P, 2], x and y in the same pixels: a point, or a quadrilateral's corners

    def __len__(self) -> int:
        return len(self.names)

    def draw(self) -> Image.Image:
        """A copy of the image with the detections on it."""
        captions = [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores.tolist(), strict=True)]
        colours = [class_colour(label) for label in self.labels.tolist()]
        points = None if self.points is None else self.points.tolist()
        return draw_objects(source_picture(self.source), self.boxes.tolist(), captions, colours, points)

    def to_list(self) -> list[dict[str, Any]]:
        """Plain values, ready for JSON."""
        rows = zip(self.boxes.tolist(), self.scores.tolist(), self.labels.tolist(), self.names, strict=True)
        entries = [
            {"name": name, "label": label, "score": round(score, 5), "box": [round(value, 2) for value in box]}
            for box, score, label, name in rows
        ]
        if self.points is None:
            return entries
        points = self.points.double().round(decimals=2).tolist()
        return [entry | {"points": each} for entry, each in zip(entries, points, strict=True)]


@dataclass(frozen=True)
class Prepared:
    """An image as the model will see it."""

    source: Source
    size: Size
    windows: np.ndarray  # [tiles, 4], xyxy. One, unless the image is tiled.
    tiles: list[Tensor]  # [h, w, 3] bytes


class Predictor:
    """Made by `wbdetr.load` and `wbdetr.train`."""

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self.config, self.device = config, pick_device(config.device)
        self.dtype = pick_dtype(config.precision, self.device)
        self.model = inference_model(config, checkpoint, self.device, self.dtype)
        self.checkpoint = replace(checkpoint, training=None)
        self.classes, self.metrics = checkpoint.classes, checkpoint.metrics
        self.threshold = checkpoint.threshold
        self.run_folder: Path | None = None  # Set by `wbdetr.train`.
        self._ids = torch.tensor([category.id for category in self.classes])

    @overload
    def predict(self, images: Source, threshold: float | None = None, tile: int | None = None) -> Detections: ...

    @overload
    def predict(
        self, images: list[Any], threshold: float | None = None, tile: int | None = None
    ) -> list[Detections]: ...

    def predict(self, images: Any, threshold: float | None = None, tile: int | None = None) -> Any:
        """Finds the objects in an image, or in each of a list.

        An array or tensor is RGB, from 0 to 255 or, as floats, from 0 to 1; with four dimensions it is a list.
        `threshold` defaults to the score that gave the best F1 on validation. `tile` is the side of the tiles for a
        large image: 0 for none, True for the model's input size, and by default as in training.
        """
        if getattr(images, "ndim", None) == 4 or (isinstance(images, Iterable) and not _is_one_image(images)):
            return list(self.stream(images, threshold, tile))
        return self._detect([self.prepare(images, tile)], threshold)[0]

    def stream(
        self,
        images: Iterable[Source],
        threshold: float | None = None,
        tile: int | None = None,
        on_error: Callable[[UserError], None] | None = None,
    ) -> Iterator[Detections]:
        """As `predict`, in order and with flat memory. Unreadable images go to `on_error`, if it is given."""
        tile = self._tile(tile)

        def prepare(source: Source) -> Prepared | UserError:
            try:
                return self.prepare(source, tile)
            except UserError as error:
                return error

        waiting: list[Prepared] = []
        held_pixels = 0
        for item in ahead(prepare, images):
            if isinstance(item, UserError):
                if on_error is None:
                    raise item
                on_error(item)
                continue
            waiting.append(item)
            held_pixels += sum(each.numel() // 3 for each in item.tiles)
            if len(waiting) == MOST_IMAGES_AT_ONCE or held_pixels >= BATCH_PIXELS[self.device.type]:
                yield from self._detect(waiting, threshold)
                waiting, held_pixels = [], 0
        yield from self._detect(waiting, threshold)

    def export(self, path: str | Path) -> Path:
        """Writes an .onnx model, or the weights alone as .safetensors."""
        from .export.onnx import export

        return export(self.checkpoint, self.config, Path(path))

    def prepare(self, source: Source, tile: int | None = None) -> Prepared:
        tile = self._tile(tile)

        def input_size(size: Size) -> Size:
            height, width = (min(side, tile or side) for side in size)
            return fitted_size((height, width), self.config.image_size or 0, self.config.max_size or 0)

        def scale_for(size: Size) -> float:
            return max(fitted / min(side, tile or side) for fitted, side in zip(input_size(size), size, strict=True))

        pixels, size = read_source(source, scale_for)
        windows = tile_windows(size, tile or max(size))
        crops = (windows * np.tile(np.divide(pixels.shape[1::-1], size[::-1]), 2)).round().astype(int)
        return Prepared(
            source, size, windows, [resize(pixels[y1:y2, x1:x2], input_size(size)) for x1, y1, x2, y2 in crops]
        )

    @torch.inference_mode()
    def run(self, tiles: list[Tensor]) -> Any:
        """The model's raw output for prepared pixels."""
        with explaining_memory(), autocast(self.device, self.dtype):
            return self.model(ImageBatch.of(tiles).to(self.device))

    def _tile(self, tile: int | None) -> int:
        if tile is True:
            return self.config.tile or self.config.image_size or 0
        if tile and tile < SMALLEST_TILE:
            raise UserError(f"tile is a size in pixels, and must be at least {SMALLEST_TILE}, not {tile}.")
        return self.config.tile if tile is None else int(tile)

    def _detect(self, items: list[Prepared], threshold: float | None) -> list[Detections]:
        threshold = self.threshold if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise UserError(f"threshold must be between 0 and 1, not {threshold}.")
        tiles = [tile for item in items for tile in item.tiles]
        sizes = [(y2 - y1, x2 - x1) for item in items for x1, y1, x2, y2 in item.windows.tolist()]
        by_shape = defaultdict(list)  # Only like shapes share a batch, so nothing is padded.
        for number, tile in enumerate(tiles):
            by_shape[tile.shape].append(number)
        found: dict[int, Instances] = {}
        for (height, width, _), numbers in by_shape.items():
            at_once = max(1, BATCH_PIXELS[self.device.type] // (height * width))
            for batch in (numbers[start : start + at_once] for start in range(0, len(numbers), at_once)):
                raw = self.run([tiles[number] for number in batch])
                found.update(zip(batch, self.model.decode(raw, [sizes[number] for number in batch]), strict=True))
        in_order = (found[number] for number in range(len(tiles)))
        return [self._present(item, list(islice(in_order, len(item.tiles))), threshold) for item in items]

    def _present(self, item: Prepared, found: list[Instances], threshold: float) -> Detections:
        merged = found[0] if len(found) == 1 else merge_tiles(found, item.windows)
        assert merged.scores is not None
        keep = merged.scores >= threshold
        kept, scores = merged[keep], merged.scores[keep]
        names = [self.classes[label].name for label in kept.labels.tolist()]
        return Detections(kept.boxes, scores, self._ids[kept.labels], names, item.size, item.source, kept.points)


def _is_one_image(value: object) -> bool:
    return isinstance(value, str | bytes | np.ndarray | Tensor)


def ahead(work: Callable[[T], U], items: Iterable[T], depth: int = 4) -> Iterator[U]:
    """Like `map`, with threads working a few items ahead."""
    items = iter(items)
    with ThreadPoolExecutor(2) as pool:
        pending = deque(pool.submit(work, item) for item in islice(items, depth))
        while pending:
            pending.extend(pool.submit(work, item) for item in islice(items, 1))
            yield pending.popleft().result()
