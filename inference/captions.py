"""Finds each caption a place against its object, where it covers no other caption and hides no object."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..datasets.geometry import areas

MOST_COVERED = 0.12  # Of any object's box, by all captions together.
MOST_CAPTIONS = 300
ENOUGH_IN_FULL = 0.8  # If a smaller share of the captions fits in full, all are brief.

Extent = tuple[int, int]  # Width and height.


class Place(NamedTuple):
    x: int
    y: int
    brief: bool


def place_captions(
    boxes: np.ndarray,
    extents: Sequence[tuple[Extent, Extent] | None],
    canvas: Extent,
    reserved: Sequence[int] = (0, 0, 0, 0),
) -> dict[int, Place]:
    """By object, for those that have room; earlier ones choose first.

    `boxes` are xyxy [n, 4], `extents` those of each caption in full and in brief, and `reserved` is an xyxy to avoid.
    """
    wanted = [(number, forms) for number, forms in enumerate(extents) if forms][:MOST_CAPTIONS]
    for choices in ((False, True), (True,)):
        layout, places = _Layout(boxes, canvas, reserved), {}
        for number, forms in wanted:
            for brief in choices:
                if corner := layout.claim(boxes[number], forms[brief]):
                    places[number] = Place(*corner, brief)
                    break
        if sum(not place.brief for place in places.values()) >= ENOUGH_IN_FULL * len(wanted):
            break
    return places


class _Layout:
    def __init__(self, boxes: np.ndarray, canvas: Extent, reserved: Sequence[int]) -> None:
        self._boxes, self._canvas = boxes, np.array(canvas)
        self._areas = np.maximum(areas(boxes), 1)
        self._covered = np.zeros(len(boxes))  # Each object's share.
        self._taken = np.array([reserved])

    def claim(self, box: np.ndarray, extent: Extent) -> tuple[int, int] | None:
        """The top-left corner of the free place that hides least: above, inside or below the box, at either side."""
        (x1, y1, x2, y2), (width, height) = box, extent
        if (self._canvas < extent).any():
            return None
        rows = (y1 - height, y1, y2, y2 - height)
        corners = np.array([(x, y) for x in (x1, x2 - width) for y in rows]).round().clip(0, self._canvas - extent)
        options = np.hstack([corners, corners + extent])
        hidden = _overlaps(options, self._boxes) / self._areas  # [options, objects]
        free = (self._covered + hidden <= MOST_COVERED).all(1) & ~_overlaps(options, self._taken).any(1)
        if not free.any():
            return None
        best = np.where(free, hidden.sum(1).round(1), np.inf).argmin()  # Among near ties, the usual place wins.
        self._covered += hidden[best]
        self._taken = np.vstack([self._taken, options[best]])
        return int(corners[best, 0]), int(corners[best, 1])


def _overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[n, m], the areas that xyxy boxes share."""
    width, height = (np.minimum(a[:, i + 2, None], b[:, i + 2]) - np.maximum(a[:, i, None], b[:, i]) for i in (0, 1))
    return width.clip(min=0) * height.clip(min=0)
