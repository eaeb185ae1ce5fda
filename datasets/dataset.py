"""A checked dataset: a table for each split, and what was found while it was read."""

from dataclasses import dataclass, field

from ..util.errors import UserError
from ..util.structures import Category
from .table import AnnotationTable

SPLITS = ("train", "val", "test")
SavedSplit = dict[str, list[str]]  # For train and for val, hashes of each image's name and content.


@dataclass(frozen=True)
class Dataset:
    description: str  # Its format and place.
    classes: list[Category]
    splits: dict[str, AnnotationTable]
    marks: dict[str, int]  # By path: a hash of part of the image's file.
    warnings: list[str]
    errors: dict[str, list[str]]  # By split: why it cannot be used.
    unreadable: dict[str, str]  # By path: why training skips the image, and evaluation stops.
    unlabelled: list[str]  # Images that were left out because nothing labels them.
    model_labelled: bool
    has_own_ids: bool  # If not, images go by their file names.
    notes: list[str] = field(default_factory=list)
    automatic_split: SavedSplit = field(default_factory=dict)  # Empty unless val was held out of train.

    def has(self, name: str) -> bool:
        """Whether the data states this split, be it fit for use or not."""
        return name in self.splits or name in self.errors

    def problems(self) -> list[str]:
        """All that stands in the way of using every image."""
        errors = [error for errors in self.errors.values() for error in errors]
        return list(dict.fromkeys([*errors, *self.unreadable.values()]))

    def split(self, name: str, every_image: bool = True) -> AnnotationTable:
        """The named split, if it is fit for use."""
        if name in self.errors:
            raise UserError("\n".join(self.errors[name]))
        if name not in self.splits:
            raise UserError(f"{self.description} has no {name} images. Its splits: {', '.join(self.splits) or 'none'}.")
        needed = self.splits[name].paths.tolist() if every_image and self.unreadable else []
        if problems := [self.unreadable[path] for path in needed if path in self.unreadable]:
            raise UserError("\n".join(problems[:5]))
        return self.splits[name]
