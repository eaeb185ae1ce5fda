"""CSV tables: a row for each box, as TensorFlow, Roboflow and Kaggle have, or Global Wheat's row for each image."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from ...util.errors import UserError, some
from ...util.files import read_text
from ...util.structures import Size
from .draft import Draft
from .finding import find_images, neighbours
from .listing import Listing, folder_of, head_of
from .naming import split_named
from .parsing import number, reading, stated_size

# Column names, in lower case and as letters and digits alone. Of those that mean the same, the first counts.
IMAGE = ("filename", "imagename", "imagepath", "filepath", "imagefile", "image", "file", "path", "img", "imageid")
CLASS = ("classname", "labelname", "categoryname", "class", "label", "category", "species", "name", "type", "tag")
SPLIT = ("split", "subset", "set")
CORNERS = (("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom"))
CORNER_AND_SIDES = ("bboxx", "bboxy", "bboxwidth", "bboxheight")
WHEAT_2020, WHEAT_2021 = "bbox", "boxesstring"
UNCLEAR = (("x", "y", "w", "h"), ("x", "y", "width", "height"))  # x and y may be a corner or the centre.
LAYOUTS = (*CORNERS, CORNER_AND_SIDES, (WHEAT_2020,), (WHEAT_2021,), *UNCLEAR)
KNOWN = {*IMAGE, *SPLIT, *chain(*LAYOUTS), "imagewidth", "imageheight", "source", "domain"}
HEADER_WITHIN = 4096
Row = dict[str, str]
Box = Sequence[float]


def find(listing: Listing) -> list[list[str]]:
    files = [path for path in listing.files(".csv", ".tsv") if _header(head_of(path, HEADER_WITHIN).decode("latin-1"))]
    return listing.by_split_family(files)


def read(files: list[str], listing: Listing, draft: Draft) -> None:
    split_of_folder: dict[str, str] = {}
    for path in files:
        by_split: dict[str, dict[str, tuple[Size, list[tuple[int, Box]]]]] = {}
        file_split = listing.split_of_file(path)
        for line, row in _rows(path):
            with reading(f"{path}, line {line}", "a table of boxes"):
                size = stated_size(
                    row.get("imageheight") or row.get("height"), row.get("imagewidth") or row.get("width")
                )
                images = by_split.setdefault(split_named(_cell(row, SPLIT) or "") or file_split, {})
                if not (name := _cell(row, IMAGE)):
                    raise ValueError("the row names no image")
                images.setdefault(name, (size, []))[1].extend(
                    (draft.label_of(_class(row, path, draft)), box) for box in _boxes(row)
                )
        for split, images in by_split.items():
            for name, found in zip(images, find_images(list(images), path, split, listing, draft), strict=True):
                if not found:
                    draft.add_missing(name, split)
                    continue
                image = draft.add_image(found, split, images[name][0], source=path)
                for label, box in images[name][1]:
                    draft.add_object(image, label, box)
                if WHEAT_2021 not in row:  # A row for each box leaves no way to list an image without any.
                    split_of_folder.setdefault(folder_of(found), split)
    for path in neighbours(draft.paths, listing):
        if folder_of(path) in split_of_folder:
            draft.bare.append(draft.add_image(path, split_of_folder[folder_of(path)]))
    draft.number_classes()


def _columns(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in cells]


def _header(text: str) -> tuple[int, str] | None:
    """The number of lines above the header, and its delimiter."""
    for above, line in enumerate(text[:HEADER_WITHIN].splitlines()):
        columns = set(_columns(line.split(delimiter := max(",;\t|", key=line.count))))
        if columns.intersection(IMAGE) and any(map(columns.issuperset, LAYOUTS)):
            return above, delimiter
    return None


def _rows(path: str) -> Iterator[tuple[int, Row]]:
    """Line numbers and rows, below the header."""
    text = read_text(path)
    if (header := _header(text)) is None:
        raise UserError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.")
    above, delimiter = header
    lines = io.StringIO("".join(text.splitlines(keepends=True)[above:]), newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        columns = _columns(next(reader))
        if twice := [name for name in columns if name and columns.count(name) > 1]:
            raise csv.Error(f"two columns are called {twice[0]}")
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(columns) :]):
                raise csv.Error("there are more cells than columns, so one with a comma may lack its quotes")
            if any(cells) and _columns(cells[:2]) != columns[:2]:  # Tables that were joined repeat their header.
                yield above + reader.line_num, dict(zip(columns, cells + [""] * len(columns), strict=False))
    except csv.Error as error:
        raise UserError(f"{path}, line {above + reader.line_num}: {error}.") from None


def _cell(row: Row, names: Sequence[str]) -> str | None:
    return next((row[name] for name in names if name in row), None)


def _class(row: Row, path: str, draft: Draft) -> str:
    name = _cell(row, [*CLASS, *(column for column in row if column.startswith(("class", "cls", "label", "categor")))])
    if name is not None:
        return name
    name = "wheat" if WHEAT_2020 in row or WHEAT_2021 in row else "object"
    if unread := [column for column in row if column and column not in KNOWN]:
        draft.warn_once(f"All boxes in {path} are called {name}. If {some(unread)} holds classes, call it class.")
    return name


def _boxes(row: Row) -> list[Box]:
    """xyxy. A row with empty cells for its box lists an image with no objects."""
    layout = next(layout for layout in LAYOUTS if all(column in row for column in layout))
    if layout in UNCLEAR:
        raise ValueError("x and y may be a corner or the centre. Give xmin, ymin, xmax and ymax")
    if number(_cell(row, ("rotation", "angle")) or 0):
        raise ValueError("a table does not say which way its angles turn. Export rotated boxes as CVAT XML or COCO")
    cells = [row[column] for column in layout]
    if layout == (WHEAT_2021,):
        return [_four_numbers(part) for part in cells[0].split(";") if part.strip().lower() not in ("", "no_box")]
    if not "".join(cells).strip("[]"):
        return []
    x, y, third, fourth = _four_numbers(cells[0]) if layout == (WHEAT_2020,) else map(number, cells)
    return [(x, y, third, fourth) if layout in CORNERS else (x, y, x + third, y + fourth)]


def _four_numbers(text: str) -> Box:
    if len(words := re.findall(r"[^\s,;\[\]()]+", text)) != 4:
        raise ValueError(f"a box must be four plain numbers, not {text[:60]!r}")
    return list(map(number, words))
