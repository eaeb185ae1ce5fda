"""`wbdetr inspect`: a dataset in numbers and pictures."""

from dataclasses import replace
from random import Random

import numpy as np
from PIL import Image

from ..datasets.dataset import Dataset
from ..datasets.loading.augment import Plan, Resize
from ..datasets.loading.detection import build_augment
from ..datasets.loading.render import Renderer
from ..datasets.statistics import choose_settings
from ..datasets.table import AnnotationTable
from ..datasets.tiles import cut_into_tiles
from ..inference.drawing import class_colour, draw_objects, sheet
from ..settings.config import Config
from ..util.console import aligned
from ..util.errors import UserError

COLUMNS, ROWS, CELL_SIDE = 4, 2, 400
MOST_CAPTIONS = 40


def describe(dataset: Dataset) -> str:
    tables = list(dataset.splits.values())
    if not tables:
        return ""

    def row(title: str, counts: list[int]) -> list[str]:
        return [title, *(f"{count:,}" for count in (*counts, sum(counts)))]

    rows = [
        ["", *dataset.splits, "all"],
        row("images", [len(table) for table in tables]),
        row("  with no objects", [int((table.counts() == 0).sum()) for table in tables]),
        row("boxes", [len(table.labels) for table in tables]),
        row("  crowd regions", [int(table.crowd.sum()) for table in tables]),
    ]
    by_class = np.stack([np.bincount(table.labels, minlength=len(dataset.classes)) for table in tables], axis=1)
    rows += [
        row(f"  {name} (id {id})", counts)
        for (id, name), counts in zip(dataset.classes, by_class.tolist(), strict=True)
    ]

    sides = np.concatenate([table.boxes[:, 2:] - table.boxes[:, :2] for table in tables])
    sizes, counts = np.concatenate([table.sizes for table in tables]), np.concatenate([t.counts() for t in tables])
    spreads = {"image width": sizes[:, 1], "image height": sizes[:, 0], "objects in an image": counts}
    spreads |= {"box width": sides[:, 0], "box height": sides[:, 1]} if len(sides) else {}
    spread_rows = [["", "least", "5%", "median", "95%", "most"]]
    for title, values in spreads.items():
        spread_rows.append([title, *(f"{value:,.0f}" for value in np.percentile(values, [0, 5, 50, 95, 100]))])
    return f"\n{aligned(rows)}\n\n{aligned(spread_rows)}"


def sample_sheet(dataset: Dataset, config: Config) -> Image.Image | None:
    """Rows of images as they are, each above the same images as training shows them. None if there is none to show."""
    table = next((table for table in dataset.splits.values() if table.counts().any()), None)
    if table is None:
        return None
    table = cut_into_tiles(table, config.tile)
    augment = build_augment(table, replace(config, **choose_settings(config, table)))
    random, plain, renderer = Random(config.seed), Resize(table, CELL_SIDE, CELL_SIDE), Renderer(table)
    pairs = []
    for image in random.sample(range(len(table)), min(len(table), COLUMNS * ROWS)):
        try:
            pairs.append([_picture(renderer, table, plan) for plan in (plain(image), augment(image, random, 0.0))])
        except UserError as error:
            dataset.unreadable[str(table.paths[image])] = str(error)
    columns = min(COLUMNS, len(pairs))
    rows = [pairs[start : start + columns] for start in range(0, len(pairs) - columns + 1, columns or 1)]
    return sheet((pair[kind] for row in rows for kind in (0, 1) for pair in row), columns) if pairs else None


def _picture(renderer: Renderer, table: AnnotationTable, plan: Plan) -> Image.Image:
    pixels, objects = renderer.render(plan)
    scale = CELL_SIDE / max(plan.size)
    picture = Image.fromarray(pixels.numpy()).resize([max(1, round(side * scale)) for side in plan.size[::-1]])
    classes = [table.classes[label] for label in objects.labels.tolist()]
    captions = [category.name if len(classes) <= MOST_CAPTIONS else "" for category in classes]
    points = None if objects.points is None else (objects.points * scale).tolist()
    colours = [class_colour(each.id) for each in classes]
    return draw_objects(picture, (objects.boxes * scale).tolist(), captions, colours, points)
