"""What a YOLO dataset says of itself: the classes and splits in its data.yaml, classes.txt or Darknet's obj.data."""

import os
import re
from pathlib import Path
from typing import Any

from ...util.errors import UserError, some
from ...util.files import read_json, read_text, read_yaml
from ...util.structures import Category
from ..copies import comparable
from ..images import SUFFIXES
from .draft import MODEL_LABELLED, Draft
from .finding import find_images
from .listing import Listing, folder_of, head_of, is_inside, read_lines, walk
from .naming import SPLIT_WORDS, name_key, parts_of, split_in, suffix_of
from .parsing import reading

YAML = (".yaml", ".yml")
CLASS_LISTS = ("classes", "labels", "_classes")
MOST_CLASSES = 100_000
UNSPLIT_NOTE = "WB-DETR reads this folder as unsplit while this line stands. The lists are for tools that need a val."


def yaml_files(listing: Listing) -> list[str]:
    """Those that describe a dataset. A network's YAML has `nc` too, but no `train`."""

    def has(key: bytes, head: bytes) -> bool:
        return bool(re.search(rb"(?im)^\W*%s\W*:" % key, head))

    heads = {path: head_of(path) for path in listing.files(*YAML)}
    return [path for path, head in heads.items() if has(b"names", head) or (has(b"nc", head) and has(b"train", head))]


def class_lists(listing: Listing) -> list[str]:
    texts = [path for path in listing.texts_called("classes|labels") if name_key(path) in CLASS_LISTS]
    return listing.files(".names", ".labels") + texts


def describe(source: str, listing: Listing, draft: Draft) -> bool:
    """Fills in the draft's classes and lists, and returns whether the rows end in keypoints."""
    lists = {
        path: _listed_classes(path)
        for path in dict.fromkeys([source, *class_lists(listing)])
        if suffix_of(path) not in YAML
    }
    lists |= {path: _noted_classes(path) for path in listing.files(".json") if name_key(path) == "notes"}
    if suffix_of(source) in YAML:
        description, text = _read_description(source), read_text(source)
        draft.model_labelled = MODEL_LABELLED in text
        draft.is_unsplit = UNSPLIT_NOTE in text and description.get("val") == "val.txt"
        for path in dict.fromkeys([source, *yaml_files(listing)]):
            other = _read_description(path)
            if "names" in other and all(other.get(key) == description.get(key) for key in ("path", "train")):
                lists[path] = _described_classes(other["names"], path)
    else:
        source, description = _darknet_description(listing) or (source, {})
    if not draft.is_unsplit:
        _add_lists(description, source, listing, draft)
    images = [image for images in draft.lists.values() for image in images]
    if images and not any(is_inside(image, listing.image_root) for image in images):
        # The YAML lies with the code, so the class lists that count are those beside the data.
        lists = {path: classes for path, classes in lists.items() if suffix_of(path) in YAML}
        lists |= {path: _listed_classes(path) for path in _class_lists_above(images)}
    draft.classes = _agreed(lists, description.get("nc"), source)
    return "kpt_shape" in description


def _read_description(path: str) -> dict[str, Any]:
    return {str(key).lower(): value for key, value in read_yaml(Path(path)).items()}


def _darknet_description(listing: Listing) -> tuple[str, dict[str, Any]] | None:
    files = [path for path in listing.files(".data") if re.search(rb"(?im)^\W*names\s*=", head_of(path))]
    if len(files) > 1:
        raise UserError(f"{some(files)} each describe the dataset. Keep one.")
    for path in files:
        entries = (line.partition("=") for line in read_lines(path))
        return path, {key.strip().lower(): value.strip() for key, _, value in entries}
    return None


def _class_lists_above(images: list[str]) -> list[str]:
    """Those with the images or their labels, and up to two folders above them."""
    folders = sorted(set(map(folder_of, images)))
    places = [
        each / sub for folder in folders for each in (Path(folder), *Path(folder).parents[:2]) for sub in ("", "labels")
    ]
    return [str(place / "classes.txt") for place in dict.fromkeys(places) if (place / "classes.txt").is_file()]


def _listed_classes(path: str) -> list[Category]:
    names = [line.strip() for line in read_text(path).strip().splitlines()]
    if "" in names:
        raise UserError(
            f"{path} has a blank line after {names[names.index('') - 1]}. Is it a class? Remove or name it."
        )
    return [Category(*pair) for pair in enumerate(names)]


def _noted_classes(path: str) -> list[Category]:
    """Label Studio names the classes a second time, in notes.json."""
    with reading(path, "Label Studio's notes"):
        entries = read_json(Path(path))["categories"] if b"Label Studio" in head_of(path) else ()
        return [Category(int(entry["id"]), entry["name"].strip()) for entry in entries]


def _described_classes(names: Any, path: str) -> list[Category]:
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ())
    if not pairs or not all(str(number).isdecimal() and isinstance(name, str) for number, name in pairs):
        raise UserError(f"{path}: `names` must be a list of class names, or lines of the form `0: name`.")
    return sorted(Category(int(number), name.strip()) for number, name in pairs)


def _agreed(lists: dict[str, list[Category]], count: Any, source: str) -> list[Category]:
    """The classes, if all lists agree on them. One may end sooner, because labelImg's grows as classes are met."""
    known: dict[int, tuple[Category, str]] = {}
    for path, classes in sorted(lists.items(), key=lambda item: item[0] != source):
        for category in classes:
            first, other = known.setdefault(category.id, (category, path))
            if comparable(first.name) != comparable(category.name):
                raise UserError(
                    f"Class {category.id} is {first.name} in {other}, and {category.name} in {path}. Find out which "
                    "list each label file was written with, and renumber the labels until one list is true of all."
                )
    if count not in (None, ""):
        named = len(lists.get(source, known))
        if not str(count).isdecimal() or not 0 < int(count) <= MOST_CLASSES or named not in (0, int(count)):
            raise UserError(f"{source} gives nc: {count}, and {named} classes are named. Correct one of them.")
        if not known:
            return [Category(number, f"class_{number}") for number in range(int(count))]
    return sorted(category for category, _ in known.values())


def _add_lists(description: dict[str, Any], source: str, listing: Listing, draft: Draft) -> None:
    for key in sorted(description.keys() & SPLIT_WORDS):
        split, entries = SPLIT_WORDS[key], description[key]
        entries = [
            str(each) for each in (entries if isinstance(entries, list) else [entries]) if each not in ("", "null", "~")
        ]
        for entry in entries:
            images = _images_of(entry, str(description.get("path", "")), split, source, listing, draft)
            if not images and len(entries) == 1:  # The folder may have another name here, such as `valid` for `val`.
                named = [
                    each for each in listing.image_folders if listing.split_of_folder(each) == split_in(entry) != ""
                ]
                own = [each for each in named if os.path.basename(each) == "images"] or named
                images = [path for folder in own for paths in listing.images_in(folder).values() for path in paths]
            if images:
                draft.lists.setdefault(split, []).extend(images)
            elif listing.images_are_given:
                continue  # Then the label files' folders tell the splits.
            elif split == "train" or len(entries) > 1:
                draft.add_missing(f"those of {key}: {entry} in {source}", split)
            else:  # Roboflow names all three folders, whether or not there are any.
                said = draft.notes if split == "test" else draft.warnings
                said.append(f"{source} gives {key}: {entry}, where there are no images.")


def _images_of(entry: str, base: str, split: str, source: str, listing: Listing, draft: Draft) -> list[str]:
    """The images in an entry's folder or list. Of a path that belongs to another machine, only the end counts."""
    home, (base, entry) = folder_of(source), (os.path.expanduser(each.replace("\\", "/")) for each in (base, entry))
    parts = [part for part in parts_of(f"{base}/{entry}") if part != ".."]
    ends = [os.path.join(root, *parts[i:]) for i in range(len(parts)) for root in (home, listing.image_root)]
    # Roboflow writes ../train/images for a folder beside its YAML. Ultralytics keeps its data in ../datasets.
    stated = [os.path.join(home, base, each) for each in (entry.removeprefix("../"), entry)]
    stated += [os.path.join(home, "..", "datasets", base, entry)] if base else []
    for place in map(os.path.normpath, ends if listing.images_are_given else stated + ends):
        if suffix_of(place) == ".txt" and os.path.isfile(place):
            lines = read_lines(place)
            found = find_images(lines, place, split, listing, draft)
            for line in (line for line, image in zip(lines, found, strict=True) if not image):
                draft.add_missing(line, split)
            return list(filter(None, found))
        if os.path.isdir(place) and (images := [path for path in walk(place) if suffix_of(path) in SUFFIXES]):
            return images
    return []
