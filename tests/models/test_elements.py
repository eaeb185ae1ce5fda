"""Points, quadrilaterals, and an element of the user's own."""

import json
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, edit_coco, log_of, saved, tiny_config, wbdetr
from PIL import Image, ImageDraw

import wbdetr as api
from wbdetr.datasets.geometry import polygon_iou
from wbdetr.datasets.keypoints import mirror_order
from wbdetr.datasets.loading.detection import build_augment
from wbdetr.datasets.loading.render import Renderer
from wbdetr.datasets.scoring.points import PointEvaluator, QuadEvaluator
from wbdetr.datasets.shapes import generate_shapes
from wbdetr.datasets.splits import load_data
from wbdetr.datasets.tiles import cut_into_tiles
from wbdetr.util.structures import Instances

QUICK = {"cfg": "quick", "image_size": 96, "device": "cpu", "eval_every": 99, "output_dir": "run"}


@pytest.fixture(scope="module")
def quads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "quads"
    generate_shapes(folder, train=160, val=12, size=(72, 96), quads=True)
    return folder


def table_of(folder, keypoints, split="val"):
    return load_data(tiny_config(coco_path=folder), keypoints).split(split)


def truth_as_predictions(table, shift=0.0):
    found = {}
    for image, image_id in enumerate(table.ids.tolist()):
        rows = table.rows(image)
        boxes, labels, points = (torch.from_numpy(column[rows]) for column in (table.boxes, table.labels, table.points))
        found[image_id] = Instances(boxes, labels, torch.full((len(rows),), 0.9), points + shift)
    return found


@pytest.mark.parametrize("seed", range(6))
def test_polygon_iou_equals_a_count_of_pixels_also_for_concave_ones(seed):
    random, pictures, polygons = np.random.default_rng(seed), [], []
    for direction in (1, (-1) ** seed):
        angles = direction * (np.arange(4) + random.uniform(-0.3, 0.3, 4)) * np.pi / 2
        polygons.append(
            (500 + random.uniform(40, 480, (4, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)).tolist()
        )
        ImageDraw.Draw(picture := Image.new("1", (1000, 1000))).polygon(list(map(tuple, polygons[-1])), 1)
        pictures.append(np.asarray(picture))
    assert polygon_iou(*polygons) == pytest.approx(
        (pictures[0] & pictures[1]).sum() / np.any(pictures, 0).sum(), abs=0.01
    )


@pytest.mark.parametrize("augment", ["detr", "mosaic"])
def test_corners_follow_augmentation_and_stay_clockwise_from_the_top_left(quads, augment):
    table, checked = table_of(quads, 4, "train"), 0
    augmenter = build_augment(
        table, tiny_config(augment=augment, mosaic=0.5, jitter_chance=0, image_size=192, max_size=256)
    )
    for image in range(40):
        pixels, found = Renderer(table).render(augmenter(image, Random(image), 0.0))
        for corners, box in zip(found.points, found.boxes, strict=True):
            top_left, top_right, bottom_right, bottom_left = corners
            assert top_left[0] < top_right[0] and bottom_left[0] < bottom_right[0] and top_left[1] < bottom_left[1]
            if torch.allclose(torch.cat([corners.amin(0), corners.amax(0)]), box, atol=0.01):  # It was not cut.
                inside = (0.7 * corners + 0.3 * corners.mean(0)).long()
                assert (pixels[inside[:, 1], inside[:, 0]].amax(1) > 130).all()
                checked += 1
    assert checked > 30


def test_the_mirrored_order_is_read_from_the_labels(quads):
    table = table_of(quads, 4, "train")
    assert mirror_order(table).tolist() == [1, 0, 3, 2]
    assert mirror_order(replace(table, points=table.points[:, [0, 3, 2, 1]])).tolist() == [3, 2, 1, 0]
    any_way_up = np.stack([np.roll(corners, number, axis=0) for number, corners in enumerate(table.points)])
    assert mirror_order(replace(table, points=any_way_up)) is None
    augmenter = build_augment(replace(table, points=any_way_up), tiny_config(hflip=1))
    assert not augmenter(0, Random(0), 0.0).placements[0].flip


def test_points_are_scored_by_distance_and_count(shapes):
    table = table_of(shapes, 1)
    near = truth_as_predictions(table, shift=2.0)
    assert PointEvaluator(table, table.classes).score(near)["F1"] == 1
    assert PointEvaluator(table, table.classes, distance=2.5).score(near)["F1"] == 0
    near[1] = near[1][torch.tensor([0, *range(len(near[1]))])]  # One object is found twice.
    metrics, objects = PointEvaluator(table, table.classes).score(near), len(table.labels)
    assert (metrics["F1"], metrics["count_error"]) == pytest.approx((2 * objects / (2 * objects + 1), 1 / len(table)))
    assert PointEvaluator(table, table.classes, threshold=0.95).score(near)["recall"] == 0


def test_quads_are_scored_by_polygon_iou_and_corner_error(quads):
    table = table_of(quads, 4)
    evaluator, found = QuadEvaluator(table, table.classes, 0, None), truth_as_predictions(table)
    assert evaluator.score(truth_as_predictions(table, shift=1.0))["corner_error"] == pytest.approx(2**0.5)
    missed, found[1] = len(found[1]), found[1][:0]
    assert evaluator.score(found)["IoU"] == pytest.approx(1 - missed / len(table.labels))


@pytest.mark.parametrize("keypoints", [1, 4])
def test_points_survive_cutting_into_tiles_and_merging(quads, keypoints, tmp_path):
    generate_shapes(tmp_path / "large", train=1, val=4, size=(150, 400), quads=keypoints == 4)
    table = table_of(tmp_path / "large", keypoints)
    evaluator = (PointEvaluator if keypoints == 1 else QuadEvaluator)(table, table.classes, 240, None)
    metrics = evaluator.score(truth_as_predictions(cut_into_tiles(table, 240)))
    assert metrics["F1"] == 1 and metrics.get("corner_error", 0) < 1e-3


def test_keypoints_need_no_box_and_mistakes_in_them_are_named(own_shapes, capsys):
    def as_points(coco):
        for row in coco["annotations"]:
            x, y, *_ = row.pop("bbox")
            row["keypoints"] = [x + 3, y + 4, 2]

    before = table_of(own_shapes, 1)
    assert wbdetr(cfg=TINY, data=own_shapes, element="quad") == 2 and "keypoints" in capsys.readouterr().err
    edit_coco(own_shapes, "val", as_points)
    assert np.allclose(table_of(own_shapes, 1).points[:, 0], before.boxes[:, :2] + [3, 4])
    assert wbdetr(cfg=TINY, data=own_shapes, element="quad") == 2 and "12 numbers" in capsys.readouterr().err
    edit_coco(own_shapes, "train", lambda coco: coco["annotations"][0].update(keypoints=[[1, 2]]))
    assert len(table_of(own_shapes, 0, "train")) == 10  # Boxes do not mind.


def test_quads_are_learned_predicted_and_written_as_keypoints(quads):
    assert wbdetr(data=quads, element="quad", epochs=8, **QUICK) == 0
    assert log_of("run")[-1]["test_IoU"] > 0.6
    assert wbdetr("--eval", resume="run", output_dir="scores") == wbdetr("report", "run") == 0
    assert len(json.loads(Path("scores/detections.json").read_text())[0]["keypoints"]) == 12
    assert wbdetr("inspect", data=quads, element="quad") == 0
    assert wbdetr("predict", quads / "val2017", weights="run", format="coco", output_dir="labelled") == 0
    found, written = api.load("run").predict(quads / "val2017/00001.jpg"), table_of("labelled", 4, "train")
    assert (
        found.points.shape == (len(found), 4, 2)
        and found.draw(keep_size=True).size == (96, 72)
        and len(written.labels) > 10
    )
    assert wbdetr("predict", quads / "val2017", weights="run", format="yolo") == 2


def test_points_are_exported_to_onnx(quads):
    import onnxruntime as runtime

    assert wbdetr(cfg=TINY, data=quads, element="quad", N=0, K=0, dec_layers=1, epochs=1, output_dir="run") == 0
    assert wbdetr("export", weights="run", output="quads.onnx") == 0
    assert runtime.InferenceSession("quads.onnx").get_outputs()[-1].name == "points"


def test_points_are_learned_from_box_centres(learned):
    assert wbdetr(data=learned[0], element="point", epochs=8, **QUICK) == 0
    assert saved("run")["config"]["point_radius"] > 0 and log_of("run")[-1]["test_F1"] > 0.4


@pytest.mark.parametrize("element", ["point", "quad"])
def test_detrs_decoder_learns_every_element(element, tmp_path):
    generate_shapes(tmp_path / "few", train=2, val=1, size=(48, 64), quads=element == "quad")
    recipe = {"epochs": 120, "augment": "none", "dropout": 0, "eval_every": 999, "lr": 3e-3, "max_minutes": 5}
    assert wbdetr(cfg=TINY, data="few", element=element, output_dir="run", **recipe) == 0
    log = log_of("run")
    assert log[-1]["train_loss_bbox"] < 0.4 * log[0]["train_loss_bbox"]


def test_points_train_on_a_resnet_with_other_positions_and_queries(shapes):
    swapped = {"backbone": "resnet50", "position_embedding": "learned", "num_queries": 17, "enc_layers": 1}
    assert wbdetr(cfg=TINY, data=shapes, element="point", epochs=1, output_dir="run", **swapped) == 0
    assert api.load("run").predict(shapes / "val2017/00001.jpg", threshold=0).points.shape == (17, 1, 2)


def test_the_manuals_circles_train_and_need_their_plugin_to_be_named(learned, tmp_path, capsys):
    plugin, photo = ROOT / "docs/circles.py", learned[0] / "val2017/00001.jpg"
    assert wbdetr(data=learned[0], plugin=plugin, element="circle", epochs=8, **QUICK) == 0
    assert log_of("run")[-1]["test_coco_eval_bbox"][1] > 0.25 and "plugin" not in saved("run")["config"]
    found = api.load("run", plugin=plugin).predict(photo, threshold=0)
    radii = (found.points - found.points.mean(1, keepdim=True)).norm(dim=2)
    assert radii.shape[1] == 24 and (radii.std(1) < 0.02 * radii.mean(1)).all()
    assert wbdetr("predict", photo, weights="run", plugin=plugin) == 0
    assert wbdetr("predict", photo, weights="run") == 2 and "--plugin" in capsys.readouterr().err
    (tmp_path / "sly.yaml").write_text(f"plugin: {plugin}\n")
    assert wbdetr(cfg="sly.yaml", data=learned[0]) == 2 and "cannot name code" in capsys.readouterr().err


def test_a_plugin_may_bring_a_model(shapes, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import replace\nfrom wbdetr.models.build import build_detr\n"
        "MODELS = {'shallow': lambda config, classes, element: build_detr(replace(config, K=0), classes, element)}\n"
    )
    assert wbdetr(cfg=TINY, data=shapes, plugin="mine.py", model="shallow", output_dir="run") == 0
    assert len(api.load("run", plugin="mine.py").model.k_layers.layers) == 0
