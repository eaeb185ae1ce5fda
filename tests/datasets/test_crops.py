"""`--crop`, and the choice between cached tokens, crops and a tuned ViT."""

from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from wbdetr.datasets.loading.batching import StepPlanner
from wbdetr.datasets.loading.detection import build_augment
from wbdetr.datasets.statistics import choose_settings
from wbdetr.datasets.table import AnnotationTable
from wbdetr.settings.resolve import combine, read_settings
from wbdetr.util.structures import Category


def scattered(images, sides=(40, 40), rare_every=10):
    """Images of 600×800 with one square each. The second class is rare."""
    labels = (np.arange(images) % rare_every == 0).astype(np.int64)
    corners = np.random.default_rng(0).uniform(0, 600 - max(sides), (images, 2))
    side = np.array(sides, float)[labels]
    return AnnotationTable(
        classes=[Category(1, "common"), Category(2, "rare")],
        paths=np.arange(images).astype(str),
        ids=np.arange(images),
        sizes=np.tile([600, 800], (images, 1)),
        offsets=np.arange(images + 1),
        boxes=np.hstack([corners, corners + side[:, None]]),
        labels=labels,
        crowd=np.zeros(images, bool),
        areas=side**2,
    )


def accurate(**flags):
    config = combine(read_settings("accurate"), {"device": "cpu", "precision": "bf16", **flags})
    return replace(config, typed=tuple(flags))


def plans(table, progress, **flags):
    augment = build_augment(table, accurate(image_size=800, max_size=800, calm_from=0.7, **flags))
    return [augment(seed % len(table), Random(seed), progress) for seed in range(500)]


def objects_shown(table, plans):
    shown = Counter()
    for placement in (each for plan in plans for each in plan.placements):
        (box,), (label,) = table.objects(placement.image)
        shown[label] += (box[:2] >= placement.source[:2]).all() and (box[2:] <= placement.source[2:]).all()
    return shown


def test_crops_keep_the_scale_and_grow_for_the_calm_part():
    early, calm = (plans(scattered(50), progress, crop=256, mosaic=0) for progress in (0, 0.9))
    assert {plan.size for plan in early} == {(256, 256)} and {plan.size for plan in calm} == {(384, 384)}
    widths = [plan.placements[0].source[2] - plan.placements[0].source[0] for plan in early]
    assert np.median(widths) == pytest.approx(256, rel=0.1)
    assert [plan.placements[0].image for plan in early] == [seed % 50 for seed in range(500)]


def test_a_preflight_tries_the_largest_crops():
    augment = build_augment(scattered(50), accurate(image_size=800, max_size=800, calm_from=0.7, crop=256))
    assert {plan.size for plan in StepPlanner(augment, 50, 8, 8, seed=0).largest_batch()} == {(384, 384)}


def test_crops_are_aimed_at_objects_and_most_at_rare_ones(monkeypatch):
    table = scattered(50)
    aimed = objects_shown(table, plans(table, 0, crop=384, mosaic=1))
    monkeypatch.setattr("wbdetr.datasets.loading.augment.AIM_CHOICES", 1)
    blind = objects_shown(table, plans(table, 0, crop=384, mosaic=1))
    assert aimed[0] > 2 * blind[0] > 0 and aimed[1] > 2 * blind[1] > 0


def test_a_crop_that_holds_the_whole_image_changes_nothing():
    assert plans(scattered(50), 0, crop=800, mosaic=0.5) == plans(scattered(50), 0, crop=0, mosaic=0.5)


@pytest.mark.parametrize(
    ("images", "flags", "tunes"),
    [
        (400, {}, True),
        (400, {"max_minutes": 60}, True),
        (400, {"max_minutes": 1}, False),
        (400, {"max_minutes": 10}, True),
        (400, {"max_minutes": 10, "precision": "fp32"}, False),
        (400, {"epochs": 1}, False),
        (20, {"max_minutes": 60}, False),
        (150, {"max_minutes": 60}, False),
        (400, {"max_minutes": 60, "vit_views": 0}, False),
        (400, {"max_minutes": 60, "vit_cache_gb": 4}, False),
        (400, {"max_minutes": 60, "pretrained": "none"}, False),
    ],
)
def test_the_vit_is_tuned_where_there_is_the_time_and_the_data(images, flags, tunes):
    chosen = choose_settings(accurate(**flags), scattered(images))
    assert (chosen["vit_lr"] > 0) == tunes
    assert not tunes or (chosen["crop"] > 0 and "vit_views" not in chosen)


@pytest.mark.parametrize(
    ("images", "side", "flags", "crops"),
    [
        (400, 40, {}, True),
        (20, 40, {}, False),
        (200, 400, {}, False),
        (400, 40, {"vit_cache_gb": 2}, False),
        (400, 40, {"crop": 0}, False),
        (400, 40, {"augment": "detr"}, False),
    ],
)
def test_a_short_run_takes_crops_where_a_cache_would_shrink_small_objects(images, side, flags, crops):
    chosen = choose_settings(accurate(max_minutes=2, **flags), scattered(images, (side, side)))
    assert chosen["vit_lr"] == 0 and bool(chosen.get("crop")) == crops == (chosen["vit_views"] == 0)
    assert not crops or chosen["image_size"] >= 480


def test_a_timed_run_plans_for_the_threads_that_it_has(monkeypatch):
    config, table = accurate(max_minutes=2), scattered(400)
    alone = choose_settings(config, table)
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    assert choose_settings(config, table)["vit_lr"] > alone["vit_lr"] == 0


def test_a_given_rate_decides_it_whatever_the_time():
    frozen = choose_settings(accurate(max_minutes=60, vit_lr=0), scattered(100))
    tuned = choose_settings(accurate(max_minutes=1, vit_lr=1e-4), scattered(400))
    assert frozen["vit_views"] > 0 == frozen["crop"] and tuned["crop"] > 0 and "vit_views" not in tuned


def test_a_longer_run_has_a_lower_rate_and_large_objects_fit_their_crops():
    short, long = (choose_settings(accurate(max_minutes=minutes), scattered(400)) for minutes in (30, 300))
    assert short["vit_lr"] > 2 * long["vit_lr"]
    mixed = choose_settings(accurate(max_minutes=30), scattered(400, sides=(30, 240), rare_every=3))
    assert mixed["crop"] >= 1.6 * 240 * mixed["image_size"] / 800
