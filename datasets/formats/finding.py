"""Which file an annotation means. The folder is chosen once for all of a source's names, never name by name, so that
a missing photo cannot be replaced by a mask or a drawn copy of the same name."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

from ...util.errors import UserError, some
from ..copies import comparable
from ..images import SUFFIXES
from .draft import Draft
from .listing import Listing, folder_of
from .naming import DERIVED, IMAGE_FOLDERS, LABEL_FOLDERS, MERE_FILLER, name_key, parts_of, split_named, suffix_of


def find_images(
    names: Sequence[str], source: str, split: str, listing: Listing, draft: Draft, any_suffix: bool = False
) -> list[str | None]:
    """The image that the annotation file `source` means by each name, which may be a path on another machine."""
    by_stated_folder: dict[str, dict[int, str]] = defaultdict(dict)
    for index, name in enumerate(names):
        cut = max(name.rfind("/"), name.rfind("\\")) + 1
        by_stated_folder[name[:cut]][index] = name[cut:]
    found: list[str | None] = [None] * len(names)
    for stated, files in by_stated_folder.items():
        keys = list(map(name_key, files.values()))
        for folder in _folders(stated.replace("\\", "/"), set(keys), source, split, listing, draft):
            images = listing.images_in(folder)
            hits = [
                (index, name, images[key])
                for (index, name), key in zip(files.items(), keys, strict=True)
                if key in images
            ]
            # Another suffix passes if all were converted. It never does where photos and masks lie side by side.
            exact = any(len(paths) > 1 for paths in images.values()) or (
                not any_suffix and any(suffix_of(paths[0]) == suffix_of(name) for _, name, paths in hits)
            )
            for index, name, paths in hits:
                is_stated = paths[0].endswith(os.sep + name)
                found[index] = _pick(paths, name, source) if exact and not is_stated else paths[0]
    return found


def pair_with_images(
    label_files: Sequence[str], listing: Listing, draft: Draft, name_of: Callable[[str], str] = os.path.basename
) -> dict[str, str]:
    """For formats with a file for each image: the label files that have an image, and that image."""
    by_folder = defaultdict(list)
    for path in label_files:
        by_folder[folder_of(path)].append(path)
    pairs: dict[str, str] = {}
    for folder, paths in by_folder.items():
        names, split = list(map(name_of, paths)), listing.split_of_folder(folder)
        found = find_images(names, paths[0], split, listing, draft, any_suffix=True)
        pairs |= {path: image for path, image in zip(paths, found, strict=True) if image}
    return pairs


def pair_by_either_name(stated_names: dict[str, str], listing: Listing, draft: Draft) -> dict[str, str]:
    """Each image's label file. Files are often renamed after labelling, so their own names count for more."""

    def own_name(path: str) -> str:
        suffix = suffix_of(stated_names[path])
        return os.path.splitext(os.path.basename(path))[0] + (suffix if suffix in SUFFIXES else ".xml")

    pairs = pair_with_images(list(stated_names), listing, draft, own_name)
    rest = [path for path, name in stated_names.items() if name and path not in pairs]
    pairs |= pair_with_images(rest, listing, draft, stated_names.__getitem__)
    label_files = by_image(pairs, [path for path in stated_names if path not in pairs], listing, draft)
    draft.leave_out(neighbours(list(label_files), listing), "have no label file")
    return label_files


def by_image(pairs: dict[str, str], lost: Sequence[str], listing: Listing, draft: Draft) -> dict[str, str]:
    """Each image's label file. The `lost` label files have no image."""
    for path in lost:
        draft.add_missing(f"the image for {listing.relative(path)}", listing.split_of_folder(folder_of(path)))
    label_files: dict[str, str] = {}
    for path, image in pairs.items():
        if label_files.setdefault(image, path) != path:
            raise UserError(
                f"{label_files[image]} and {path} both label {image}. Remove one, or add the missing image."
            )
    return label_files


def neighbours(images: Sequence[str], listing: Listing) -> list[str]:
    """The other images in the folders of these."""
    known = set(images)
    groups = (paths for folder in dict.fromkeys(map(folder_of, images)) for paths in listing.images_in(folder).values())
    return [path for paths in groups if known.isdisjoint(paths) for path in paths]


def swapped(folder: str, old: Sequence[str], new: Sequence[str]) -> list[str]:
    """The folder with its last part that is among `old` replaced by each of `new`, as labels/val gives images/val."""
    parts = folder.split(os.sep)
    last = max((index for index, part in enumerate(parts) if part.lower() in old), default=None)
    return [] if last is None else [os.sep.join([*parts[:last], name, *parts[last + 1 :]]) for name in new]


def _pick(paths: list[str], name: str, source: str) -> str | None:
    if suffix_of(name) in SUFFIXES:
        paths = [
            path for path in paths if suffix_of(path).replace("jpeg", "jpg") == suffix_of(name).replace("jpeg", "jpg")
        ]
    for same in (os.path.basename, lambda path: os.path.splitext(os.path.basename(path))[0]):
        paths = [path for path in paths if same(path) == same(name)] or paths
    if len(paths) > 1:
        raise UserError(f"The labels in {folder_of(source)} could mean any of {some(paths)}. Remove all but one.")
    return paths[0] if paths else None


def _folders(stated: str, wanted: set[str], source: str, split: str, listing: Listing, draft: Draft) -> list[str]:
    """Where the images lie: at the stated path, else in the format's own place, else wherever they alone are."""
    home = folder_of(source)

    def holds_any(folder: str) -> bool:
        return not listing.images_in(folder).keys().isdisjoint(wanted)

    if listing.images_are_given:
        within = listing.relative(home)
        places = [
            os.path.join(listing.image_root, each) for each in (*swapped(within, LABEL_FOLDERS, [""]), within, "")
        ]
        places = [os.path.join(place, stated.lstrip("/")) for place in places]
    elif stated:
        places = [os.path.join(base, stated) for base in (home, listing.root)]
    else:
        places = [*swapped(home, LABEL_FOLDERS, IMAGE_FOLDERS), os.path.join(home, "images"), home]
    for place in map(os.path.normpath, places):
        # A stated folder that has images is the one, even if those that are wanted are missing from it.
        if holds_any(place) or (stated and not os.path.isabs(stated) and listing.images_in(place)):
            return [place]

    tail = [comparable(part) for part in reversed(parts_of(stated))]

    def shared_tail(folder: str) -> int:
        return sum(takewhile(bool, map(str.__eq__, map(comparable, reversed(folder.split(os.sep))), tail)))

    def own_parts(folder: str) -> list[str]:
        """The parts of the folder's path that neither the source's path nor the stated one accounts for."""
        known = {*map(comparable, parts_of(listing.relative(home))), *tail}
        return [part for part in parts_of(listing.relative(folder)) if comparable(part) not in known]

    def is_plain(part: str) -> bool:
        return bool(MERE_FILLER.fullmatch(part) or split_named(part)) or comparable(part) in name_key(source)

    named = listing.folders_named(tail[0]) if tail else []
    folders = [each for each in named or listing.image_folders if holds_any(each)]
    folders = [each for each in folders if not any(map(DERIVED.fullmatch, own_parts(each)))]
    if split and not named and any(listing.split_of_folder(each) == split for each in listing.image_folders):
        folders = [each for each in folders if listing.split_of_folder(each) in (split, "")]  # Else another picture.
    for merit in (
        shared_tail,
        lambda folder: bool(split) and listing.split_of_folder(folder) == split,
        lambda folder: all(map(is_plain, own_parts(folder))),
        lambda folder: own_parts(folder) == [name_key(source).rpartition("_")[2]],  # COCO's train2017
        lambda folder: len(os.path.commonpath([folder, home])) if not listing.images_are_given else 0,
    ):
        best = max(map(merit, folders), default=0)
        folders = [each for each in folders if merit(each) == best]
    folders = list({os.path.realpath(each): each for each in folders}.values())
    _refuse_namesakes(folders, wanted, source, listing)
    strange = [each for each in folders if own_parts(each) and not any(map(is_plain, own_parts(each)))]
    strange += [each for each in folders if split and listing.split_of_folder(each) not in (split, "")]
    if strange and not named and not listing.images_are_given:
        draft.warn_once(f"The images are taken from {some(strange)}, by their names alone. --images would confirm it.")
    return folders


def _refuse_namesakes(folders: list[str], wanted: set[str], source: str, listing: Listing) -> None:
    seen: dict[str, str] = {}
    for folder in folders if len(folders) > 1 else ():
        for key in sorted(listing.images_in(folder).keys() & wanted):
            if seen.setdefault(key, path := listing.images_in(folder)[key][0]) != path:
                raise UserError(f"{source} could mean {seen[key]} or {path}. Give the right folder as --images.")
