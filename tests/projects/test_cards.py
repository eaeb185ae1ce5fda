"""Generated cards, the spatial transformer, the reader and the pipeline."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from helpers import TINY, edit_coco, log_of, noise, saved, wbdetr
from PIL import Image

from wbdetr.projects.cards import generate, pipeline
from wbdetr.projects.cards.crops import CROP, Crops, cut, open_cards
from wbdetr.projects.cards.numbers import passes_luhn, random_number
from wbdetr.projects.cards.perspective import SQUARE, homography, seen_from, viewing_angle
from wbdetr.projects.cards.reader import BLANK, Label, Reader, ReaderOutput, Reading, build_reader
from wbdetr.projects.cards.settings import ReaderConfig
from wbdetr.projects.cards.stn import CARD_SPAN, SpatialTransformer, card_corners, sample
from wbdetr.projects.cards.train import _training_data
from wbdetr.util.structures import ImageBatch


def numbers_in(folder, split):
    return [
        row["number"]
        for row in json.loads((folder / f"annotations/instances_{split}2017.json").read_text())["annotations"]
    ]


@pytest.fixture(scope="module")
def models(cards, tmp_path_factory):
    """A detector that has hardly trained, and a reader that knows the eight training cards by heart."""
    folder = tmp_path_factory.mktemp("runs")
    assert wbdetr(cfg=TINY, data=cards, epochs=1, output_dir=folder / "detector") == 0
    recipe = {
        "batch_size": 4,
        "effective_batch": 4,
        "warmup_steps": 10,
        "lr": 5e-3,
        "corner_loss_coef": 30,  # Eight cards are soon read by heart, and the STN must still learn their corners.
        "max_minutes": 9,
        "eval_every": 999,
    }
    assert wbdetr("cards", "train", data=cards, epochs=200, output_dir=folder / "reader", device="cpu", **recipe) == 0
    return {"weights": folder / "detector", "reader": folder / "reader"}


@pytest.fixture
def labelled_boxes(cards, monkeypatch):
    """Stage one finds exactly the labelled boxes."""
    table = open_cards(str(cards)).split("train")
    boxes = {Path(path).name: table.objects(image)[0] for image, path in enumerate(table.paths)}
    for module in ("read", "evaluate"):
        monkeypatch.setattr(f"wbdetr.projects.cards.{module}.find_cards", lambda _, path, __: boxes[Path(path).name])
    return table


def test_numbers_pass_luhn_and_are_random_in_every_position():
    assert passes_luhn("4242424242424242") and not passes_luhn("4242424242424243") and not passes_luhn("")
    random = Random(0)
    numbers = [random_number(random, 16) for _ in range(2000)]
    assert all(map(passes_luhn, numbers))
    assert all(
        len(counts := Counter(place)) == 10 and min(counts.values()) > 140 for place in zip(*numbers, strict=True)
    )


def test_generation_is_reproducible_and_splits_share_no_background_or_number(cards):
    assert wbdetr("cards", "generate", output_dir="again", train=3, val=1) == 0
    assert Path("again/train2017/train_000003.jpg").read_bytes() == (cards / "train2017/train_000003.jpg").read_bytes()
    assert not set(numbers_in(cards, "train")) & set(numbers_in(cards, "val"))
    Path("backgrounds").mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (50, 40), colour).save(f"backgrounds/{colour}.png")
    assert wbdetr("cards", "generate", output_dir="own", train=7, val=7, backgrounds="backgrounds", seed=1) == 0
    edges = [
        [np.asarray(Image.open(path))[0].mean(0) for path in Path("own", split).iterdir()]
        for split in ("train2017", "val2017")
    ]
    assert sorted(np.median(each, axis=0).argmax() for each in edges) == [0, 2]
    assert (
        wbdetr("cards", "generate", output_dir="own") == wbdetr("cards", "generate", output_dir="x", fonts="own") == 2
    )


@pytest.mark.parametrize("degrees", [0, 25, 60])
def test_the_viewing_angle_is_recovered_from_the_corners(degrees):
    corners = 300 + 120 * seen_from(math.radians(degrees), axis=0.7, roll=0.3, distance=6)
    assert viewing_angle(corners) == pytest.approx(degrees, abs=0.1)


@pytest.mark.parametrize("projective", [True, False])
def test_the_stn_starts_at_the_identity_and_only_the_projective_one_bends(projective):
    stn, crops = SpatialTransformer(projective, passes=2), torch.randn(2, 3, *CROP)
    torch.testing.assert_close(sample(crops, stn(crops)[-1], CROP, 1.0), crops, atol=1e-3, rtol=0)
    torch.nn.init.normal_(stn.regress.weight, std=0.1)
    first, second, third, fourth = card_corners(stn(crops)[-1]).unbind(1)
    assert torch.allclose(first + third, second + fourth, atol=1e-5) != projective


def test_the_sampler_straightens_as_pillow_does(cards):
    table = open_cards(str(cards)).split("train")
    photo = Image.open(table.paths[0])
    crop, centre, half = cut(torch.from_numpy(np.array(photo)), table.size(0), table.boxes[0])
    transform = torch.from_numpy(homography(CARD_SPAN * SQUARE, (table.points[0] - centre) / half)).float()
    ours = sample(crop.permute(2, 0, 1)[None].float(), transform[None], (648, 1028), CARD_SPAN)[0].permute(1, 2, 0)
    theirs = pipeline.Card("", 0, table.points[0], table.boxes[0], photo).straightened()
    assert np.abs((ours.numpy() - np.asarray(theirs))[:, :1024].reshape(81, 8, 128, 8, 3).mean((1, 3))).mean() < 3


@pytest.mark.parametrize(
    "label", [Label("123", torch.full((4, 2), torch.nan)), Label("", torch.rand(4, 2))], ids=["number", "corners"]
)
def test_the_stn_learns_from_the_number_alone_and_from_corners_alone(label):
    reader = build_reader(ReaderConfig())
    sum(reader.loss(reader(ImageBatch.of([noise(*CROP), noise(*CROP, 1)])), [label] * 2).values()).backward()
    assert reader.stn.regress.weight.grad.any() and all(each.grad.isfinite().all() for each in reader.parameters())
    assert reader.digits.row_bias.grad.any() == bool(label.number)


def test_decoding_joins_repeats_unless_a_blank_parts_them():
    path = torch.tensor([BLANK, 7, 7, BLANK, 7, 0, 0])
    raw = ReaderOutput((20.0 * torch.nn.functional.one_hot(path, 11)).log_softmax(1)[:, None], torch.eye(3)[None, None])
    (reading,) = build_reader(ReaderConfig()).decode(raw, [])
    assert (reading.number, reading.confidence) == ("770", pytest.approx(1, abs=1e-3))


def test_read_prints_numbers_and_writes_only_when_asked(models, labelled_boxes, cards, tmp_path, capsys):
    assert wbdetr("cards", "read", cards / "train2017", **models) == 0
    said = capsys.readouterr()
    assert (
        sum(number in said.out for number in labelled_boxes.extra("number")) >= 4
        and not said.err
        and not [*tmp_path.iterdir()]
    )
    assert wbdetr("cards", "read", cards / "train2017", output_dir="out", **models) == 0
    found = [card for entry in json.loads(Path("out/cards.json").read_text()) for card in entry["cards"]]
    box_corners = labelled_boxes.boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    ours, unstraightened = (
        np.abs(each - labelled_boxes.points).mean() for each in ([c["corners"] for c in found], box_corners)
    )
    assert ours < 0.75 * unstraightened
    assert all(Path("out", card["picture"]).exists() for card in found) and Path("out").stat().st_mode & 0o077 == 0


def test_a_card_that_is_not_read_is_flagged_and_a_broken_file_costs_no_other(models, cards, capsys):
    assert wbdetr("cards", "read", "nowhere.jpg", cards / "val2017/val_000001.jpg", threshold=0, **models) == 2
    said = capsys.readouterr()
    assert "FAILS THE LUHN CHECK" in said.out and "nowhere.jpg" in said.err


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_turned_card_is_read_and_its_corners_turn_with_it(turns, models, monkeypatch):
    reader, photo, box = (
        pipeline.CardReader(models["reader"], "cpu"),
        np.zeros((400, 400, 3), np.uint8),
        np.array([[100.0, 100, 300, 300]]),
    )
    photo[100:130, 100:130] = 255  # The card's own top left.

    def decode(crops, _):
        upright = [bool(crop[25, 40, 0]) for crop in crops.pixels]
        return [
            Reading("4242424242424242" if each else "1", 0.9, CARD_SPAN * torch.from_numpy(SQUARE)) for each in upright
        ]

    monkeypatch.setattr(reader.model, "forward", lambda crops: crops)
    monkeypatch.setattr(reader.model, "decode", decode)
    (card,) = reader.read(np.rot90(photo, turns), box)
    assert card.passes_luhn and card.number not in repr(card)
    assert np.allclose(card.corners, np.roll(200 + 100 * SQUARE, turns, axis=0), atol=1)


def test_eval_scores_by_angle_and_no_log_or_message_holds_a_number(models, labelled_boxes, cards, capsys):
    assert wbdetr("cards", "train", data=cards, stn="none", epochs=1, output_dir="plain") == 0
    assert wbdetr("cards", "eval", data=cards, split="train", baseline="plain", output_dir="out", **models) == 0
    by_angle = json.loads(Path("out/metrics.json").read_text())["by_angle"]
    exact, count = by_angle["all"]["exact"], len(labelled_boxes.labels)
    assert exact["reader"] > max(0.5, exact["STN off"]) and exact["baseline"] == 0
    assert sum(row["cards"] for row in by_angle.values()) == 2 * count
    assert len(list(Path("out/worst").iterdir())) == round(count * (1 - exact["reader"]))
    files = [Path("out/metrics.json"), *Path("plain").glob("*.*ml"), Path("plain/log.txt")]
    texts = "".join([*capsys.readouterr(), *map(Path.read_text, files), str(saved("plain")["metrics"])])
    assert not any(number in texts for split in ("train", "val") for number in numbers_in(cards, split))


def test_real_photos_mix_in_with_numbers_as_people_type_them_and_no_corners(cards, capsys):
    def as_typed(coco):
        for row in coco["annotations"]:
            row["attributes"] = {"number": row.pop("number")[:4] + "-12 34"}
            del row["keypoints"]

    real = shutil.copytree(cards, "real")
    edit_coco(real, "train", as_typed)
    table, generated = (open_cards(str(each)).split("train") for each in (real, cards))
    assert table.extra("number")[0] == generated.extra("number")[0][:4] + "1234"
    mixed = Crops(table.mixed_with(generated, 0.75))
    assert np.isfinite(mixed.corners).all((1, 2)).mean() == pytest.approx(0.75)
    assert wbdetr("cards", "train", data=real, mix=cards, mix_share=0.75, epochs=1, output_dir="run") == 0
    assert wbdetr("cards", "train", resume="run", epochs=2) == 0 and len(log_of("run")) == 2
    assert wbdetr(cfg=TINY, data=real, mix=cards, mix_share=0.75, epochs=1) == 0
    assert "An epoch is 8 x 4 images" in capsys.readouterr().out
    edit_coco(real, "train", lambda coco: coco["annotations"][0].update(number="4.24242E+15"))
    assert wbdetr("cards", "train", data=real) == 2 and "4242" not in capsys.readouterr().err


def test_a_number_that_passes_luhn_by_chance_is_flagged(models, labelled_boxes, monkeypatch, capsys):
    guess = Reading("4242424242424242", 0.01, CARD_SPAN * torch.from_numpy(SQUARE))
    monkeypatch.setattr(Reader, "decode", lambda _, raw, sizes: [guess] * raw.transforms.shape[1])
    assert wbdetr("cards", "read", labelled_boxes.paths[0], **models) == 0
    assert "LOW CONFIDENCE" in capsys.readouterr().out


def test_a_stopped_generate_leaves_no_dataset(monkeypatch, capsys):
    write_split = generate._write_split

    def stop_at_val(folder, split, *more):
        if split == "val":
            raise KeyboardInterrupt
        write_split(folder, split, *more)

    monkeypatch.setattr(generate, "_write_split", stop_at_val)
    assert wbdetr("cards", "generate", output_dir="cards", train=3, val=1) == 130
    assert wbdetr("cards", "train", data="cards") == 2 and "never finished" in capsys.readouterr().err


def test_mix_brings_no_val_photo_into_training(cards):
    leaky = shutil.copytree(cards, Path("leaky"))
    shutil.rmtree(leaky / "val2017")
    (leaky / "annotations/instances_val2017.json").unlink()
    shutil.copy(cards / "val2017/val_000001.jpg", leaky / "train2017/again.jpg")
    edit_coco(leaky, "train", lambda coco: coco["images"].append({"id": 99, "file_name": "again.jpg"}))
    training, *_ = _training_data(ReaderConfig(data=str(cards), mix="leaky"), None)
    names = {path.partition("leaky/train2017/")[2] for path in training.table.paths}
    assert "train_000001.jpg" in names and "again.jpg" not in names
