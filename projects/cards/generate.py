"""`wbdetr cards generate`: fake photos of fake cards, in the COCO layout. Each follows from the seed and its name."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter, ImageFont

from ...datasets.formats.listing import image_files, walk
from ...datasets.formats.naming import suffix_of
from ...datasets.formats.writing import require_empty
from ...datasets.headers import read_headers
from ...datasets.holdout import held_out
from ...datasets.images import load_square
from ...datasets.scoring.evaluator import as_keypoints
from ...inference.ahead import ahead
from ...util.console import Progress
from ...util.errors import UserError
from ...util.files import completing, write_json
from . import design
from .numbers import random_number
from .perspective import SQUARE, homography, seen_from

LONG_SIDE, SHORT_SIDE = 640, 480
MAX_TILT, MAX_ROLL = 60, 25  # degrees
EMPTY_SHARE, PLAIN_BACKGROUND_SHARE, UPRIGHT_PHOTO_SHARE = 0.03, 0.2, 0.2
CATEGORY = {"id": 1, "name": "card", "keypoints": ["top_left", "top_right", "bottom_right", "bottom_left"]}


def generate(folder: Path, counts: dict[str, int], backgrounds: str = "", fonts: str = "", seed: int = 0) -> None:
    """A fifth of the backgrounds, chosen by name, appear in val and never in train."""
    require_empty(folder)
    paths, all_fonts = image_files(backgrounds) if backgrounds else [], design.own_fonts() + _fonts_in(fonts)
    if len(paths) == 1 and all(counts.values()):
        raise UserError("--backgrounds needs at least two photos, so that train and val do not share one.")
    is_val = held_out(paths) if all(counts.values()) else [bool(counts["val"])] * len(paths)
    if unreadable := read_headers(paths, np.ones(len(paths), dtype=bool)).unreadable:
        raise UserError("\n".join(list(unreadable.values())[:5]))
    with completing(folder):
        for split, count in counts.items():
            own = [path for path, in_val in zip(paths, is_val, strict=True) if in_val == (split == "val")]
            if count:
                _write_split(folder, split, count, own, all_fonts, seed)


def _fonts_in(folder: str) -> list[str]:
    fonts = [path for path in walk(Path(folder).expanduser()) if suffix_of(path) in (".ttf", ".otf")] if folder else []
    if folder and not fonts:
        raise UserError(f"There are no .ttf or .otf fonts in {folder}.")
    for path in fonts:
        try:
            face = ImageFont.truetype(path, 24)
        except OSError:
            raise UserError(f"{path} is not a font that Pillow can read.") from None
        if len({bytes(face.getmask(digit)) for digit in "0123456789"}) < 10:
            raise UserError(f"The font {path} lacks some of the digits.")
    return fonts


def _write_split(folder: Path, split: str, count: int, backgrounds: list[str], fonts: list[str], seed: int) -> None:
    def make(image_id: int) -> tuple[dict[str, Any], dict[str, Any] | None]:
        random, name = Random(f"{seed} {split} {image_id}"), f"{split}_{image_id:06}.jpg"
        photo, card = photograph(random, backgrounds, fonts)
        photo.save(folder / f"{split}2017" / name, quality=random.randint(60, 92))
        return {"id": image_id, "file_name": name, "width": photo.width, "height": photo.height}, card

    (folder / f"{split}2017").mkdir(parents=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    with Progress(f"Generating {split}") as progress:
        for image, card in ahead(make, range(1, count + 1)):
            images.append(image)
            if card:
                annotations.append({"id": len(annotations) + 1, "image_id": image["id"], "category_id": 1, **card})
            progress.show(len(images) / count)
    coco = {"info": {"description": "Generated specimen cards"}, "categories": [CATEGORY], "images": images}
    write_json(folder / "annotations" / f"instances_{split}2017.json", coco | {"annotations": annotations})


def photograph(
    random: Random, backgrounds: Sequence[str], fonts: Sequence[str]
) -> tuple[Image.Image, dict[str, Any] | None]:
    """A photo, and its card's COCO fields if it has one."""
    size = (SHORT_SIDE, LONG_SIDE) if random.random() < UPRIGHT_PHOTO_SHARE else (LONG_SIDE, SHORT_SIDE)
    photo = _background(random, backgrounds, size)
    if random.random() < EMPTY_SHARE:
        return _add_camera_effects(photo, random, np.array(size) / 2), None
    number, corners = random_number(random, random.choice((16, 16, 16, 15))), _place(random, np.array(size))
    low, high = corners.min(0), corners.max(0)
    origin, extent = np.floor(low).astype(int), np.ceil(high - np.floor(low)).astype(int)
    matrix = homography(corners - origin, (SQUARE + 1) / 2 * [design.WIDTH, design.HEIGHT])
    card = design.draw_card(random, number, fonts).transform(
        tuple(extent), Image.Transform.PERSPECTIVE, matrix.ravel()[:8].tolist(), Image.Resampling.BILINEAR
    )
    shadow = card.getchannel("A").point(lambda alpha: alpha // 3)
    photo.paste((0, 0, 0), tuple(origin + np.array([random.randint(-5, 5), random.randint(0, 7)])), shadow)
    photo.paste(card, tuple(origin), card)
    box = np.concatenate([low, high - low]).round(2).tolist()
    fields = {"bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "number": number}
    glare_at = low + (high - low) * [random.random(), random.random()]
    return _add_camera_effects(photo, random, glare_at), fields | as_keypoints(corners.tolist())


@lru_cache(maxsize=256)
def _background_photo(path: str) -> Image.Image:
    return Image.fromarray(load_square(path, LONG_SIDE).numpy())


def _background(random: Random, paths: Sequence[str], size: tuple[int, int]) -> Image.Image:
    if not paths or random.random() < PLAIN_BACKGROUND_SHARE:
        return design.blotches(random, size)
    zoom = random.uniform(0.4, 1)
    x, y = (random.uniform(0, LONG_SIDE - zoom * side) for side in size)
    square = _background_photo(random.choice(paths)).transpose(random.choice(list(Image.Transpose)))
    return square.resize(size, Image.Resampling.BILINEAR, (x, y, x + zoom * size[0], y + zoom * size[1]))


def _place(random: Random, size: np.ndarray) -> np.ndarray:
    """Corners that all lie in the photo."""
    tilt, roll = math.radians(random.uniform(0, MAX_TILT)), math.radians(random.uniform(-MAX_ROLL, MAX_ROLL))
    corners = seen_from(tilt, random.uniform(0, math.tau), roll, distance=random.uniform(5, 12))
    corners *= min(random.uniform(95, 170), *(0.96 * size / np.ptp(corners, axis=0)))  # Half the card's height.
    room = size - np.ptp(corners, axis=0)
    return (corners - corners.min(0) + room * [random.random(), random.random()]).round(2)


def _add_camera_effects(photo: Image.Image, random: Random, glare_at: np.ndarray) -> Image.Image:
    """Blur, uneven light, glare and noise."""
    if random.random() < 0.6:
        photo = photo.filter(ImageFilter.BoxBlur(random.uniform(0.3, 1.5)))
    x, y = (
        torch.exp(-(((torch.arange(side) - centre) / random.uniform(30, 160)) ** 2))
        for side, centre in zip(photo.size, glare_at.tolist(), strict=True)
    )
    glare = (y[:, None] * x * random.choice((0, random.uniform(0.2, 0.75))))[..., None]
    corners = torch.tensor([random.uniform(0.6, 1.15) for _ in range(4)]).view(1, 1, 2, 2)
    light = F.interpolate(corners, photo.size[::-1], mode="bilinear", align_corners=True)[0, 0, ..., None]
    noise = np.random.default_rng(random.getrandbits(63)).random(light.shape, dtype=np.float32)
    offset = 255 * glare + (torch.from_numpy(noise) - 0.5) * random.uniform(0, 28)
    values = torch.addcmul(offset, torch.from_numpy(np.array(photo)), light * (1 - glare))
    return Image.fromarray(values.clamp_(0, 255).byte().numpy())
