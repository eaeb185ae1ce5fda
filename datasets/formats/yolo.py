"""YOLO text labels, with classes from Ultralytics' or Roboflow's data.yaml, a classes.txt or Darknet's obj.names."""

import os
import re
from pathlib import Path
from typing import Any

from ...util.console import Progress
from ...util.errors import UserError, some
from ...util.files import read_text, read_yaml
from ...util.structures import Category
from .draft import MODEL_LABELLED, UNSPLIT, Draft
from .listing import SPLIT_WORDS, Listing, folder_of, name_key, parts_of, read_lines, split_in, suffix_of

YAML = (".yaml", ".yml")
NOT_LABELS = ("classes", "readme", "license", "notes")
MOST_OVERSHOOT = 2  # Fractions beyond this can only be pixels.


def find(listing: Listing) -> list[list[str]]:
    """Each candidate is the file that names the classes."""
    if described := [path for path in listing.files(*YAML) if re.search(r"(?im)^\W*names\W*:", read_text(path))]:
        return [[path] for path in described]
    texts = listing.files(".txt")
    lists = listing.files(".names", ".labels") + [path for path in texts if name_key(path) == "classes"]
    if not lists or not any(_is_label_file(path, listing) for path in texts):
        return []
    # labelImg leaves a copy in each split's folder.
    return [[path] for path in {tuple(read_lines(path)): path for path in reversed(lists)}.values()]


def _is_label_file(path: str, listing: Listing) -> bool:
    if listing.has_image(path):
        return True
    if name_key(path).startswith(NOT_LABELS) or name_key(path) in SPLIT_WORDS:
        return False
    with open(path, "rb") as file:
        return bool(re.match(rb"\W*[\d.]+(\s+[-\d.e]+){4}", file.read(200)))


def read(files: list[str], listing: Listing) -> Draft:
    source = files[0]
    is_yaml = suffix_of(source) in YAML
    description = {key.lower(): value for key, value in read_yaml(Path(source)).items()} if is_yaml else {}
    classes = _described_classes(description, source) if is_yaml else _listed_classes(source)
    draft = Draft(classes, relative=True, model_labelled=MODEL_LABELLED in str(description.get("description")))
    label_of = {category.id: label for label, category in enumerate(classes)}

    label_files, lost = _pair_with_images(listing)
    splits = _described_splits(description, source, listing, draft) or _guessed_splits(label_files, listing)
    labelled_splits = {split for image, split in splits.items() if image in label_files}
    for path in lost:
        draft.add_missing(f"the image for {listing.relative(path)}", listing.split_of_folder(path))
    # A test folder with no labels at all is there to be predicted, not scored.
    splits = {image: split for image, split in splits.items() if split != "test" or split in labelled_splits}
    with Progress("Reading labels") as progress:
        for number, (path, split) in enumerate(splits.items()):
            image = draft.add_image(path, split)
            if path in label_files:
                for label, box in _read_labels(label_files[path], label_of, "kpt_shape" in description):
                    draft.add_object(image, label, box)
            progress.show(number / len(splits))
    if bare := [os.path.basename(path) for path in splits if path not in label_files]:
        draft.warnings.append(f"{len(bare):,} of the images have no label file and count as empty: {some(bare)}.")
    return draft


def _listed_classes(path: str) -> list[Category]:
    names = [line.strip() for line in read_text(path).strip().splitlines()]
    if "" in names:
        raise UserError(
            f"{path} has a blank line after {names[names.index('') - 1]}. Is it a class? Remove or name it."
        )
    return [Category(*pair) for pair in enumerate(names)]


def _described_classes(description: dict[str, Any], path: str) -> list[Category]:
    names = description.get("names")
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ())
    if not pairs or not all(str(number).isdecimal() and isinstance(name, str) for number, name in pairs):
        raise UserError(f"{path}: `names` must be a list of class names, or lines of the form `0: name`.")
    return sorted(Category(int(number), name.strip()) for number, name in pairs)


def _pair_with_images(listing: Listing) -> tuple[dict[str, str], list[str]]:
    """Each image's label file, and the label files that have no image."""
    label_files: dict[str, str] = {}
    lost = []
    for path in listing.files(".txt"):
        if not _is_label_file(path, listing):
            continue
        image = listing.find_image(os.path.basename(path), path, listing.split_of_folder(path))
        if image is None:
            lost.append(path)
        elif label_files.setdefault(image, path) != path:
            raise UserError(
                f"{label_files[image]} and {path} both label {image}. Remove one, or add the missing image."
            )
    return label_files, lost


def _described_splits(description: dict[str, Any], source: str, listing: Listing, draft: Draft) -> dict[str, str]:
    """Images to splits, as data.yaml says. Its paths often belong to another machine, so only their ends count."""
    splits: dict[str, str] = {}
    for key in sorted(description.keys() & SPLIT_WORDS, key=lambda key: SPLIT_WORDS[key] != "train"):
        split, entries = SPLIT_WORDS[key], description[key]
        for entry in filter(None, entries if isinstance(entries, list) else [entries]):
            images = _images_of(str(entry), str(description.get("path", "")), split, source, listing, draft)
            if not images and split != "test":  # Roboflow names a test folder whether or not there is one.
                draft.warnings.append(f"{source} gives {key}: {entry}, where there are no images.")
            if split == "val" and (shared := [image for image in images if splits.get(image) == "train"]):
                draft.warnings.append(f"{source} puts {len(shared):,} images in both train and val. They only train.")
            splits = dict.fromkeys(images, split) | splits
    return dict(sorted(splits.items()))


def _images_of(entry: str, base: str, split: str, source: str, listing: Listing, draft: Draft) -> list[str]:
    parts = [part for part in parts_of(f"{base}/{entry}") if part not in ("", ".", "..")]
    tails = [
        os.path.join(root, *parts[i:]) for i in range(len(parts)) for root in (folder_of(source), listing.image_root)
    ]
    for place in tails or [listing.image_root]:
        if suffix_of(place) == ".txt" and os.path.isfile(place):
            found = {line: listing.find_image(line, place) for line in read_lines(place)}
            for line in (line for line, image in found.items() if image is None):
                draft.add_missing(line, split)
            return [image for image in found.values() if image]
        if os.path.isdir(place) and (images := [path for path in listing.images if path.startswith(place + os.sep)]):
            return images
    # The folder has another name here, such as `valid` for `val`.
    return [path for path in listing.images if listing.split_of_folder(path) == (split_in(entry) or split)]


def _guessed_splits(label_files: dict[str, str], listing: Listing) -> dict[str, str]:
    """Every image in a folder that holds a labelled one, split by folder names or by list files."""
    folders, listed = {folder_of(image) for image in label_files}, listing.listed_splits()
    return {
        image: listing.split_of_folder(label_files.get(image, image))
        or listing.split_of_folder(image)
        or listed.get(name_key(image), UNSPLIT)
        for image in listing.images
        if folder_of(image) in folders
    }


def _read_labels(path: str, label_of: dict[int, int], has_keypoints: bool) -> list[tuple[int, tuple[float, ...]]]:
    """Each row's label and xyxy box, as fractions. A row is a box, perhaps with a score, or an outline."""
    objects: list[tuple[int, tuple[float, ...]]] = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = line.split()
        if "," in line or ";" in line:  # Either they separate the numbers, or the comma is a decimal one.
            words = re.split(r",?\s+|;", line.strip())
            words = [word.replace(",", ".") for word in words if word] if len(words) > 1 else line.split(",")
        if not words or words[0].startswith("#"):
            continue
        try:
            category, *values = map(float, words)
        except ValueError:
            category, values = 0, []
        box: tuple[float, ...]
        if len(values) in (4, 5) or (has_keypoints and len(values) > 4):
            x, y, width, height = values[:4]
            box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        elif len(values) >= 6 and len(values) % 2 == 0:
            box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        else:
            raise UserError(
                f"{path}, line {number}: expected `class x y width height` or an outline, not {line[:60]!r}."
            )
        if category not in label_of:
            raise UserError(f"{path}, line {number}: class {words[0]} is not among the {len(label_of)} named classes.")
        if max(box) > MOST_OVERSHOOT:
            raise UserError(f"{path}, line {number}: YOLO wants fractions of the image, and these look like pixels.")
        objects.append((label_of[int(category)], box))
    return objects
