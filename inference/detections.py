"""What a predictor gives back for one image."""

import io
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..util.errors import import_extra, some
from ..util.structures import Size
from .drawing import distinct_colours, draw_labelled
from .lettering import legible
from .sources import Original

ROWS_PRINTED = 5
NOTEBOOK_SIDE = 1280


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The objects in one image, best first. Indexing, slicing, masking and iterating all give `Detections` again."""

    boxes: Tensor  # [n, 4], xyxy in the original, upright image's pixels
    scores: Tensor  # [n]
    labels: Tensor  # [n], the dataset's own class ids
    names: list[str]
    size: Size  # The image's height and width.
    original: Original
    points: Tensor | None = None  # [n, P, 2], x and y in the same pixels: a point, or a quadrilateral's corners
    track_ids: Tensor | None = None  # [n], the same for one object in every frame; -1 until it is followed

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, which: Any) -> Self:
        """Takes an index, a slice, a mask, a list of indices, or a class's name."""
        if isinstance(which, bool):  # As from `found[found.names == "cat"]`, which compares a whole list.
            raise TypeError('A mask needs a value for each detection. To keep one class, index by its name: ["cat"].')
        if isinstance(which, str):
            which = [name.casefold() == which.casefold() for name in self.names]
        rows = np.atleast_1d(np.arange(len(self))[which.cpu().numpy() if isinstance(which, Tensor) else which]).tolist()
        columns: dict[str, Any] = {name: x[rows] for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, names=[self.names[row] for row in rows], **columns)

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    @property
    def name(self) -> str:
        """Like `score`, `label`, `box` and `track_id`, a plain value of a single detection."""
        return self._single().names[0]

    @property
    def score(self) -> float:
        return float(self._single().scores)

    @property
    def label(self) -> int:
        return int(self._single().labels)

    @property
    def box(self) -> list[float]:
        return self._single().boxes[0].tolist()

    @property
    def track_id(self) -> int | None:
        return self._single()._track_ids()[0]

    @property
    def source(self) -> str | None:
        """The file, camera or stream that the image came from."""
        return self.original.source

    @property
    def page(self) -> int | None:
        """The image's place in a file of several, from 0."""
        return self.original.page

    @property
    def frame(self) -> int | None:
        """The image's place in its video, from 0."""
        return self.original.frame

    @property
    def seconds(self) -> float | None:
        return self.original.seconds

    def counts(self) -> Counter[str]:
        """How many there are of each class, the commonest first."""
        return Counter(dict(Counter(self.names).most_common()))

    def crops(self, margin: float = 0.0) -> list[Image.Image]:
        """Each object, cut from the full-size image. `margin` adds this share of the box's size on every side."""
        picture, crops = self.original.picture(), []
        for x1, y1, x2, y2 in self.boxes.tolist():
            left, right = _whole_pixels(x1, x2, margin, picture.width)
            top, bottom = _whole_pixels(y1, y2, margin, picture.height)
            crops.append(picture.crop((left, top, right, bottom)))
        return crops

    def draw(self, captions: bool = True, keep_size: bool | None = None) -> Image.Image:
        """A copy of the image with the detections on it.

        A small image is enlarged, and gets a legend below it if some captions have no room. With `keep_size`, the
        default for a video's frames, the copy has the image's own size.
        """
        labels = self.labels.tolist()
        return draw_labelled(
            self.original.picture(),
            self.boxes.tolist(),
            [legible(name, label) for name, label in zip(self.names, labels, strict=True)],
            distinct_colours(labels),
            None if self.points is None else self.points.tolist(),
            notes=[f"{score:.2f}" for score in self.scores.tolist()],
            captions=captions,
            tags=["" if number is None else f"#{number}" for number in self._track_ids()],
            keep_size=self.frame is not None if keep_size is None else keep_size,
        )

    def to_list(self) -> list[dict[str, Any]]:
        """Plain values, ready for JSON."""
        columns: dict[str, list[Any]] = {
            "name": self.names,
            "label": self.labels.tolist(),
            "score": [round(score, 5) for score in self.scores.tolist()],
            "box": [[round(value, 2) for value in box] for box in self.boxes.tolist()],
        }
        if self.points is not None:
            columns["points"] = self.points.double().round(decimals=2).tolist()
        if self.track_ids is not None:
            columns["track_id"] = self._track_ids()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def to_dict(self) -> dict[str, Any]:
        """The image's entry in predictions.json."""
        entry = {"file": self.source, "page": self.page, "frame": self.frame, "seconds": self.seconds}
        entry |= {"width": self.size[1], "height": self.size[0]}
        return {name: value for name, value in entry.items() if value is not None} | {"detections": self.to_list()}

    def to_table(self) -> dict[str, list[Any]]:
        """Flat columns with a row for each object, as pandas and polars take them."""
        table = {"name": list(self.names), "label": self.labels.tolist(), "score": self.scores.tolist()}
        table |= zip(("x1", "y1", "x2", "y2"), self.boxes.T.tolist(), strict=True)
        for number, (x, y) in enumerate([] if self.points is None else self.points.permute(1, 2, 0).tolist(), 1):
            table |= {f"point{number}_x": x, f"point{number}_y": y}
        return table if self.track_ids is None else table | {"track_id": self._track_ids()}

    def to_pandas(self) -> Any:
        return import_extra("pandas", "pandas").DataFrame(self.to_table())

    def to_supervision(self) -> Any:
        """As `supervision.Detections`, for its zones, line counters and annotators."""
        return import_extra("supervision", "track").Detections(
            xyxy=self.boxes.numpy().copy(),
            confidence=self.scores.numpy().copy(),
            class_id=self.labels.numpy().copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.numpy().copy(),
            data={"class_name": np.array(self.names, dtype=str)}
            | ({} if self.points is None else {"points": self.points.numpy().copy()}),
        )

    def __repr__(self) -> str:
        counts = some([f"{count} {name}" for name, count in self.counts().items()]) or "nothing"
        lines = [f"Detections in {self.original} ({self.size[1]}×{self.size[0]}): {counts}"]
        for each in self[:ROWS_PRINTED]:
            track = "" if each.track_id is None else f" #{each.track_id}"
            lines.append(f"  {each.score:.2f}  {[round(value) for value in each.box]}  {each.name}{track}")
        if len(self) > ROWS_PRINTED:
            lines.append(f"  and {len(self) - ROWS_PRINTED:,} more")
        return "\n".join(lines)

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        picture, file = self.draw(), io.BytesIO()
        picture.thumbnail((NOTEBOOK_SIDE, NOTEBOOK_SIDE))
        picture.save(file, "PNG", compress_level=1)
        return file.getvalue()

    def _single(self) -> Self:
        if len(self) != 1:
            raise AttributeError(
                f"There are {len(self)} detections. Index one, or read names, scores, labels or boxes."
            )
        return self

    def _track_ids(self) -> list[int | None]:
        ids = torch.full((len(self),), -1) if self.track_ids is None else self.track_ids
        return [number if number >= 0 else None for number in ids.tolist()]


def _whole_pixels(low: float, high: float, margin: float, side: int) -> tuple[int, int]:
    """The pixels that a span touches, inside the image and at least one."""
    extra = margin * (high - low)
    first = min(max(0, math.floor(low - extra)), side - 1)
    return first, max(first + 1, min(side, math.ceil(high + extra)))
