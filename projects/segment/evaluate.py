"""`wbdetr segment eval`: adapters beside untuned SAM, in numbers and pictures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ...datasets.formats.discover import announce
from ...datasets.formats.writing import UniqueStems
from ...datasets.holdout import Earlier, is_own_data
from ...datasets.splits import for_scoring
from ...inference.drawing import class_colour, draw_objects, sheet, tint
from ...inference.sources import source_picture
from ...util.checkpoint import load_checkpoint, locate
from ...util.console import Progress, say
from ...util.files import completing, write_json
from . import masks
from .data import Photo, open_masks, photos_in
from .masks import Rle
from .samples import input_size, score
from .segmenter import Segmenter
from .settings import SAM_BASE, AdapterConfig

UNTUNED = "untuned"
PANEL_SIDE, MAX_PICTURES = 400, 50


@dataclass(frozen=True)
class Result:
    name: str
    metrics: dict[str, Any]  # Dice, IoU, rank and targets
    found: dict[str, list[Rle]]  # By photo.


def photos_to_score(data: str, images: str, split: str | None, adapters: Sequence[str]) -> list[Photo]:
    """By default the test split, or else val. Data that is not split is scored whole, unless an adapter saw it."""
    dataset = open_masks(data, images)
    saved = (load_checkpoint(locate(adapter), AdapterConfig.KIND) for adapter in adapters)
    runs = [Earlier(each.split, each.config.get("data", "")) for each in saved if each.split != {}]
    earlier = next((run for run in runs if is_own_data(dataset, data, run)), Earlier({}, ""))
    dataset, name = for_scoring(dataset, data, split or ("test" if dataset.has("test") else "val"), earlier)
    photos = photos_in(announce(dataset).split(name))
    say(f"Scoring {len(photos):,} {name} photos.")
    return photos


def compare(photos: list[Photo], adapters: Sequence[str], folder: Path, best_of_three: bool, **options: Any) -> None:
    """`options` are `Segmenter`'s. Prompts are the boxes around the true masks."""
    adapted = {adapter: Segmenter(adapter, **options) for adapter in adapters}
    base = next((each.description["base"] for each in adapted.values()), SAM_BASE)
    segmenters = {UNTUNED: Segmenter(**{"base": base, **options}), **adapted}
    found: dict[str, dict[str, list[Rle]]] = {name: {} for name in segmenters}
    with Progress("Segmenting") as progress:
        for number, photo in enumerate(photos, 1):
            boxes, plain = list(map(masks.box_of, photo.masks)), segmenters[UNTUNED].embed(photo.path)
            for name, segmenter in segmenters.items():
                description = segmenter.description
                same_encoder = name == UNTUNED or (description["base"], description["targets"]) == (base, "decoder")
                embedded = plain if same_encoder else segmenter.embed(photo.path)
                found[name][photo.path] = segmenter.segment(embedded, boxes, best_of_three)
            progress.show(number / len(photos))
    results = []
    for name, segmenter in segmenters.items():
        metrics = score(photos, found[name]) | {key: segmenter.description[key] for key in ("rank", "targets")}
        results.append(Result(name, metrics, found[name]))
        say(f"Dice {metrics['Dice']:.3f}  IoU {metrics['IoU']:.3f}  {name}")
    with completing(folder):
        _write(photos, results, folder)


def _write(photos: list[Photo], results: list[Result], folder: Path) -> None:
    write_json(folder / "metrics.json", {result.name: result.metrics for result in results}, indent=2)
    stems = UniqueStems()
    for photo in sorted(photos, key=lambda photo: _dice(results[-1], photo))[:MAX_PICTURES]:
        _side_by_side(photo, results).save(folder / f"{stems(photo.path)}.jpg", quality=90)
    if len(results) > 2:
        _plot(results, folder / "dice_by_rank.png")


def _dice(result: Result, photo: Photo) -> float:
    return score([photo], result.found)["Dice"]


def _side_by_side(photo: Photo, results: list[Result]) -> Image.Image:
    picture, panels = source_picture(photo.path), [("labelled", photo.masks)]
    for result in results:
        name = "{targets} rank {rank}".format(**result.metrics) if result.metrics["rank"] else UNTUNED
        panels.append((f"{name}: {_dice(result, photo):.3f}", result.found[photo.path]))

    def panel(caption: str, rles: list[Rle]) -> Image.Image:
        small = draw_masks(picture.copy(), rles).resize(input_size(photo.size, PANEL_SIDE)[::-1])
        return draw_objects(small, [[0, 0, *small.size]], [caption], [(225, 225, 225)])

    return sheet((panel(*each) for each in panels), columns=3)


def draw_masks(picture: Image.Image, rles: Sequence[Rle]) -> Image.Image:
    for number, rle in enumerate(rles, 1):
        tint(picture, masks.decode(rle), class_colour(number))
    return picture


def _plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    untuned, *adapted = (result.metrics for result in results)
    curves = defaultdict(list)
    for metrics in sorted(adapted, key=lambda metrics: metrics["rank"]):
        curves[metrics["targets"]].append((metrics["rank"], metrics["Dice"]))
    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes, ranks = figure.subplots(), sorted({metrics["rank"] for metrics in adapted})
    for targets, points in curves.items():
        axes.plot(*zip(*points, strict=True), "o-", label=f"LoRA on {targets}")
    axes.axhline(untuned["Dice"], color="grey", linestyle="--", label=UNTUNED)
    axes.set(xscale="log", xlabel="rank", ylabel="Dice")
    axes.set_xticks(ranks, list(map(str, ranks)))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=130)
