"""Which split an image is in: what the format states, then list files, then a folder that is named for it."""

import os
from collections import Counter

from ...util.errors import UserError, some
from .draft import LEFT_OUT, UNSPLIT, Draft
from .finding import find_images
from .listing import Listing, folder_of, read_lines
from .naming import name_key, split_named

OTHER_TASKS = ("Segmentation", "Layout", "Action")  # Beside VOC's ImageSets/Main.


def settle_splits(draft: Draft, listing: Listing) -> None:
    if UNSPLIT in draft.splits and not draft.is_unsplit:
        listed = _by_lists(draft, draft.lists or _list_files(draft, listing))
        _by_folders(draft, listing, listed)
    _settle_bare_images(draft)


def _list_files(draft: Draft, listing: Listing) -> dict[str, list[str]]:
    """The images of each split by the train.txt, val.txt and test.txt of Darknet, or of VOC's ImageSets/Main."""
    lists: dict[str, list[str]] = {}
    texts = [path for path in listing.texts_called("train|val|test") if split_named(name_key(path))]
    for path in texts:
        if os.path.basename(folder_of(path)) not in OTHER_TASKS:
            split, lines = split_named(name_key(path)), read_lines(path)
            found = find_images(lines, path, split, listing, draft)
            if any(found):
                lists.setdefault("trainval" if "trainval" in name_key(path) else split, []).extend(filter(None, found))
            if lost := [line for line, image in zip(lines, found, strict=True) if not image]:
                draft.warnings.append(f"{path} lists {len(lost):,} images that are not there: {some(lost)}.")
    if both := lists.pop("trainval", None):
        val = set(lists.get("val", ()))
        lists["train"] = lists.get("train", []) + [image for image in both if image not in val]
    return lists


def _by_lists(draft: Draft, lists: dict[str, list[str]]) -> bool:
    """Returns whether the training images are listed."""
    train = set(lists.get("train", ()))
    split_of: dict[str, str] = {}
    for split in ("train", "test", "val"):  # The later wins.
        images = lists.get(split, [])
        if split != "train" and train and train <= set(images):
            draft.warnings.append(f"The {split} split repeats all of train, so those images only train.")
            images = [image for image in images if image not in train]
        if twice := [os.path.basename(image) for image in images if image in split_of]:
            draft.warnings.append(
                f"{len(twice):,} {split} images are left out of another split that lists them: {some(twice)}."
            )
        split_of |= dict.fromkeys(images, split)
    draft.splits = [split or split_of.get(path, UNSPLIT) for path, split in zip(draft.paths, draft.splits, strict=True)]
    return bool(train)


def _by_folders(draft: Draft, listing: Listing, listed: bool) -> None:
    rest = [image for image, split in enumerate(draft.splits) if split == UNSPLIT]
    named = {
        image: listing.split_of_folder(folder_of(draft.paths[image]))
        or listing.split_of_folder(folder_of(draft.sources[image]))
        for image in rest
    }
    if len(rest) == len(draft.paths) and len(kinds := set(named.values())) <= 2:
        others = sorted({folder_of(draft.paths[image]) for image in rest if not named[image]})
        # One name alone splits nothing, and a `train` among `bus` and `car` is a vehicle.
        if len(kinds) == 1 or (kinds == {"train", UNSPLIT} and len(others) > 1):
            return
        if kinds == {"train", UNSPLIT}:
            raise UserError(
                f"{others[0]} lies beside a train folder. Is it a split? Call it val or test, or move it into train."
            )
    stated = set(draft.splits)
    for image, split in named.items():
        draft.splits[image] = UNSPLIT if split in stated else split  # A list is complete for the split that it gives.
    if listed or "train" in draft.splits:
        strays = [image for image in rest if draft.splits[image] == UNSPLIT]
        for image in strays:
            draft.splits[image] = LEFT_OUT
        draft.leave_out([listing.relative(draft.paths[image]) for image in strays], "are in no split")


def _settle_bare_images(draft: Draft) -> None:
    """A few images without labels are backgrounds. Where most of a split or of all have none, they are unlabelled."""
    bare = [image for image in draft.bare if draft.splits[image] != LEFT_OUT]
    totals, counts = Counter(draft.splits), Counter(draft.splits[image] for image in bare)
    mostly = 2 * len(bare) > len(draft.paths) - totals[LEFT_OUT]
    unlabelled = [image for image in bare if mostly or 2 * counts[draft.splits[image]] > totals[draft.splits[image]]]
    draft.unlabelled += [draft.paths[image] for image in unlabelled if draft.splits[image] in ("train", UNSPLIT)]
    draft.leave_out([os.path.basename(draft.paths[image]) for image in unlabelled], "are unlabelled")
    for image in unlabelled:
        draft.splits[image] = LEFT_OUT
    if empty := [os.path.basename(draft.paths[image]) for image in bare if draft.splits[image] != LEFT_OUT]:
        draft.warnings.append(f"{len(empty):,} of the images have no labels and count as empty: {some(empty)}.")
