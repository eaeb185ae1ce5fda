"""Files of results that are valid after every addition, so that nothing which stops a job loses what it has done."""

import codecs
import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from ...inference.detections import Detections
from ...util.console import aligned
from ...util.errors import UserError
from ...util.files import csv_text


class GrowingFile:
    """Each addition takes the place of the `ending`, and brings it along. One that fails is taken back."""

    def __init__(self, path: Path, start: bytes, ending: bytes = b"") -> None:
        self.path, self.count, self._start, self._ending, self._length = path, 0, start, ending, 0

    def __enter__(self) -> Self:
        self._file = self.path.open("wb", buffering=0)
        self._write(self._start)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _write(self, addition: bytes) -> None:
        try:
            self._file.seek(self._length)
            rest = addition + self._ending
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException as error:
            self._take_back()
            if not isinstance(error, OSError):
                raise
            raise UserError(
                f"Cannot write {self.path}: {error.strerror}. It keeps the first {self.count:,} results."
            ) from None
        self._length += len(addition)

    def _take_back(self) -> None:
        """Within the bytes that the file had, so it works on a full disk."""
        if not self._length:
            self._file.close()
            os.unlink(self.path)
            return
        self._file.truncate(self._length + len(self._ending))
        self._file.seek(self._length)
        self._file.write(self._ending)


class JsonList(GrowingFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, b"[", b"\n]\n")

    def append(self, entry: object) -> None:
        self._write((b",\n" if self.count else b"\n") + json.dumps(entry).encode())
        self.count += 1


class CountsTable(GrowingFile):
    """A CSV file with a row for each image and a column for each class, after its file and the `places` in that."""

    def __init__(self, path: Path, places: Sequence[str], names: Sequence[str], files: Sequence[str]) -> None:
        mark = b"" if all(map(str.isascii, (*names, *files))) else codecs.BOM_UTF8  # Or Excel garbles accents.
        super().__init__(path, mark + _row(["file", *places, *names]))
        self._places, self._names = places, names

    def append(self, found: Detections) -> None:
        counts = found.counts()
        places = ["" if (value := getattr(found, place)) is None else value for place in self._places]
        self._write(_row([found.source, *places, *(counts[name] for name in self._names)]))
        self.count += 1


def _row(cells: Sequence[object]) -> bytes:
    return csv_text([cells]).encode(errors="backslashreplace")


class Totals:
    """The whole job's counts."""

    def __init__(self) -> None:
        self.pictures, self.detections = 0, Counter[str]()
        self._votes: dict[tuple[str | None, int], Counter[str]] = defaultdict(Counter)

    def add(self, found: Detections) -> None:
        self.pictures += 1
        self.detections.update(found.names)
        for name, track_id in zip(
            found.names, [] if found.track_ids is None else found.track_ids.tolist(), strict=False
        ):
            if track_id >= 0:  # Each video has its own ids.
                self._votes[None if found.frame is None else found.source, track_id][name] += 1

    def different(self) -> Counter[str]:
        """The tracked objects, each under the class that it was given most often."""
        return Counter(votes.most_common(1)[0][0] for votes in self._votes.values())

    def describe(self, tracked: bool) -> str:
        different = self.different()
        rows = [[name, f"{count:,}", f"{different[name]:,}"] for name, count in self.detections.most_common()]
        return aligned([row[: 3 if tracked else 2] for row in (["class", "found", "different"], *rows)])
