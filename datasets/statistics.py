"""Chooses the settings that were left at `auto`, from the training data's statistics."""

import math
from typing import Any

import numpy as np
import torch

from ..settings.config import Config
from ..util.device import pick_device, pick_dtype
from ..util.errors import UserError
from .budget import Budget, cpu_speed, wanted_side
from .crops import CropPlan, interpolate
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
IMAGES_IN_CROPS, EPOCHS_IN_CROPS = 6000, (3, 100)  # And with the ViT in every step.
WORTH_THE_CACHE = 1.2  # A side this many times as long gains more than the steps that a cache would allow.
CACHE_SETTINGS = {"vit_views", "vit_cache_gb", "vit_aligned"}
MOSAIC_IN_CROPS = 0.25
ANCHORS, ANCHOR_ROUNDS = 5, 30

type Choice = tuple[dict[str, Any], float]  # What a run can afford, and the passes over its data that it then makes.


def fit_anchors(sides: np.ndarray) -> np.ndarray:
    """[ANCHORS, 2], from boxes' widths and heights [n, 2]: YOLOv2's k-means under IoU, started across the areas."""
    anchors = sides[np.argsort(sides.prod(1))[((np.arange(ANCHORS) + 0.5) * len(sides) / ANCHORS).astype(int)]]
    for _ in range(ANCHOR_ROUNDS):
        nearest = iou_table(*(np.pad(each, ((0, 0), (2, 0))) for each in (sides, anchors))).argmax(1)
        for anchor in np.unique(nearest):
            anchors[anchor] = sides[nearest == anchor].mean(0)
    return anchors


def _limits(config: Config, table: AnnotationTable, images: int, epoch_range: tuple[int, int]) -> tuple[float, float]:
    """The run's epochs and minutes, infinite where there is no limit. With neither, it shows about so many images."""
    if config.epochs is None and config.max_minutes is None:
        return int(np.clip(images / len(table), *epoch_range)), math.inf
    return config.epochs or math.inf, config.max_minutes or math.inf


def _core_minutes(config: Config, minutes: float) -> tuple[float, bool]:
    """What the minutes are worth on the core that `budget.py` knows, and whether the run is on a GPU."""
    device = pick_device(config.device)
    if device.type != "cpu":
        return minutes, True
    return minutes * cpu_speed(pick_dtype(config.precision, device) == torch.bfloat16, torch.get_num_threads()), False


def _without_vit(config: Config, table: AnnotationTable, median: float) -> Choice:
    epochs, minutes = _limits(config, table, IMAGES_TO_LEARN, EPOCH_RANGE)
    passes = min(epochs, minutes * IMAGES_A_MINUTE / len(table))
    side = np.clip(interpolate(passes, LONG_SIDE_BY_PASSES) * median, *MEDIAN_OBJECT_PIXELS) / median
    side = np.clip(np.minimum(side, MOST_ENLARGEMENT * np.median(table.sizes.max(1))), *LONG_SIDE_RANGE)
    return {"epochs": epochs, "image_size": config.max_size or 32 * round(side / 32), "crop": 0}, passes


def _with_vit(config: Config, table: AnnotationTable, median: float) -> Choice:
    """It is tuned if there is time. Frozen, its tokens are cached, unless that would cost too many pixels."""
    asks_for_cache = config.get("vit_views") is not None or CACHE_SETTINGS.intersection(config.typed)
    is_free = config.get("pretrained") and not asks_for_cache
    tuned = _crop_plan(config, table, tunes_vit=True)
    if config.get("vit_lr") or (is_free and config.is_auto("vit_lr") and tuned.tuning_pays()):
        return _on_crops(tuned)
    wanted, frozen = wanted_side(table, median), _crop_plan(config, table, tunes_vit=False)
    values, passes = _on_whole_images(config, table, wanted)
    gains = not values["vit_views"] or min(wanted, frozen.long_side) >= WORTH_THE_CACHE * values["image_size"]
    return _on_crops(frozen) if is_free and frozen.crop and gains and not frozen.on_gpu else (values, passes)


def _on_whole_images(config: Config, table: AnnotationTable, wanted: int) -> Choice:
    epochs, minutes = _limits(config, table, IMAGES_TO_ADAPT, EPOCHS_TO_ADAPT)
    minutes, on_gpu = _core_minutes(config, minutes)
    budget = Budget(table, epochs, minutes, config.get("vit_cache_gb"), on_gpu)
    image_size = config.image_size or config.max_size or budget.long_side(wanted)
    tokens = budget.tokens(image_size, config.max_size or image_size)
    if not budget.fits_in_memory(tokens, views := config.get("vit_views") or 0):
        raise UserError(f"--vit_views {views} needs more than --vit_cache_gb. Raise that, or give --vit_views auto.")
    values = {"epochs": epochs, "image_size": image_size, "crop": 0, "vit_lr": 0.0, "vit_views": budget.views(tokens)}
    return values, max(1.0, min(epochs, budget.passes(tokens)))


def _crop_plan(config: Config, table: AnnotationTable, tunes_vit: bool) -> CropPlan:
    epochs, minutes = _limits(config, table, IMAGES_IN_CROPS, EPOCHS_IN_CROPS)
    minutes, on_gpu = _core_minutes(config, minutes)
    long_side = config.image_size or config.max_size
    if config.image_size and config.max_size:
        long_side = min(config.max_size, round(config.image_size * np.median(table.sizes.max(1) / table.sizes.min(1))))
    plan = CropPlan(table, epochs, minutes, config.effective_batch, on_gpu, tunes_vit)
    return plan.sized(long_side, config.crop if config.reads("crop") else 0)


def _on_crops(plan: CropPlan) -> Choice:
    vit = {"vit_lr": plan.vit_rate()} if plan.tunes_vit else {"vit_lr": 0.0, "vit_views": 0}
    return {"epochs": plan.epochs, "image_size": plan.long_side, "crop": plan.crop, **vit}, plan.passes()


def choose_settings(config: Config, table: AnnotationTable) -> dict[str, Any]:
    """Values for the settings that are `auto` and that this run uses. The table must hold an object."""
    median, has_vit = float(np.median(table.relative_sides())), config.get("vit", "none") != "none"
    values, passes = (_with_vit if has_vit else _without_vit)(config, table, median)
    chosen = {name: value for name, value in values.items() if config.is_auto(name) and math.isfinite(value)}
    image_size = config.image_size or chosen["image_size"]
    if config.max_size is None:
        chosen["max_size"] = image_size
    if config.is_auto("vit_dropout"):
        chosen["vit_dropout"] = round(interpolate(passes, VIT_DROPOUT_BY_PASSES), 2)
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
        # A mosaic's cells would cut large objects to pieces, and in a crop they are smaller still.
        most = MOSAIC_IN_CROPS if chosen.get("crop", config.crop) else 1
        chosen["mosaic"] = round(float(np.interp(median, [0.15, 0.5], [most, 0])), 2)
    if config.is_auto("blend"):
        chosen["blend"] = round(interpolate(passes, VIT_BLEND_BY_PASSES if has_vit else BLEND_BY_PASSES), 2)
    if config.is_auto("calm_from"):
        chosen["calm_from"] = round(interpolate(passes, CALM_FROM_BY_PASSES), 2)
    return chosen
