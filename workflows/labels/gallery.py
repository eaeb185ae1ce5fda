"""The audit's page: each suspect as two crops, the labels beside the model's view."""

import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ...datasets.images import load_pixels
from ...datasets.scoring.evaluator import Found
from ...datasets.table import AnnotationTable
from ...inference.drawing import draw_objects
from ..report import page
from .suspects import Suspect

SHOWN = 240
CROP_SIDE = 188
MARGIN, MIN_SPAN = 1.7, 64  # A crop is this much larger than its boxes, and covers at least this many pixels.
LABEL, MODEL, OTHER_LABEL = (255, 215, 60), (70, 210, 255), (90, 220, 110)


def gallery(
    table: AnnotationTable, splits: Sequence[str], found: Found, suspects: Sequence[Suspect], judges: str
) -> str:
    kinds = ", ".join(f"{count:,} × {kind}" for kind, count in Counter(each.kind for each in suspects).most_common())
    shown = "" if len(suspects) <= SHOWN else f" This page has the first {SHOWN}, and suspects.csv all."
    parts = [
        page.note(f"{len(suspects):,} suspects in {len(table):,} images" + (f": {kinds}." if kinds else ".") + shown),
        page.note(f"{judges} Either side may be wrong: work down the list until the labels are mostly right."),
        page.legend([("the label (left)", LABEL), ("other labels", OTHER_LABEL), ("the model (right)", MODEL)]),
        page.grid(_figure(table, splits, found, each, rank) for rank, each in enumerate(suspects[:SHOWN], 1)),
    ]
    return page.page("Suspect labels", parts)


def _figure(table: AnnotationTable, splits: Sequence[str], found: Found, suspect: Suspect, rank: int) -> str:
    image, row, detection = suspect.image, suspect.row, suspect.detection
    label = table.boxes[row : row + 1] if row >= 0 else np.zeros((0, 4))
    model = found.boxes[detection : detection + 1] if detection >= 0 else np.zeros((0, 4))
    crop, origin, scale = _crop(table, image, np.concatenate([label, model]))

    def drawn(*groups: tuple[np.ndarray, tuple[int, int, int]]) -> Image.Image:
        boxes = [((box - np.tile(origin, 2)) * scale).tolist() for each, _ in groups for box in each]
        colours = [colour for each, colour in groups for _ in each]
        return draw_objects(crop.copy(), boxes, [""] * len(boxes), colours)

    others = table.boxes[[each for each in table.rows(image) if each != row]]
    says = table.classes[table.labels[row]].name if row >= 0 else "no box"
    sees = f"{table.classes[found.labels[detection]].name} {found.scores[detection]:.2f}" if len(model) else "nothing"
    title = f"{rank}. {suspect.kind.capitalize()}"
    place = f"{os.path.basename(table.paths[image])} ({splits[image]}), score {suspect.score:.2f}"
    pictures = [drawn((label, LABEL), (others, OTHER_LABEL)), drawn((model, MODEL))]
    return page.figure(title, pictures, place, labels=[f"Label: {says}", f"Model: {sees}"])


def _crop(table: AnnotationTable, image: int, boxes: np.ndarray) -> tuple[Image.Image, np.ndarray, float]:
    """A square around the boxes, or as much of one as the image has; its top left as x and y; and its scale."""
    extent, low, high = table.sizes[image, ::-1], boxes[:, :2].min(0), boxes[:, 2:].max(0)
    span = np.minimum(max(MARGIN * (high - low).max(), MIN_SPAN), extent)
    origin, scale = ((low + high - span) / 2).clip(0, extent - span), CROP_SIDE / span.max()
    picture = Image.fromarray(load_pixels(str(table.paths[image]), scale).numpy())
    decoded = np.tile(picture.size, 2)
    area = np.minimum(np.concatenate([origin, origin + span]) * decoded / np.tile(extent, 2), decoded)
    width, height = (span * scale).round().clip(min=1).astype(int).tolist()
    return picture.resize((width, height), Image.Resampling.BICUBIC, tuple(area)), origin, scale
