"""The Global Wheat tables: Kaggle's of 2020, with a row for each box, and that of 2021, with a row for each image."""

import csv
import io
import re
from collections.abc import Iterator

from ...util.errors import UserError
from ...util.files import read_text
from ...util.structures import Category, Size
from .draft import Draft
from .listing import Listing, folder_of, split_in

HEADER = re.compile(r"(?im)^.*(image[_ ]?id.*bbox|bbox.*image[_ ]?id|boxes[_ ]?string).*$")
HEADER_WITHIN = 4096
Box = tuple[float, ...]


def find(listing: Listing) -> list[list[str]]:
    def has_header(path: str) -> bool:
        with open(path, "rb") as file:
            return bool(HEADER.search(file.read(HEADER_WITHIN).replace(b"\0", b"").decode("latin-1")))

    return listing.by_split_family([path for path in listing.files(".csv", ".tsv") if has_header(path)])


def read(files: list[str], listing: Listing) -> Draft:
    draft = Draft([Category(1, "wheat")])
    kaggle_folders = {}
    for path in files:
        split = split_in(listing.relative(path))
        images: dict[str, tuple[Size, dict[Box, None]]] = {}  # The 2021 table repeats a few rows: a box counts once.
        row_for_each_box = False
        for line, row in _rows(path):
            row_for_each_box = "bbox" in row
            try:
                name, size, boxes = _parse_2020(row) if row_for_each_box else _parse_2021(row)
            except (KeyError, ValueError) as error:
                cause = f"there is no column {error}" if isinstance(error, KeyError) else error
                raise UserError(f"{path}, line {line}: {cause}.") from None
            images.setdefault(name, (size, {}))[1].update(dict.fromkeys(boxes))
        for name, (size, unique_boxes) in images.items():
            if (found := listing.find_image(name, path, split)) is None:
                draft.add_missing(name, split)
                continue
            image = draft.add_image(found, split, size)
            for box in unique_boxes:
                draft.add_object(image, 0, box)
            if row_for_each_box:
                kaggle_folders[folder_of(found)] = split
    # The 2020 table has no way to list an image without wheat.
    listed = set(draft.paths)
    bare = [path for path in listing.images if folder_of(path) in kaggle_folders and path not in listed]
    for path in bare:
        draft.add_image(path, kaggle_folders[folder_of(path)])
    if bare:
        draft.warnings.append(f"{len(bare):,} of the images have no row in the table, and count as having no wheat.")
    return draft


def _rows(path: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Line numbers and rows, from the header on. Column names lose their case, spaces and underscores."""
    text = read_text(path)
    header = HEADER.search(text)
    if header is None:
        raise UserError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.")
    lines_before = text.count("\n", 0, header.start())
    reader = csv.reader(
        io.StringIO(text[header.start() :]),
        delimiter=max(",;\t|", key=header[0].count),
        skipinitialspace=True,
        strict=True,
    )
    try:
        columns = [re.sub(r"[\s_]", "", name).lower() for name in next(reader)]
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(columns) :]):
                raise csv.Error("there are more cells than columns, so one with boxes may lack its quotes")
            if any(cells):
                yield lines_before + reader.line_num, dict(zip(columns, cells + [""] * len(columns), strict=False))
    except csv.Error as error:
        raise UserError(f"{path}, line {lines_before + reader.line_num}: {error}.") from None


def _four_numbers(text: str) -> Box:
    words = re.findall(r"[^\s,;\[\]()]+", text)
    if len(words) != 4 or not all(re.fullmatch(r"-?\d+(\.\d*)?", word) for word in words):
        raise ValueError(f"a box must be four plain numbers, not {text[:60]!r}")
    return tuple(map(float, words))


def _side(text: str) -> int:
    if not re.fullmatch(r"\d*([.,]0{1,2})?|\d\.\d+[eE]\+\d\d?", text):
        raise ValueError(f"an image's width and height must be plain whole numbers, not {text!r}")
    return round(float(text.replace(",", ".") or 0))


def _parse_2020(row: dict[str, str]) -> tuple[str, Size, list[Box]]:
    size = _side(row.get("height", "")), _side(row.get("width", ""))
    boxes = [_four_numbers(row["bbox"])] if row["bbox"] else []
    return row["imageid"], size, [(x, y, x + width, y + height) for x, y, width, height in boxes]


def _parse_2021(row: dict[str, str]) -> tuple[str, Size, list[Box]]:
    parts = [part.strip() for part in row["boxesstring"].split(";")]
    return row["imagename"], (0, 0), [_four_numbers(part) for part in parts if part.lower() not in ("", "no_box")]
