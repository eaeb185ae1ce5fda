from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from helpers import AFFINITY, BOX_AWARE, noise, objects, shaken, tiny_model
from torchvision.ops import box_convert, generalized_box_iou

from wbdetr.models.class_scores import SoftmaxScores
from wbdetr.models.elements import Box
from wbdetr.models.matcher import FORBIDDEN, HungarianMatcher, Objects, assign
from wbdetr.models.predictions import Predictions, RawOutput
from wbdetr.util.structures import ImageBatch, Instances


@pytest.mark.parametrize("seed", range(5))
def test_the_matcher_finds_what_brute_force_finds(seed):
    torch.manual_seed(seed)
    fractions = torch.rand(2, 3, 6, 4)
    predictions = Predictions(torch.randn(2, 3, 6, 4), (fractions * torch.tensor([60, 40, 60, 40])).movedim(-1, 0))
    targets = [objects(count, 40, 60) for count in (4, 0, 2)]
    packed = Objects.pack(targets, torch.tensor([[40, 60]] * 3), Box())
    (match,) = HungarianMatcher(Box(), SoftmaxScores(0.1), 1, 5, 2)([predictions], packed)
    expected = []
    for layer in range(2):
        for image, target in enumerate(targets):
            boxes, truth = fractions[layer, image], target.boxes / torch.tensor([60, 40, 60, 40])
            cost = (
                -predictions.logits[layer, image].softmax(-1)[:, target.labels]
                + 5 * torch.cdist(boxes, box_convert(truth, "xyxy", "cxcywh"), p=1)
                - 2 * generalized_box_iou(box_convert(boxes, "cxcywh", "xyxy"), truth)
            ).tolist()
            totals = {
                order: sum(cost[q][n] for n, q in enumerate(order)) for order in permutations(range(6), len(target))
            }
            expected += min(totals, key=totals.get)
    assert match.tolist() == [[0] * 6 + [1] * 6, expected, [*range(6)] * 2]


def test_an_object_never_takes_padding():
    costs = np.array([[[1, 2, FORBIDDEN], [9, 1, FORBIDDEN], [20, 20, FORBIDDEN]]])
    assert assign(costs, [3]).tolist() == [[0, 0], [0, 1], [0, 1]]


@pytest.mark.parametrize("settings", [{}, BOX_AWARE, AFFINITY], ids=["detr", "box_aware", "near_misses"])
def test_the_shares_of_a_split_batch_add_up_to_the_whole(settings):
    model = shaken(tiny_model(**settings)).eval()
    images, targets = [noise(64, 72, seed) for seed in range(3)], [objects(5), objects(0), objects(1)]
    whole = model.loss(model(ImageBatch.of(images)), targets)
    parts = [
        model.loss(model(ImageBatch.of([i])), [t], model.count(targets)) for i, t in zip(images, targets, strict=True)
    ]
    for name, value in (whole | whole.notes).items():
        torch.testing.assert_close(sum((part | part.notes)[name] for part in parts), value, atol=1e-4, rtol=1e-4)


def test_near_misses_learn_the_box_of_the_object_that_they_fit_best_and_stay_background():
    truth = torch.tensor([[0.0, 0, 10, 10], [4, 0, 14, 10]])
    # The two matches; three near misses of the first object; one of the second; a far one; and one on padding.
    lefts = torch.tensor([0.0, 4, -1, 1.5, -2, 3, 12, 0.5])
    shapes = torch.stack([lefts + 5, *torch.tensor([5.0, 10, 10])[:, None].expand(3, 8)])[:, None, None]
    found = Predictions(torch.zeros(1, 1, 8, 1), shapes, torch.arange(8)[None] < 7)
    raw, targets = RawOutput(found, None, torch.tensor([[20, 20]])), [Instances(truth, torch.tensor([0, 0]))]
    loss = tiny_model(**BOX_AWARE).set_loss
    plain, mixed = (replace(loss, near_misses=count)(raw, targets, 1, 2).notes for count in (0, 2))

    gaps = torch.tensor([1, 1.5, 1])  # The first object's best two, and the second's only one.
    iou = (10 - gaps) / (10 + gaps)
    assert mixed["loss_ce_unscaled"] == plain["loss_ce_unscaled"] and plain["loss_giou_unscaled"] < 1e-6
    torch.testing.assert_close(mixed["loss_giou_unscaled"], (iou * (1 - iou)).sum() / 2 / 2)
    torch.testing.assert_close(mixed["loss_bbox_unscaled"], (iou * gaps / 20).sum() / 2 / 2)


def test_without_aux_loss_only_the_last_layer_counts():
    images, targets = ImageBatch.of([noise(40, 40)]), [objects(2)]
    every, last = (model.loss(model.eval()(images), targets) for model in (tiny_model(), tiny_model(no_aux_loss=True)))
    assert list(last) == ["loss_ce", "loss_bbox", "loss_giou"] and "loss_ce_0" in every
    torch.testing.assert_close(dict(last), {name: every[name] for name in last})


def test_predictions_that_are_not_finite_give_such_a_loss_and_no_crash():
    model = tiny_model()
    raw = model(ImageBatch.of([noise(40, 40)]))
    raw.layers.logits.data.fill_(torch.nan)
    assert sum(model.loss(raw, [objects(2)]).values()).isnan()
