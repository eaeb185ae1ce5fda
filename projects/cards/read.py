"""`wbdetr cards read`. A number goes to standard output and, if a folder is given, there. Never into a message."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...datasets.formats.writing import UniqueStems
from ...inference.predictor import Predictor
from ...util.console import say
from ...util.files import completing
from ...workflows.failures import Failures, each_photo
from ...workflows.predict.outputs import JsonList
from .pipeline import Card, CardReader, find_cards


def read_photos(
    paths: Sequence[str], detector: Predictor, reader: CardReader, threshold: float | None, folder: Path | None
) -> None:
    """Prints each photo's cards, and saves them before the next photo is begun."""
    stems, failures = UniqueStems(), Failures()

    def read(path: str) -> tuple[list[Card], list[dict[str, Any]]]:
        cards, stem = reader.read(path, find_cards(detector, path, threshold)), stems(path)
        rows = [card.to_dict() for card in cards]
        for number, (card, row) in enumerate(zip(cards, rows, strict=True), 1):
            if folder:
                row["picture"] = f"{stem}-{number}.jpg"
                card.straightened().save(folder / row["picture"], quality=92)
        return cards, rows

    results = each_photo(paths, read, "Reading", failures)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)  # Card numbers are private.
        with completing(folder), JsonList(folder / "cards.json") as index:
            for path, (cards, rows) in results:
                index.append({"file": path, "cards": rows})
                _print(path, cards)
    else:
        for path, (cards, _) in results:
            _print(path, cards)
    failures.check()


def _print(path: str, cards: list[Card]) -> None:
    for card in cards:
        corners = " ".join(f"{x:.0f},{y:.0f}" for x, y in card.corners)
        flag = "" if card.is_trusted else "  LOW CONFIDENCE" if card.passes_luhn else "  FAILS THE LUHN CHECK"
        say(f"{path}  {card.number or '(no number)'}  confidence {card.confidence:.2f}  corners {corners}{flag}")
    if not cards:
        say(f"{path}  no card")
