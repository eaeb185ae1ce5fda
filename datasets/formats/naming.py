"""What the names of files and folders say."""

import re
from functools import lru_cache

from ..copies import comparable
from ..images import SUFFIXES
from .draft import UNSPLIT

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_FOLDERS = ("images", "JPEGImages", "image", "imgs", "img", "photos", "pictures", "frames")
LABEL_FOLDERS = ("annotations", "labels", "annotation", "label")
# Words that say nothing about what is in the pictures, as in instances_train2017 and obj_train_data.
FILLER = (
    rf"(?:{'|'.join(IMAGE_FOLDERS + LABEL_FOLDERS)}|instances|person|keypoints|coco|yolo|voc|obj|info|dev|default|"
    r"data|set|split|list|(?:19|20)\d\d|[-_. ])"
)
NAMED_FOR_SPLIT = re.compile(rf"(?i){FILLER}*?({'|'.join(SPLIT_WORDS)}){FILLER}*")
MERE_FILLER = re.compile(rf"(?i){FILLER}*")
# Folders of pictures that were made from the photos, and carry their names.
MADE = r"masks?|segmentation\w*|thumb(nail)?s?|previews?|overlays?|drawn|annotated|vis|visuali\w+|predict\w*|depth|gt"
DERIVED = re.compile(rf"(?i)(?:{FILLER}|train|val|test)*?(?:{MADE})(?:{FILLER}|train|val|test|\d)*|labels?")


def suffix_of(path: str) -> str:
    return path[path.rfind(".") :].lower()


def name_key(path: str) -> str:
    """A file's name without its image or label suffix, as it compares between Windows, a Mac and Linux."""
    name = path[max(path.rfind("/"), path.rfind("\\")) + 1 :]
    if (suffix := suffix_of(name)) in SUFFIXES or suffix in (".txt", ".xml", ".json", ".csv", ".tsv"):
        name = name[: -len(suffix)]
    return comparable(name)


def parts_of(path: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", path) if part not in ("", ".")]


@lru_cache(maxsize=4096)
def split_named(name: str) -> str:
    """The split that a file or folder is named for. `val2017` and `test_images` name one, and `test_tube` does not."""
    match = NAMED_FOR_SPLIT.fullmatch(name_key(name))
    return SPLIT_WORDS[match[1]] if match else UNSPLIT


def split_in(relative_path: str) -> str:
    """The split that the outermost part of a path is named for."""
    return next(filter(None, map(split_named, parts_of(relative_path))), UNSPLIT)


def around_split_word(name: str) -> tuple[tuple[str, ...], str]:
    """A name's words with a gap for the last that is a split's, and that split. `fruit_val` and `fruit_train` agree."""
    words = re.findall(r"[a-z]+|[^\W\d_a-z]+", name.lower())
    last = max((index for index, word in enumerate(words) if word in SPLIT_WORDS), default=None)
    return (
        (tuple(words), UNSPLIT) if last is None else ((*words[:last], "", *words[last + 1 :]), SPLIT_WORDS[words[last]])
    )
