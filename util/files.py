"""Reads the user's files with errors that name them, and writes ours so that a crash leaves the old one whole."""

import csv
import io
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import yaml

from .errors import UserError

UNFINISHED = "UNFINISHED.txt"
FORMULA_STARTS = ("=", "+", "-", "@")


def read_text(path: Path | str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:  # Twice as fast as text mode, which shows on 100,000 label files.
            return file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path, **options: Any) -> Any:
    try:
        return json.loads(read_text(path), **options)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON, and may be cut short: {error}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be read.") from None


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, so that `1e-4` and a class called `no` survive, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a mapping whose plain values are all text."""
    try:
        values = yaml.load(read_text(path), _TextLoader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be read.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of the form `name: value`.")
    return values


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Gives a file that takes the place of `path` only once it is completely on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Any earlier copy is unchanged.") from None
    finally:
        if partial.is_file():
            partial.unlink()


@contextmanager
def completing(folder: Path) -> Iterator[None]:
    """Marks a folder as unfinished until the block has succeeded, so that even a killed job leaves it plainly so."""
    marker = folder / UNFINISHED
    outermost = not marker.exists()
    write_text(marker, "This folder is still being written, or its job was stopped. Some of its files are missing.\n")
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot finish {folder}: {error.strerror or error}.") from None
    if outermost:
        marker.unlink()


def new_folder(kind: str) -> Path:
    """Makes a folder under runs/ that no other process has."""
    for attempt in itertools.count(1):
        folder = Path("runs", time.strftime(f"{kind}-%Y%m%d-%H%M%S") + (f"-{attempt}" if attempt > 1 else ""))
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        # A file name that is not UTF-8 becomes an escape, which JSON reads back as the same name.
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=indent) + "\n")


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """CSV in which text stays text: what a spreadsheet would run as a formula gets an apostrophe before it."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS) else cell

    csv.writer(text := io.StringIO()).writerows(map(inert, row) for row in rows)
    return text.getvalue()


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = csv_text(rows)
    write_text(path, text if text.isascii() else "\ufeff" + text)  # Without the mark, Excel garbles accents.
