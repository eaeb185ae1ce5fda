import math
from random import Random

import numpy as np
import pytest
import torch
from helpers import noise, tiny_config
from PIL import Image, ImageDraw
from torchvision.transforms.v2 import functional as reference

from wbdetr import Config
from wbdetr.datasets.formats.checking import check
from wbdetr.datasets.formats.draft import Draft
from wbdetr.datasets.images import resize
from wbdetr.datasets.loading.augment import Colour
from wbdetr.datasets.loading.batching import StepPlanner, evaluation_batches
from wbdetr.datasets.loading.cache import DecodedImages
from wbdetr.datasets.loading.detection import build_augment
from wbdetr.datasets.loading.render import Renderer, recolour
from wbdetr.datasets.statistics import choose_settings
from wbdetr.datasets.tiles import cut_into_tiles
from wbdetr.settings.resolve import read_settings
from wbdetr.util.structures import Category


def painted(folder, sizes, share=0.3):
    """Black images, each with a red, a green and a blue box that do not touch."""
    draft, random = Draft([Category(n, name) for n, name in enumerate(("red", "lime", "blue"))]), Random(0)
    for number, (height, width) in enumerate(sizes * 2):
        picture = Image.new("RGB", (width, height))
        image = draft.add_image(str(folder / f"{number}.jpg"), "train" if number < len(sizes) else "val")
        for label, category in enumerate(draft.classes):
            x, y = label * width // 3, random.randrange(height // 2)
            box = (x, y, x + round(share * width), y + round(share * height))
            ImageDraw.Draw(picture).rectangle((x, y, box[2] - 1, box[3] - 1), category.name)
            draft.add_object(image, label, box)
        picture.save(draft.paths[-1], quality=100, subsampling=0)
    return check(draft, "painted").split("train")


@pytest.mark.parametrize("augment", ["none", "detr", "mosaic"])
@pytest.mark.parametrize("how", ["decoded", "cached", "tiled"])
def test_boxes_stay_on_their_objects(tmp_path, augment, how):
    table = cut_into_tiles(painted(tmp_path, [(150, 210), (901, 603), (333, 333)]), 300 if how == "tiled" else 0)
    augmenter = build_augment(
        table, tiny_config(augment=augment, mosaic=0.7, image_size=128, max_size=200, jitter_chance=0)
    )
    renderer, checked = Renderer(table, DecodedImages(table, np.full(len(table), 0.7)) if how == "cached" else None), 0
    for seed in range(40):
        plan = augmenter(seed % len(table), Random(seed), seed / 40)
        pixels, found = renderer.render(plan)
        assert pixels.shape == (*plan.size, 3)
        lit = pixels.int() - pixels.int().median(dim=2, keepdim=True).values > 127
        for box, label in zip(found.boxes.round().int().tolist(), found.labels.tolist(), strict=True):
            x1, y1, x2, y2 = box
            assert lit[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1, label].all(), (seed, box)
            lit[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1, label] &= len(plan.placements) > 1
            checked += 1
        # Nothing shows outside the boxes, unless slivers were dropped on purpose.
        assert not lit.any() or plan.least_visible or how == "tiled", seed
    assert checked > 30


def test_detr_augmentation_has_detrs_sizes_and_colour_jitter(tmp_path):
    augmenter = build_augment(painted(tmp_path, [(480, 640)]), Config())
    plans = [augmenter(0, Random(seed), 0) for seed in range(1000)]
    placements = [plan.placements[0] for plan in plans]
    assert {min(plan.size) for plan in plans} == set(range(480, 801, 32))
    assert max(max(plan.size) for plan in plans) <= 1333
    for half in (lambda p: p.flip, lambda p: p.colour, lambda p: p.source == (0, 0, 640, 480)):
        assert 440 < sum(bool(half(placement)) for placement in placements) < 560


@pytest.mark.parametrize(
    ("colour", "adjust"),
    [
        (Colour(1.3, 1, 1, 0), lambda x: reference.adjust_brightness(x, 1.3)),
        (Colour(1, 0.7, 1, 0), lambda x: reference.adjust_contrast(x, 0.7)),
        (Colour(1, 1, 1.4, 0), lambda x: reference.adjust_saturation(x, 1.4)),
    ],
)
def test_colour_jitter_matches_torchvision(colour, adjust):
    pixels = noise(400, 400)
    expected = adjust(pixels.permute(2, 0, 1)).permute(1, 2, 0)
    assert (recolour(pixels, colour).int() - expected).abs().max() <= 2


def test_hue_turns_colours_and_leaves_grey():
    grey, red = recolour(torch.tensor([[[90, 90, 90], [160, 70, 70]]], dtype=torch.uint8), Colour(1, 1, 1, 0.5))[0]
    assert grey.tolist() == [90, 90, 90] and red[0] < red[1] == red[2]


@pytest.mark.parametrize("size", [(31, 47), (200, 333)])
def test_resizing_matches_pillow(size):
    pixels = noise(90, 120)
    expected = np.array(Image.fromarray(pixels.numpy()).resize(size[::-1], Image.Resampling.BILINEAR))
    assert (resize(pixels, size).int() - torch.from_numpy(expected)).abs().max() <= 1


def steps_of(planner, first=0):
    batches = planner.batches(3, first, lambda _: 0.0)
    return [[next(batches) for _ in range(planner.batches_in(step))] for step in range(first, planner.steps_per_epoch)]


@pytest.fixture
def detr_augment(tmp_path):
    augmenter = build_augment(painted(tmp_path, [(48, 64), (64, 48), (40, 64), (60, 60)]), Config())

    def numbered(image, random, progress):
        plan = augmenter(image % 4, random, progress)
        return plan._replace(placements=[plan.placements[0]._replace(image=image)])

    return numbered


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_steps_hold_the_same_samples_for_any_number_of_processes(detr_augment, world_size):
    alone = steps_of(StepPlanner(detr_augment, 83, 8, 3, seed=1))
    shares = [steps_of(StepPlanner(detr_augment, 83, 8, 2, 1, rank, world_size)) for rank in range(world_size)]
    for step, *parts in zip(alone, *shares, strict=True):
        assert all(parts) and all(len(batch) <= 2 for part in parts for batch in part)
        assert sorted(plan for part in parts for batch in part for plan in batch) == sorted(p for b in step for p in b)
    assert sorted(plan.placements[0].image for step in alone for batch in step for plan in batch) == list(range(83))
    assert steps_of(StepPlanner(detr_augment, 83, 8, 3, seed=1), first=6) == alone[6:]


def test_grouping_by_shape_cuts_padding(detr_augment):
    def waste(batches):
        padded = sum(len(batch) * math.prod(np.max([plan.size for plan in batch], axis=0)) for batch in batches)
        return 1 - sum(math.prod(plan.size) for batch in batches for plan in batch) / padded

    grouped = [batch for step in steps_of(StepPlanner(detr_augment, 512, 32, 4, seed=0)) for batch in step]
    plans = [plan for batch in grouped for plan in batch]
    Random(0).shuffle(plans)
    assert waste(grouped) < waste([plans[start : start + 4] for start in range(0, 512, 4)]) / 2
    assert waste(evaluation_batches(plans, 4, 0, 1)) < 0.1


def test_quick_suits_its_settings_to_the_objects(tmp_path):
    quick = Config(**read_settings("quick"))
    tiny, large = (choose_settings(quick, painted(tmp_path, [(900, 1200)], share)) for share in (0.015, 0.5))
    assert tiny["image_size"] > 2 * large["image_size"]
    assert tiny["anchor_size"] < large["anchor_size"] and tiny["mosaic"] > large["mosaic"]
