from itertools import permutations

import numpy as np
import pytest
import torch
from helpers import BOX_AWARE, noise, objects, shaken, tiny_model
from torchvision.ops import box_convert, generalized_box_iou

from wbdetr.models.class_scores import SoftmaxScores
from wbdetr.models.elements import Box
from wbdetr.models.matcher import FORBIDDEN, HungarianMatcher, Objects, assign
from wbdetr.models.predictions import Predictions
from wbdetr.util.structures import ImageBatch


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


@pytest.mark.parametrize("settings", [{}, BOX_AWARE], ids=["detr", "box_aware"])
def test_the_shares_of_a_split_batch_add_up_to_the_whole(settings):
    model = shaken(tiny_model(**settings)).eval()
    images, targets = [noise(64, 72, seed) for seed in range(3)], [objects(5), objects(0), objects(1)]
    whole = model.loss(model(ImageBatch.of(images)), targets)
    parts = [
        model.loss(model(ImageBatch.of([i])), [t], model.count(targets)) for i, t in zip(images, targets, strict=True)
    ]
    for name, value in (whole | whole.notes).items():
        torch.testing.assert_close(sum((part | part.notes)[name] for part in parts), value, atol=1e-4, rtol=1e-4)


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
