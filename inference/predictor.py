"""A trained detector, ready for images."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..datasets.images import resize
from ..datasets.tiles import merge_tiles, tile_windows
from ..settings.config import Config
from ..settings.data import SMALLEST_TILE
from ..util.checkpoint import Checkpoint
from ..util.errors import UserError
from ..util.structures import Instances, Size
from .detections import Detections
from .network import BATCH_PIXELS, Network, TorchNetwork
from .sources import Original, Source, take
from .thresholds import ClassChoice, Threshold, chosen_labels, least_scores

T = TypeVar("T")
U = TypeVar("U")
MOST_IMAGES_AT_ONCE = 16


@dataclass(frozen=True)
class Prepared:
    """An image as the network will see it."""

    original: Original
    size: Size
    tiles: list[Tensor]  # [h, w, 3] bytes. One, unless the image is tiled.
    tile_size: Size  # In the original's pixels.
    windows: np.ndarray | None = None  # [tiles, 4], xyxy, if there are several


class Predictor:
    """Made by `wbdetr.load` and `wbdetr.train`. Without a `network`, it runs the checkpoint's model in PyTorch."""

    def __init__(self, checkpoint: Checkpoint, config: Config, network: Network | None = None) -> None:
        self.config, self.checkpoint = config, replace(checkpoint, training=None)
        self.classes, self.metrics = checkpoint.classes, checkpoint.metrics
        self.names = dict(self.classes)  # By the dataset's own ids.
        self.threshold = checkpoint.threshold
        self.run_folder: Path | None = None  # Set by `wbdetr.train`.
        self._ids = np.array([category.id for category in self.classes])
        # The classes that training chose are all that the model has.
        self._wanted = config.classes if config.classes not in ("", checkpoint.config.get("classes")) else None
        chosen_labels(self._wanted or [], self.classes)
        self.network = network or TorchNetwork(checkpoint, config)
        self.device = self.network.device

    @property
    def model(self) -> Any:
        """The `torch.nn.Module`, or None for an exported file."""
        return getattr(self.network, "model", None)

    def predict(
        self,
        images: Any,
        threshold: Threshold | None = None,
        tile: int | None = None,
        classes: ClassChoice | None = None,
    ) -> Any:
        """Finds the objects in an image, or in each of a list.

        An array or tensor is RGB, from 0 to 255 or, as floats, from 0 to 1; with four dimensions it is a list.
        `threshold` is one score or a dict of them by class, and defaults to the score that gave the best F1 on
        validation. `tile` is the side of the tiles for a large image: 0 for none, True for the model's input size, and
        by default as in training. `classes` keeps only those with these names or ids.
        """
        if getattr(images, "ndim", None) == 4 or (isinstance(images, Iterable) and not _is_one_image(images)):
            return list(self.stream(images, threshold, tile, classes=classes))
        least = self.least_scores(threshold, classes)
        return self._detect([self.prepare(take(images), tile)], least)[0]

    __call__ = predict

    def stream(
        self,
        images: Iterable[Source],
        threshold: Threshold | None = None,
        tile: int | None = None,
        on_error: Callable[[UserError], None] | None = None,
        classes: ClassChoice | None = None,
    ) -> Iterator[Detections]:
        """As `predict`, in order and with flat memory. Unreadable images go to `on_error`, if it is given."""
        tile, least = self.tile_side(tile), self.least_scores(threshold, classes)

        def prepare(original: Original) -> Prepared | UserError:
            try:
                return self.prepare(original, tile)
            except UserError as error:
                return error

        waiting: list[Prepared] = []
        held_pixels = 0
        for item in ahead(prepare, map(take, images)):
            if isinstance(item, UserError):
                if on_error is None:
                    raise item
                on_error(item)
                continue
            waiting.append(item)
            held_pixels += sum(each.numel() // 3 for each in item.tiles)
            if len(waiting) == MOST_IMAGES_AT_ONCE or held_pixels >= BATCH_PIXELS[self.device.type]:
                yield from self._detect(waiting, least)
                waiting, held_pixels = [], 0
        yield from self._detect(waiting, least)

    def export(self, path: str | Path) -> Path:
        """Writes an .onnx model, or the weights alone as .safetensors."""
        from .export.onnx import export

        return export(self.checkpoint, self.config, Path(path))

    def least_scores(self, threshold: Threshold | None = None, classes: ClassChoice | None = None) -> np.ndarray:
        """[classes], the score from which each is kept."""
        thresholds = (self.checkpoint.threshold, self.threshold, threshold)
        return least_scores(self.classes, thresholds, self._wanted if classes is None else classes)

    def tile_side(self, tile: int | None) -> int:
        if tile is True:
            return self.config.tile or self.config.image_size or 0
        if tile and tile < SMALLEST_TILE:
            raise UserError(f"tile is a size in pixels, and must be at least {SMALLEST_TILE}, not {tile}.")
        return self.config.tile if tile is None else int(tile)

    def prepare(self, image: Original | Source, tile: int | None = None) -> Prepared:
        original, side = image if isinstance(image, Original) else take(image), self.tile_side(tile)

        def tile_size(size: Size) -> Size:
            return (min(size[0], side), min(size[1], side)) if side else size

        def scale_for(size: Size) -> float:
            return max(np.divide(self.network.input_size(tile_size(size)), tile_size(size)))

        pixels, size = original.read(scale_for)
        input_size = self.network.input_size(tile_size(size))
        if tile_size(size) == size:
            return Prepared(original, size, [resize(pixels, input_size)], size)
        windows = tile_windows(size, side)
        crops = (windows * np.tile(np.divide(pixels.shape[1::-1], size[::-1]), 2)).round().astype(int)
        tiles = [resize(pixels[y1:y2, x1:x2], input_size) for x1, y1, x2, y2 in crops]
        return Prepared(original, size, tiles, tile_size(size), windows)

    def _detect(self, items: list[Prepared], least: np.ndarray) -> list[Detections]:
        tiles = [tile for item in items for tile in item.tiles]
        sizes = [item.tile_size for item in items for _ in item.tiles]
        by_shape = defaultdict(list)  # Only like shapes share a batch, so nothing is padded.
        for number, tile in enumerate(tiles):
            by_shape[tile.shape].append(number)
        found: dict[int, Instances] = {}
        for (height, width, _), numbers in by_shape.items():
            at_once = self.network.batch_size((height, width))
            for batch in (numbers[start : start + at_once] for start in range(0, len(numbers), at_once)):
                results = self.network.detect([tiles[number] for number in batch], [sizes[number] for number in batch])
                found.update(zip(batch, results, strict=True))
        in_order = (found[number] for number in range(len(tiles)))
        return [self._present(item, list(islice(in_order, len(item.tiles))), least) for item in items]

    def _present(self, item: Prepared, tiles: list[Instances], least: np.ndarray) -> Detections:
        """In numpy, whose calls on small arrays cost a fraction of torch's."""
        found = tiles[0] if item.windows is None else merge_tiles(tiles, item.windows)
        assert found.scores is not None
        labels = found.labels.numpy()
        keep = found.scores.numpy() >= least[labels]

        def kept(column: Tensor) -> Tensor:
            return torch.from_numpy(column.numpy()[keep])

        ids = torch.from_numpy(self._ids[labels[keep]])
        names = [self.classes[label].name for label in labels[keep].tolist()]
        points = None if found.points is None else kept(found.points)
        return Detections(kept(found.boxes), kept(found.scores), ids, names, item.size, item.original, points)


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
