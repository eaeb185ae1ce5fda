"""`wbdetr cards eval`: whole numbers read through the whole pipeline, by viewing angle, and the worst cases."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...datasets.formats.writing import UniqueStems
from ...datasets.geometry import iou_table, pair_in_order
from ...inference.drawing import class_colour, draw_objects, sheet
from ...inference.predictor import Predictor
from ...inference.sources import source_picture
from ...util.console import Progress, aligned
from ...util.files import completing, write_json
from .crops import Crops
from .perspective import viewing_angle
from .pipeline import Card, CardReader, find_cards

ANGLES = (0, 20, 40, 50, 90)
FOUND_IOU = 0.5
WORST_OF_EACH, PANEL_SIDE = 12, 514


@dataclass(frozen=True)
class Outcome:
    """One labelled card."""

    path: str
    number: str
    angle: float  # NaN without labelled corners.
    readings: dict[str, Card]  # By reader. Empty if the detector missed the card.

    def similarity(self, reader: str) -> float:
        """1 for the exact number, and -1 for a card that was not found."""
        return SequenceMatcher(None, self.readings[reader].number, self.number).ratio() if self.readings else -1


def read_all(
    cards: Crops, detector: Predictor, readers: Mapping[str, CardReader], threshold: float | None
) -> tuple[list[Outcome], int]:
    """Also counts the detections that are no card."""
    table, outcomes, false_alarms = cards.table, [], 0
    with Progress("Reading") as progress:
        for image, path in enumerate(table.paths.tolist()):
            rows, boxes = table.rows(image), find_cards(detector, path, threshold)
            iou = iou_table(boxes, table.boxes[rows])
            partner = pair_in_order(iou * (iou >= FOUND_IOU))
            false_alarms += int((partner < 0).sum())
            for place, row in enumerate(rows):
                if number := str(cards.numbers[row]):
                    own, corners = boxes[partner == place], cards.corners[row]
                    readings = {name: card for name, reader in readers.items() for card in reader.read(path, own)}
                    angle = viewing_angle(corners) if np.isfinite(corners).all() else math.nan
                    outcomes.append(Outcome(path, number, angle, readings))
            progress.show(image / len(table))
    return outcomes, false_alarms


def summarise(outcomes: list[Outcome], readers: list[str]) -> dict[str, dict[str, Any]]:
    """For each range of angles: the number of cards, the share found, and the share that each reader read exactly."""
    groups = {
        f"{low} to {high}": [each for each in outcomes if low <= each.angle < high] for low, high in pairwise(ANGLES)
    }
    groups |= {"no corners": [each for each in outcomes if math.isnan(each.angle)], "all": outcomes}
    return {
        title: {"cards": len(group), "found": float(np.mean([bool(each.readings) for each in group]))}
        | {"exact": {name: float(np.mean([each.similarity(name) == 1 for each in group])) for name in readers}}
        for title, group in groups.items()
        if group
    }


def report(outcomes: list[Outcome], false_alarms: int, readers: list[str], folder: Path) -> str:
    """Writes metrics.json and the first reader's worst cases, and returns the table. No text holds a number."""
    summary, first = summarise(outcomes, readers), readers[0]
    wrong = sorted((each for each in outcomes if each.similarity(first) < 1), key=lambda each: each.similarity(first))
    unflagged = sum(each.readings[first].passes_luhn for each in wrong if each.readings)
    metrics, stems = {"by_angle": summary, "false_alarms": false_alarms, "unflagged": unflagged}, UniqueStems()
    # Each stage gets its share, so that many misses do not hide the misreadings.
    missed, misread = ([each for each in wrong if bool(each.readings) == found] for found in (False, True))
    with completing(folder):
        write_json(folder / "metrics.json", metrics, indent=2)
        (folder / "worst").mkdir(mode=0o700)
        for place, outcome in enumerate(missed[:WORST_OF_EACH] + misread[:WORST_OF_EACH], 1):
            _picture(outcome, first).save(folder / "worst" / f"{place:02}-{stems(outcome.path)}.jpg", quality=90)
    rows = [["degrees", "cards", "found", *readers]]
    for title, row in summary.items():
        rows.append(
            [title, f"{row['cards']:,}", *(f"{100 * share:.1f}" for share in (row["found"], *row["exact"].values()))]
        )
    return f"{aligned(rows)}\n{unflagged} wrong numbers passed the Luhn check. {false_alarms} detections were no card."


def _picture(outcome: Outcome, reader: str) -> Image.Image:
    photo, card = source_picture(outcome.path), outcome.readings.get(reader)
    if card:
        caption = f"{outcome.angle:.0f} degrees, confidence {card.confidence:.2f}"
        draw_objects(photo, [card.box.tolist()], [caption], [class_colour(1)], [card.corners.tolist()])
    else:
        draw_objects(photo, [[0, 0, *photo.size]], ["not found"], [class_colour(0)])
    panels = [photo, card.straightened()] if card else [photo]
    for panel in panels:
        panel.thumbnail((PANEL_SIDE, PANEL_SIDE))
    return sheet(panels, columns=2)
