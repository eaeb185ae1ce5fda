"""`wbdetr cards read`. A number goes to standard output and, if a folder is given, there. Never into a message."""

from collections.abc import Sequence
from pathlib import Path

from ...datasets.formats.writing import UniqueStems
from ...inference.predictor import Predictor
from ...util.console import say, warn
from ...util.errors import UserError
from ...util.files import write_json
from .pipeline import CardReader, find_cards


def read_photos(
    paths: Sequence[str], detector: Predictor, reader: CardReader, threshold: float | None, folder: Path | None
) -> int:
    """Returns how many files failed."""
    entries, stems = [], UniqueStems()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)  # Other users of the machine have no business with it.
    for path in paths:
        try:
            cards = reader.read(path, find_cards(detector, path, threshold))
        except UserError as error:
            warn(str(error))
            continue
        stem, rows = stems(path), [card.to_dict() for card in cards]
        for place, (card, row) in enumerate(zip(cards, rows, strict=True), 1):
            corners = " ".join(f"{x:.0f},{y:.0f}" for x, y in card.corners)
            check = "" if card.passes_luhn else "  FAILS THE LUHN CHECK"
            say(f"{path}  {card.number or '(no number)'}  confidence {card.confidence:.2f}  corners {corners}{check}")
            if folder:
                row["picture"] = f"{stem}-{place}.jpg"
                card.straightened().save(folder / row["picture"], quality=92)
        if not cards:
            say(f"{path}  no card")
        entries.append({"file": path, "cards": rows})
    if folder:
        write_json(folder / "cards.json", entries)
    return len(paths) - len(entries)
