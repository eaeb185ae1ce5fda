"""Pascal VOC XML, one file for each image. Corners are taken as written, and `difficult` objects count like others."""

import os
import re
from xml.etree import ElementTree

from ...util.console import Progress
from ...util.errors import UserError, some
from ...util.structures import Category
from .draft import UNSPLIT, Draft
from .listing import Listing, folder_of, name_key

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def find(listing: Listing) -> list[list[str]]:
    """All the XML in each folder that holds a VOC file, so that a damaged one is refused and not passed over."""
    folders: set[str] = set()
    for path in listing.files(".xml"):
        if folder_of(path) not in folders:
            with open(path, "rb") as file:
                if re.search(rb"(?i)<annotation[\s>]", file.read(1000).replace(b"\0", b"")):
                    folders.add(folder_of(path))
    return [[path for path in listing.files(".xml") if folder_of(path) in folders]] if folders else []


def read(files: list[str], listing: Listing) -> Draft:
    draft, listed = Draft(), listing.listed_splits()
    sources: dict[str, str] = {}
    objects = []
    with Progress("Reading labels") as progress:
        for number, path in enumerate(files):
            root = _parse(path)
            split = listing.split_of_folder(path)
            # Files are often renamed after labelling, so their own names count for more than <filename>.
            names = (os.path.basename(path), (root.findtext("filename") or "").strip())
            found = next(filter(None, (listing.find_image(name, path, split) for name in names if name)), None)
            split = split or (found and listing.split_of_folder(found)) or listed.get(name_key(path), UNSPLIT)
            if found is None:
                draft.add_missing(f"the image for {listing.relative(path)}", split)
                continue
            if sources.setdefault(found, path) != path:
                raise UserError(
                    f"{sources[found]} and {path} both label {found}. Remove one, or add the missing image."
                )
            height, width = (round(_number(root, f"size/{side}", path, default="0")) for side in ("height", "width"))
            image = draft.add_image(found, split, (height, width))
            for entry in root.iterfind("object"):
                if not (name := (entry.findtext("name") or "").strip()):
                    raise UserError(f"{path}: an <object> has no <name>.")
                objects.append((image, name, [_number(entry, f"bndbox/{corner}", path) for corner in CORNERS]))
            progress.show(number / len(files))

    label_of = {name: label for label, name in enumerate(sorted({name for _, name, _ in objects}))}
    draft.classes = [Category(label + 1, name) for name, label in label_of.items()]
    for image, name, corners in objects:
        draft.add_object(image, label_of[name], corners)
    folders = {folder_of(image) for image in sources}
    if bare := [
        os.path.basename(path) for path in listing.images if folder_of(path) in folders and path not in sources
    ]:
        draft.warnings.append(f"{len(bare):,} of the images have no XML file and are left out: {some(bare)}.")
    return draft


def _parse(path: str) -> ElementTree.Element:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not valid XML, or not in the encoding that it states: {error}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise UserError(f"{path} lies among Pascal VOC files, but holds <{root.tag}> and not <annotation>.")
    return root


def _number(element: ElementTree.Element, place: str, path: str, default: str = "") -> float:
    text = (element.findtext(place) or "").strip() or default
    # A comma is a decimal one, unless it could also be marking thousands.
    decimal = text if re.fullmatch(r"\d{1,2},\d{3}", text) else text.replace(",", ".")
    try:
        return float(decimal)
    except ValueError:
        raise UserError(f"{path}: <{place}> must be a plain number, not {text!r}.") from None
