"""A trained detector, ready for images."""

import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..datasets.images import resize
from ..datasets.tiles import merge_tiles, tile_windows
from ..settings.config import Config
from ..settings.data import SMALLEST_TILE
from ..util.checkpoint import Checkpoint
from ..util.errors import UserError, suggestion
from ..util.structures import Instances, Size
from .ahead import ahead
from .cameras import live_source
from .detections import Detections
from .inputs import as_user_error, is_collection, is_video, originals
from .network import Network, TorchNetwork
from .sources import Original, Source, take
from .thresholds import ClassChoice, Threshold, chosen_labels, least_scores
from .tracking import DOUBTFUL, Tracker, undiscounted

OnError = Callable[[UserError], None]
LOAD_SETTINGS = ("image_size", "max_size", "device", "precision")
MOST_IMAGES_AT_ONCE = 16


@dataclass(frozen=True)
class Prepared:
    """An image as the network will see it."""

    original: Original
    size: Size
    tiles: list[Tensor]  # [h, w, 3] bytes. One, unless the image is tiled.
    tile_size: Size  # In the original's pixels.
    windows: np.ndarray | None = None  # [tiles, 4], xyxy, if there are several

    @property
    def input_size(self) -> Size:
        return self.tiles[0].shape[0], self.tiles[0].shape[1]


class Predictor:
    """Made by `wbdetr.load` and `wbdetr.train`. Without a `network`, it runs the checkpoint's model in PyTorch."""

    def __init__(self, checkpoint: Checkpoint, config: Config, network: Network | None = None) -> None:
        self.config, self.checkpoint = config, replace(checkpoint, training=None)
        self.classes, self.metrics = checkpoint.classes, checkpoint.metrics
        self.names = dict(self.classes)  # By the dataset's own ids.
        self._threshold: Threshold | None = None
        self.run_folder: Path | None = None  # Set by `wbdetr.train`.
        self._ids = np.array([category.id for category in self.classes])
        # The classes that training chose are all that the model has.
        self._wanted = config.classes if config.classes not in ("", checkpoint.config.get("classes")) else None
        chosen_labels(self._wanted or [], self.classes)
        self.network = network or TorchNetwork(checkpoint, config)
        self.device = self.network.device

    @property
    def threshold(self) -> Any:
        """The least score that is kept: the best F1's on validation, unless you set a number or a dict by class."""
        return self.default_threshold() if self._threshold is None else self._threshold

    @threshold.setter
    def threshold(self, value: Threshold | None) -> None:
        least_scores(self.classes, [value], None)
        self._threshold = value

    @property
    def model(self) -> Any:
        """The `torch.nn.Module`, or None for an exported file."""
        return self.network.lend_model()

    def predict(
        self,
        images: Any = None,
        threshold: Threshold | None = None,
        tile: int | None = None,
        classes: ClassChoice | None = None,
        track: bool = False,
        **unknown: object,
    ) -> Any:
        """`Detections` for an image; a list of them for a list, a folder, a video or a file of several pages.

        An image is a path, a PIL image, or an RGB array or tensor. `threshold` is one score or a dict of them by class,
        and defaults to the score that gave the best F1 on validation. `tile` is the side of the tiles for a large
        image: 0 for none, True for the model's input size, and by default as in training. `classes` keeps only those
        with these names or ids. `track` gives each object an id that lasts from frame to frame.
        """
        _refuse(unknown)
        if isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3) and not track:  # Where latency counts.
            return self._detect([self.prepare(images, tile)], self.least_scores(threshold, classes))[0]
        for source in images if isinstance(images, list | tuple) else [images]:
            if camera := live_source(source):
                raise UserError(f"{camera.name} may never end, so its results make no list. Loop over stream(...).")
        results = self._results(originals(images, live=False), threshold, tile, classes, track, on_error=None)
        first = list(islice(results, 2))
        is_folder = isinstance(images, str | os.PathLike) and os.path.isdir(os.path.expanduser(images))
        if len(first) == 1 and not (is_folder or is_collection(images) or is_video(images)):
            return first[0]
        return [replace(found, original=found.original.lightened()) for found in chain(first, results)]

    __call__ = predict

    def stream(
        self,
        images: Any = None,
        threshold: Threshold | None = None,
        tile: int | None = None,
        on_error: OnError | None = None,
        classes: ClassChoice | None = None,
        track: bool = False,
        **unknown: object,
    ) -> Generator[Detections, None, None]:
        """As `predict`, one at a time and with flat memory; also for a camera's number or a stream's address.

        Those, and your own iterator, get each result before the next frame is read. A list, a folder or a video file is
        read ahead and batched. An input that fails goes to `on_error`, if it is given, and the rest are done.
        """
        _refuse(unknown)
        return self._results(originals(images, live=True), threshold, tile, classes, track, on_error)

    def export(self, path: str | Path, size: int | Size | None = None, overwrite: bool = False) -> Path:
        """Writes an .onnx model, a .pt2 program, or the weights alone as .safetensors. `size` fixes the input's."""
        from .export.writing import export

        return export(self.checkpoint, self.config, path, size, overwrite)

    def default_threshold(self, track: bool = False) -> float:
        """Each false alarm that lasts would count as an object, so tracking allows for DETR's overconfidence."""
        threshold, was_validated = self.checkpoint.threshold, bool(self.metrics.get("threshold"))
        if track and not was_validated and self.config.model == "detr":
            return undiscounted(threshold, self.config.get("eos_coef", 1.0))
        return threshold

    def least_scores(
        self, threshold: Threshold | None = None, classes: ClassChoice | None = None, track: bool = False
    ) -> np.ndarray:
        """[classes], the score from which each is kept."""
        thresholds = (self.default_threshold(track), self._threshold, threshold)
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

    def _results(
        self,
        pictures: Iterator[Original | UserError],
        threshold: Threshold | None,
        tile: int | None,
        classes: ClassChoice | None,
        track: bool,
        on_error: OnError | None,
    ) -> Generator[Detections, None, None]:
        """Checks its arguments now, and reads nothing until it is asked."""
        side, least = self.tile_side(tile), self.least_scores(threshold, classes, track)
        tracker = Tracker(dict(zip(self._ids.tolist(), least.tolist(), strict=True))) if track else None

        def results() -> Generator[Detections, None, None]:
            for batch in self._batches(pictures, side):
                for found in self._detect_or_fail(batch, DOUBTFUL * least if tracker else least):
                    if isinstance(found, Detections):
                        yield tracker.follow(found) if tracker else found
                    elif on_error:
                        on_error(found)
                    else:
                        raise found

        return results()

    def _batches(self, pictures: Iterator[Original | UserError], tile: int) -> Iterator[list[Prepared] | UserError]:
        def prepare(picture: Original | UserError) -> Prepared | UserError:
            try:
                return picture if isinstance(picture, UserError) else self.prepare(picture, tile)
            except Exception as error:
                return as_user_error(picture, error)

        waiting: list[Prepared] = []
        for item in ahead(prepare, pictures, is_live=lambda each: isinstance(each, UserError) or each.live):
            if isinstance(item, UserError):
                yield from (waiting, item)
                waiting = []
                continue
            waiting.append(item)
            is_full = sum(len(each.tiles) for each in waiting) >= self.network.batch_size(item.input_size)
            if is_full or item.original.live or len(waiting) == MOST_IMAGES_AT_ONCE:
                yield waiting
                waiting = []
        yield waiting

    def _detect_or_fail(self, batch: list[Prepared] | UserError, least: np.ndarray) -> Sequence[Detections | UserError]:
        if isinstance(batch, UserError):
            return [batch]
        try:
            return self._detect(batch, least)
        except Exception as error:
            if len(batch) == 1:
                return [as_user_error(batch[0].original, error)]
        return [found for item in batch for found in self._detect_or_fail([item], least)]  # To see which one it was.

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
        keep = (found.scores.numpy() >= least[labels]) & np.isfinite(found.boxes.numpy()).all(1)

        def kept(column: Tensor) -> Tensor:
            return torch.from_numpy(column.numpy()[keep])

        ids = torch.from_numpy(self._ids[labels[keep]])
        names = [self.classes[label].name for label in labels[keep].tolist()]
        points = None if found.points is None else kept(found.points)
        return Detections(kept(found.boxes), kept(found.scores), ids, names, item.size, item.original, points)


def _refuse(unknown: Mapping[str, object]) -> None:
    for name in unknown:
        hint = suggestion(name, ("images", "threshold", "tile", "classes", "track", *LOAD_SETTINGS))
        hint = " Did you mean images?" if name == "source" else hint
        if any(setting in hint for setting in LOAD_SETTINGS):
            hint += " That is a setting of wbdetr.load."
        raise UserError(f"A predictor takes no {name} here.{hint}")
