"""Pascal VOC XML, one file for each image. Corners are taken as written, and `difficult` objects count like others."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ...util.errors import UserError
from ...util.structures import Size
from ..headers import map_files
from .draft import UNSPLIT, Draft
from .finding import pair_by_either_name
from .listing import Listing, folder_of, head_of
from .parsing import number, read_xml, reading, stated_size, text_at


class Labels(NamedTuple):
    image_name: str
    size: Size
    objects: list[tuple[str, Sequence[float], float]]  # Class, xyxy and clockwise degrees.


def find(listing: Listing) -> list[list[str]]:
    """All the XML in each folder that holds a VOC file, so that a damaged one is refused and not passed over."""
    folders: set[str] = set()
    for path in listing.files(".xml"):
        if folder_of(path) not in folders and re.search(rb"(?i)<annotation[\s>]", head_of(path, 1000)):
            folders.add(folder_of(path))
    return [[path for path in listing.files(".xml") if folder_of(path) in folders]] if folders else []


def read(files: list[str], listing: Listing, draft: Draft) -> None:
    labels = dict(zip(files, map_files(_read_file, files, "Reading labels"), strict=True))
    names = {path: each.image_name for path, each in labels.items()}
    for found, path in pair_by_either_name(names, listing, draft).items():
        image = draft.add_image(found, UNSPLIT, labels[path].size, source=path)
        for name, box, degrees in labels[path].objects:
            draft.add_rotated(image, draft.label_of(name), box, degrees)
    draft.number_classes()


def _read_file(path: str) -> Labels:
    root = read_xml(path)
    if root.tag != "annotation":
        raise UserError(f"{path} lies among Pascal VOC files, but holds <{root.tag}> and not <annotation>.")
    with reading(path, "Pascal VOC"):
        size = stated_size(text_at(root, "size/height"), text_at(root, "size/width"))
        return Labels(text_at(root, "filename"), size, list(map(_read_object, root.iterfind("object"))))


def _read_object(entry: Element) -> tuple[str, Sequence[float], float]:
    def numbers(box: str, *names: str) -> list[float]:
        return [number(required(f"{box}/{name}")) for name in names]

    def required(place: str) -> str:
        if not (text := text_at(entry, place)):
            raise KeyError(place)
        return text

    if entry.find("robndbox") is not None:  # roLabelImg
        x, y, width, height, radians = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        return required("name"), (x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(radians)
    degrees = number(text_at(entry, "attributes/attribute[name='rotation']/value") or 0)  # CVAT
    return required("name"), numbers("bndbox", "xmin", "ymin", "xmax", "ymax"), degrees
