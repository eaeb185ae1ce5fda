"""YOLO text labels: a file for each image, and a row for each object."""

import os
import re
from collections.abc import Sequence

from ...util.errors import UserError
from ...util.files import read_text
from ..headers import map_files
from .draft import UNSPLIT, Draft
from .finding import by_image, neighbours, pair_with_images, swapped
from .listing import Listing, folder_of, head_of, is_inside
from .naming import suffix_of
from .yolo_description import class_lists, describe, yaml_files

MOST_OVERSHOOT = 2  # Fractions beyond this can only be pixels.
POSE_MARGIN = 0.02  # Keypoints may lie this far outside their box.
Row = tuple[int, list[float]]  # Its line number; its class and other numbers.


def find(listing: Listing) -> list[list[str]]:
    """Each candidate is the file that names the classes."""
    if described := yaml_files(listing):
        return [[path] for path in described]
    lists = class_lists(listing)
    has_labels = lists and any(listing.has_image(path) or _has_rows(path) for path in listing.files(".txt"))
    return [lists] if has_labels else []


def _has_rows(path: str) -> bool:
    return bool(re.match(rb"\W*[\d.]+([ \t,;]+[-\d.e]+){4}", head_of(path, 200)))


def read(files: list[str], listing: Listing, draft: Draft) -> None:
    draft.relative = True
    has_keypoints = describe(files[0], listing, draft)
    listed = [image for images in draft.lists.values() for image in images]
    texts = _text_files(listed, listing)
    pairs = pair_with_images(texts, listing, draft)
    label_files = by_image(pairs, [path for path in texts if path not in pairs and _has_rows(path)], listing, draft)
    bare = [image for image in dict.fromkeys(listed) if image not in label_files]
    for path in bare if listed else neighbours(list(label_files), listing):
        draft.bare.append(draft.add_image(path, UNSPLIT))

    label_of = {float(category.id): label for label, category in enumerate(draft.classes)}
    outlines = _PoseCheck()
    all_rows = map_files(_read_rows, list(label_files.values()), "Reading labels")
    for (found, path), rows in zip(label_files.items(), all_rows, strict=True):
        image = draft.add_image(found, UNSPLIT, source=path)
        for line, (category, *values) in rows:
            if category not in label_of:
                raise UserError(
                    f"{path}, line {line}: class {category:g} is not among the {len(label_of)} named classes."
                )
            if max(values[:4]) > MOST_OVERSHOOT:
                raise UserError(f"{path}, line {line}: YOLO wants fractions of the image, and these look like pixels.")
            if len(values) == 4 or has_keypoints or (len(values) == 5 and 0 <= values[4] <= 1):  # The fifth is a score.
                x, y, width, height = values[:4]
                draft.add_object(
                    image, label_of[category], (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
                )
            else:
                outlines.add(values, f"{path}, line {line}")
                draft.add_outline(image, label_of[category], [values[i : i + 2] for i in range(0, len(values), 2)])
    outlines.finish()


def _text_files(listed: list[str], listing: Listing) -> list[str]:
    """Those that may be label files. Where a YAML leads out of the dataset's folder, they lie with its images."""
    folders = dict.fromkeys(map(folder_of, listed))
    away = [folder for folder in folders if not is_inside(folder, listing.image_root)]
    texts = [] if away and len(away) == len(folders) else listing.files(".txt")
    for folder in away:
        place = next(filter(os.path.isdir, swapped(folder, ["images"], ["labels"])), folder)
        names = sorted(name for name in os.listdir(place) if suffix_of(name) == ".txt" and not name.startswith("."))
        texts += [os.path.join(place, name) for name in names]
    return list(dict.fromkeys(texts))


def _read_rows(path: str) -> list[Row]:
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = line.split()
        if "," in line or ";" in line:  # Either they separate the numbers, or the comma is a decimal one.
            words = re.split(r",?\s+|;", line.strip())
            words = [word.replace(",", ".") for word in words if word] if len(words) > 1 else line.split(",")
        if not words or words[0].startswith("#"):
            continue
        try:
            values = list(map(float, words))
        except ValueError:
            values = []
        if len(values) < 5:
            raise UserError(
                f"{path}, line {number}: expected `class x y width height` or an outline, not {line[:60]!r}."
            )
        rows.append((number, values))
    return rows


class _PoseCheck:
    """Refuses long rows that are no outlines. A box and its keypoints can have just as many numbers."""

    def __init__(self) -> None:
        self._length, self._all_fit, self._example = 0, True, ""

    def add(self, values: list[float], place: str) -> None:
        if len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2} and any(values[6::3]):
            self._refuse(place)
        if len(values) % 2 or max(values) > MOST_OVERSHOOT:
            raise UserError(
                f"{place} is neither a box, with or without a score, nor an outline in fractions. "
                f"If it is a pose, give kpt_shape in data.yaml."
            )
        # Without visibility flags it takes all the rows to tell: they have one length, and their points lie in their
        # boxes, while as an outline some would have a spike, out to the point that is really a width and a height.
        self._length = self._length or len(values)
        self._all_fit = (
            self._all_fit and len(values) == self._length and any(_fits_box(values, step) for step in (2, 3))
        )
        if self._all_fit and not _is_in_box(values[2:4], values):
            self._example = self._example or place

    def finish(self) -> None:
        if self._all_fit and self._example:
            self._refuse(self._example)

    def _refuse(self, place: str) -> None:
        raise UserError(f"{place} looks like a box with keypoints, not an outline. If so, give kpt_shape in data.yaml.")


def _fits_box(values: list[float], step: int) -> bool:
    """Whether a row can be a box inside the image, and then points inside the box, each of `step` numbers."""
    inside = all(abs(centre - 0.5) + side / 2 <= 0.5 + POSE_MARGIN for centre, side in (values[0:3:2], values[1:4:2]))
    points = (values[i : i + 2] for i in range(4, len(values), step))
    return inside and (len(values) - 4) % step == 0 and all(_is_in_box(each, values) for each in points if any(each))


def _is_in_box(point: Sequence[float], box: Sequence[float]) -> bool:
    return all(abs(point[axis] - box[axis]) <= box[axis + 2] / 2 + POSE_MARGIN for axis in (0, 1))
