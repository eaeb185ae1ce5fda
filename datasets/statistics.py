"""Chooses the settings that were left at `auto`, from the training data's statistics."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..settings.config import Config
from ..util.device import pick_device
from ..util.errors import UserError
from .budget import Budget
from .geometry import iou_table
from .table import AnnotationTable

# A run that sees each image only a few times needs speed. One that would learn its images by heart can afford more
# pixels, and needs to be hindered for longer. These map the expected passes over the data to a setting.
LONG_SIDE_BY_PASSES = {25: 224, 110: 256, 220: 384}
BLEND_BY_PASSES = {110: 0, 220: 0.5}
VIT_BLEND_BY_PASSES, VIT_DROPOUT_BY_PASSES = {15: 0, 40: 0.3}, {15: 0, 40: 0.2}  # A pretrained model memorises sooner.
CALM_FROM_BY_PASSES = {25: 0.6, 110: 0.7, 220: 0.88}
IMAGES_A_MINUTE = 5000  # About what one core trains on. A constant, so that a command means the same on every machine.
MOST_ENLARGEMENT = 1.25
MEDIAN_OBJECT_PIXELS = (12, 64)  # The long side gives way to keep the median object's side in this range.
LONG_SIDE_RANGE = (160, 1024)
MOST_SPARE_QUERIES = 175  # Their attention to each other costs their number squared.
IMAGES_TO_LEARN = 60_000  # What `--epochs auto` shows the model, unless that would be too few epochs or too many.
EPOCH_RANGE = (30, 1000)
IMAGES_TO_ADAPT, EPOCHS_TO_ADAPT = 15_000, (10, 100)  # The same, from a pretrained start.
ANCHORS, ANCHOR_ROUNDS = 5, 30


def relative_sides(table: AnnotationTable) -> np.ndarray:
    """Each object's side (the root of its box's area) as a share of its image's long side."""
    sides = np.sqrt((table.boxes[:, 2:] - table.boxes[:, :2]).prod(1)) / table.sizes.max(1)[table.owners()]
    return sides[~table.crowd]


def fit_anchors(sides: np.ndarray) -> np.ndarray:
    """[ANCHORS, 2], from boxes' widths and heights [n, 2]: YOLOv2's k-means under IoU, started across the areas."""
    anchors = sides[np.argsort(sides.prod(1))[((np.arange(ANCHORS) + 0.5) * len(sides) / ANCHORS).astype(int)]]
    for _ in range(ANCHOR_ROUNDS):
        nearest = iou_table(*(np.pad(each, ((0, 0), (2, 0))) for each in (sides, anchors))).argmax(1)
        for anchor in np.unique(nearest):
            anchors[anchor] = sides[nearest == anchor].mean(0)
    return anchors


def choose_settings(config: Config, table: AnnotationTable) -> dict[str, Any]:
    """Values for the settings that are `auto` and that this run uses. The table must hold an object."""
    median = float(np.median(relative_sides(table)))
    chosen: dict[str, Any] = {}
    has_vit = config.get("vit", "none") != "none"
    if config.epochs is None and config.max_minutes is None:
        images, limits = (IMAGES_TO_ADAPT, EPOCHS_TO_ADAPT) if has_vit else (IMAGES_TO_LEARN, EPOCH_RANGE)
        chosen["epochs"] = int(np.clip(images / len(table), *limits))
    epochs = config.epochs or chosen.get("epochs", math.inf)
    passes = min(epochs, (config.max_minutes or math.inf) * IMAGES_A_MINUTE / len(table))

    def by_passes(values: Mapping[int, float]) -> float:
        return float(np.interp(np.log(passes), np.log(list(values)), list(values.values())))

    on_gpu = has_vit and pick_device(config.device).type != "cpu"
    budget = Budget(table, epochs, config.max_minutes or math.inf, config.get("vit_cache_gb", 0), on_gpu)
    if config.image_size is None and has_vit:
        chosen["image_size"] = config.max_size or budget.long_side(median)
    elif config.image_size is None:
        side = np.clip(by_passes(LONG_SIDE_BY_PASSES) * median, *MEDIAN_OBJECT_PIXELS) / median
        side = np.clip(np.minimum(side, MOST_ENLARGEMENT * np.median(table.sizes.max(1))), *LONG_SIDE_RANGE)
        chosen["image_size"] = config.max_size or 32 * round(side / 32)
    image_size = config.image_size or chosen["image_size"]
    if config.max_size is None:
        chosen["max_size"] = image_size
    if has_vit:
        tokens = budget.tokens(image_size, config.max_size or image_size)
        passes = max(1.0, min(epochs, budget.passes(tokens)))
    if config.is_auto("vit_dropout"):
        chosen["vit_dropout"] = round(by_passes(VIT_DROPOUT_BY_PASSES), 2)
    if config.reads("vit_views"):
        views = config.get("vit_views")
        if views is None:
            chosen["vit_views"] = budget.views(tokens)
        elif not budget.fits_in_memory(tokens, views):
            raise UserError(
                f"--vit_views {views} needs more than --vit_cache_gb. Raise that, or give --vit_views auto."
            )
    long_sides = np.minimum(image_size * table.sizes.max(1) / table.sizes.min(1), config.max_size or image_size)
    typical_side = max(4, round(median * float(np.median(long_sides))))
    if config.is_auto("anchor_size"):
        chosen["anchor_size"] = typical_side
    if config.is_auto("point_radius"):
        chosen["point_radius"] = typical_side / 2
    if config.is_auto("anchors"):
        sides = (table.boxes[:, 2:] - table.boxes[:, :2]) * (long_sides / table.sizes.max(1))[table.owners(), None]
        chosen["anchors"] = ",".join(f"{w:.0f}x{h:.0f}" for w, h in fit_anchors(sides[~table.crowd]).clip(min=1))
    if config.num_queries is None:
        # Room for the most crowded image, and for a usual one zoomed out with a few proposals on each object.
        needed = max(1.25 * table.counts().max(), min(5 * table.counts().mean(), MOST_SPARE_QUERIES))
        chosen["num_queries"] = 10 * math.ceil((needed + 25) / 10)
    if config.is_auto("mosaic"):
        # A mosaic's cells would cut large objects to pieces.
        chosen["mosaic"] = round(float(np.interp(median, [0.15, 0.5], [1, 0])), 2)
    if config.is_auto("blend"):
        chosen["blend"] = round(by_passes(VIT_BLEND_BY_PASSES if has_vit else BLEND_BY_PASSES), 2)
    if config.is_auto("calm_from"):
        chosen["calm_from"] = round(by_passes(CALM_FROM_BY_PASSES), 2)
    return chosen
