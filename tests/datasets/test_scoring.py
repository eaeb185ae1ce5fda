import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import real
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from wbdetr.datasets.formats.checking import tabulate
from wbdetr.datasets.formats.draft import Draft
from wbdetr.datasets.scoring.boxes import METRICS, BoxEvaluator
from wbdetr.datasets.scoring.points import PointEvaluator
from wbdetr.datasets.tiles import cut_into_tiles, merge_tiles, tile_windows
from wbdetr.util.structures import Category, Instances
from wbdetr.workflows.report.mistakes import find_mistakes


def corners(x, y, width, height):
    return [x, y, x + width, y + height]


def table_of(truth):
    draft = Draft([Category(entry["id"], entry["name"]) for entry in truth["categories"]])
    images = {image["id"]: draft.add_image("", "val", (10_000, 10_000)) for image in truth["images"]}
    labels = {category.id: label for label, category in enumerate(draft.classes)}
    for row in truth["annotations"]:
        draft.add_object(
            images[row["image_id"]], labels[row["category_id"]], corners(*row["bbox"]), row["iscrowd"], row["area"]
        )
    table, _ = tabulate(draft, draft.sizes())
    table.ids[:] = list(images)
    return table


def predictions_of(detections, table):
    labels = {category.id: label for label, category in enumerate(table.classes)}
    found = {}
    for image in table.ids.tolist():
        rows = [
            [*corners(*d["bbox"]), labels[d["category_id"]], d["score"]] for d in detections if d["image_id"] == image
        ]
        values = torch.tensor(rows, dtype=torch.float64).view(-1, 6)
        found[image] = Instances(values[:, :4], values[:, 4].long(), values[:, 5])
    return found


def score(truth, detections, **options):
    table = table_of(truth)
    return BoxEvaluator(table, table.classes, **options).score(predictions_of(detections, table))


def generated(seed, most=12):
    """Crowds, empty images, an unused class, unordered ids, and ties in both score and IoU."""
    random = np.random.default_rng(seed)
    ids, rows, detections = random.permutation(100)[:15].tolist(), [], []
    for image in ids:
        for _ in range(random.integers(most)):
            box = (4 * random.integers([5, 5, 1, 1], [60, 60, 40, 40])).tolist()
            row = {"image_id": image, "category_id": int(random.choice([2, 7, 9])), "bbox": box}
            rows.append(
                row
                | {
                    "id": len(rows) + 1,
                    "area": box[2] * box[3] * random.uniform(0.5, 1),
                    "iscrowd": int(random.random() < 0.1),
                }
            )
            for _ in range(random.choice([0, 1, 2, 40], p=[0.2, 0.4, 0.3, 0.1])):
                moved = np.maximum(box + 4 * random.integers(-2, 3, 4), 1).tolist()
                category = row["category_id"] if random.random() < 0.8 else int(random.choice([2, 11]))
                detections.append(row | {"bbox": moved, "category_id": category, "score": round(random.random(), 1)})
    categories = [{"id": number, "name": f"class {number}"} for number in (2, 7, 9, 11)]
    return {
        "info": {},
        "images": [{"id": image} for image in ids],
        "categories": categories,
        "annotations": rows,
    }, detections


def test_the_twelve_numbers_of_cocoapis_example():
    truth, detections = (
        json.loads((real("scoring") / f"{name}.json").read_text()) for name in ("ground_truth", "detections")
    )
    right = ".504581 .696973 .572982 .585626 .519400 .501398 .386813 .593680 .595353 .639811 .566421 .564291"
    metrics = score(truth, detections)
    assert [metrics[name] for name in METRICS] == pytest.approx(list(map(float, right.split())), abs=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_scores_equal_pycocotools(seed):
    truth, detections = generated(seed)
    metrics = score(truth, detections)
    coco = COCO()
    coco.dataset = truth
    coco.createIndex()
    scorer = COCOeval(coco, coco.loadRes(detections), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    assert [metrics[name] for name in METRICS] == pytest.approx(scorer.stats.tolist(), abs=1e-9)
    assert metrics["per_class"]["class 7"] == pytest.approx(scorer.eval["precision"][:, :, 1, 0, 2].mean(), abs=1e-9)


def test_the_truth_scores_one_and_nothing_scores_zero():
    truth, _ = generated(0)
    perfect = score(truth, [row | {"score": 0.9} for row in truth["annotations"] if not row["iscrowd"]])
    assert (perfect["AP"], perfect["AR100"], perfect["F1"]) == pytest.approx((1, 1, 1))
    nothing = score(truth, [])
    assert (nothing["AP"], nothing["AR100"], nothing["threshold"]) == (0, 0, None)


def test_the_cap_on_detections_rises_with_the_data():
    truth, _ = generated(0, most=900)
    detections = [row | {"score": 0.9} for row in truth["annotations"] if not row["iscrowd"]]
    metrics = score(truth, detections)
    assert metrics["AP"] == pytest.approx(1) and f"up to {metrics['max_dets']} detections" in BoxEvaluator.describe(
        None, metrics
    )
    assert score(truth, detections, max_dets=100)["AP"] < 0.9


def test_the_threshold_parts_the_right_detections_from_the_wrong():
    truth, _ = generated(1)
    rows = [row for row in truth["annotations"] if not row["iscrowd"]]
    right = [row | {"score": 0.2 + 0.001 * number} for number, row in enumerate(rows)]
    wrong = [row | {"score": 0.1, "bbox": [900, 900, 5, 5]} for row in rows]
    assert score(truth, right + wrong)["threshold"] == pytest.approx(0.15)


def test_a_models_classes_are_matched_by_name():
    truth, detections = generated(2)
    table = table_of(truth)
    found = predictions_of(detections, table)
    theirs = [Category(0, "unheard of"), *(Category(50 + n, c.name) for n, c in enumerate(reversed(table.classes)))]
    renumbered = {image: Instances(each.boxes, 4 - each.labels, each.scores) for image, each in found.items()}
    ours, other = BoxEvaluator(table, table.classes), BoxEvaluator(table, theirs)
    assert other.score(renumbered) == ours.score(found)
    assert other.results(renumbered) == ours.results(found) == detections


def test_the_confusion_matrix_counts_hits_confusions_alarms_and_misses():
    def row(category, x, **more):
        return {"image_id": 1, "category_id": category, "bbox": [x, 0, 10, 10], "iscrowd": 0, "area": 100} | more

    rows = [row(1, 0), row(1, 20), row(2, 40), row(2, 100, iscrowd=1, bbox=[100, 0, 50, 50])]
    table = table_of(
        {"images": [{"id": 1}], "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}], "annotations": rows}
    )
    detections = [
        row(1, 0, score=0.9),
        row(2, 20, score=0.8),
        row(1, 70, score=0.7),
        row(2, 110, score=0.6),
        row(2, 40, score=0.1),
    ]
    confusion, (image,) = find_mistakes(BoxEvaluator(table, table.classes), predictions_of(detections, table), 0.5)
    assert confusion.tolist() == [[1, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert (image.actual.tolist(), image.missed.tolist()) == ([0, 0, -1], [False, False, True])


@pytest.mark.parametrize("seed", range(4))
def test_perfect_tiles_merge_into_the_truth(seed):
    random, draft = np.random.default_rng(seed), Draft([Category(1, "small"), Category(2, "large")])
    image = draft.add_image("", "val", (700, 1000))
    for y in range(0, 660, 44):
        for x in range(0, 960, 44):
            draft.add_object(
                image, 0, corners(x + random.integers(8), y + random.integers(8), *random.integers(15, 40, 2))
            )
    draft.add_object(image, 1, (120, 90, 830, 500))
    table, _ = tabulate(draft, draft.sizes())
    windows = tile_windows((700, 1000), 256)
    found = []
    for window in windows:
        boxes = torch.from_numpy((table.boxes - np.tile(window[:2], 2)).clip(0, 256)).float()
        found.append(
            Instances(boxes, torch.from_numpy(table.labels), torch.rand(len(boxes)))[
                (boxes[:, 2:] > boxes[:, :2]).all(1)
            ]
        )
    assert sorted(merge_tiles(found, windows).boxes.tolist()) == sorted(table.boxes.tolist())
    assert len(cut_into_tiles(table, 256)) == len(windows)
    assert BoxEvaluator(table, table.classes, None, 256).score(dict(enumerate(found)))["AP"] == pytest.approx(1)


def two_classes(*rows):
    """One image's table, from each object's class id, xywh box and crowd flag."""
    rows = [{"image_id": 1, "category_id": c, "bbox": box, "iscrowd": crowd, "area": 100} for c, box, crowd in rows]
    categories = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
    return table_of({"images": [{"id": 1}], "categories": categories, "annotations": rows})


def seen(*rows):
    """From each detection's xywh box, label and score."""
    boxes, labels, scores = zip(*rows, strict=True)
    return Instances(torch.tensor([corners(*box) for box in boxes]).float(), torch.tensor(labels), torch.tensor(scores))


def test_runners_up_count_for_ap_and_for_nothing_that_a_user_sees():
    left, right = [0, 0, 10, 10], [20, 0, 10, 10]
    table = two_classes((1, left, 0), (2, right, 0))
    found = seen((left, 0, 0.9), (right, 0, 0.8), (right, 1, 0.3))
    found = {1: replace(found, runner_up=torch.tensor([False, False, True]))}
    evaluator = BoxEvaluator(table, table.classes)
    metrics = evaluator.score(found)
    assert metrics["AP"] == pytest.approx(1) and len(evaluator.results(found)) == 3
    assert [metrics[name] for name in ("F1", "threshold", "precision", "recall")] == pytest.approx([0.5, 0.85, 1, 0.5])
    assert len(evaluator.flatten(found).scores) == 2

    table = replace(table, points=table.boxes[:, None, :2])
    found = {1: replace(found[1], points=found[1].boxes[:, None, :2])}
    evaluator = PointEvaluator(table, table.classes, threshold=0.1)
    metrics = evaluator.score(found)
    assert (metrics["recall"], metrics["count_error"], len(evaluator.results(found))) == (0.5, 0, 2)


def test_precision_and_recall_are_those_of_the_working_threshold():
    boxes = [[20 * n, 0, 10, 10] for n in range(6)]
    table = two_classes(*((1, box, 0) for box in boxes[:4]), (1, [0, 100, 50, 50], 1))
    in_the_crowd, repeat, false_alarm = ([5, 105, 10, 10], 0, 0.85), (boxes[0], 0, 0.7), (boxes[5], 1, 0.6)
    found = seen((boxes[0], 0, 0.9), in_the_crowd, (boxes[1], 0, 0.8), repeat, false_alarm, (boxes[2], 0, 0.2))
    for threshold, precision, recall in ((0.75, 1, 0.5), (0.5, 0.5, 0.5), (0.1, 0.6, 0.75), (0.95, 0, 0)):
        evaluator = BoxEvaluator(table, table.classes, threshold=threshold)
        metrics = evaluator.score({1: found})
        assert (metrics["precision"], metrics["recall"]) == (precision, recall)
        assert f"from {threshold:.2f}, at IoU 0.5: precision {100 * precision:.1f}" in evaluator.describe(metrics)


def test_tiles_that_disagree_on_a_class_give_one_object():
    windows = np.array([[0, 0, 100, 100], [60, 0, 160, 100]])
    left, right = seen(([70, 10, 20, 20], 0, 0.6)), seen(([11, 10, 20, 20], 1, 0.7), ([10, 10, 20, 20], 0, 0.02))
    merged = merge_tiles([left, right], windows)
    assert merged[merged.scores > 0.1].labels.tolist() == [1]
    assert merge_tiles([left, right], windows, within_classes=True).labels.tolist() == [1, 0]

    rider_and_horse = [seen(([x, 10, 20, 20], 0, 0.9), ([x, 12, 20, 20], 1, 0.5)) for x in (70, 10)]
    rider_and_horse[1] = replace(rider_and_horse[1], scores=torch.tensor([0.5, 0.8]))
    assert merge_tiles(rider_and_horse, windows).labels.tolist() == [0, 1]
