"""Points on objects: reading COCO's keypoints, and what mirroring an image does to their order."""

import math
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..util.console import warn
from ..util.errors import UserError
from .formats.draft import OBJECT_FIELDS, Draft
from .geometry import box_corners
from .table import AnnotationTable

BARE_POINT_SIDE = 0.05  # A point that comes without a box gets one of this share of its image's long side.
MIRROR_TOLERANCE = 0.35  # of an object's radius


def read_points(draft: Draft, count: int) -> np.ndarray:
    """[objects, count, 2] in the draft's order and units, NaN where a point is not labelled."""
    rows = np.frombuffer(draft.objects).reshape(-1, OBJECT_FIELDS)
    points = np.full((len(rows), count, 2), np.nan)
    if count == 4 and draft.has_rotated_boxes:
        points = box_corners(rows[:, 2:6])
    if count == 4 and draft.corners:
        points[list(draft.corners)] = list(draft.corners.values())
    for row, values in draft.keypoints.items():
        if not (isinstance(values, list) and len(values) == 3 * count and all(map(_is_number, values))):
            path = draft.paths[int(draft.objects[row * OBJECT_FIELDS])]
            raise UserError(
                f"An object in {path} has other keypoints than this needs, a flat list of {3 * count} numbers: "
                f"x, y and visibility for {'one point' if count == 1 else f'each of {count} points'}."
            )
        triples = np.array(values, dtype=float).reshape(count, 3)
        points[row] = np.where(triples[:, 2:] > 0, triples[:, :2], np.nan)
    return points


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def boxes_for_bare_points(boxes: np.ndarray, points: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """xyxy boxes [n, 4], with a nominal one around each point [n, 2] whose own has no area."""
    bare = (boxes[:, 2:] <= boxes[:, :2]).any(1) & np.isfinite(points).all(1)
    nominal = np.tile(points, 2) + BARE_POINT_SIDE / 2 * limits.max(1, keepdims=True) * [-1, -1, 1, 1]
    return np.where(bare[:, None], nominal.clip(0, limits), boxes)


def with_whole_points(table: AnnotationTable, source: str) -> AnnotationTable:
    """For an element that is made of its points. A single one falls back on the box's centre; several cannot."""
    if (points := table.points) is None:
        return table
    lacking = np.isnan(points).any((1, 2))
    count, centres = points.shape[1], (table.boxes[:, None, :2] + table.boxes[:, None, 2:]) / 2
    if count > 1 and (lacking & ~table.crowd).any():
        if lacking.all():
            raise UserError(
                f"No object in {source} has all of its {count} points. Give them as keypoints or rotated boxes."
            )
        warn(f"{(lacking & ~table.crowd).sum():,} of the objects lack a point, and are neither trained on nor scored.")
        table = replace(table, crowd=table.crowd | lacking)
    return replace(table, points=np.where(lacking[:, None, None], centres, points))


def mirror_order(table: AnnotationTable) -> np.ndarray | None:
    """How points swap when an image is mirrored, as top-left does with top-right. None if no swap makes sense.

    It is read from the objects' mean shape, so it suits any order in which the labellers went round.
    """
    if table.points is None or table.points.shape[1] == 1 or table.crowd.all():
        return np.zeros(1, dtype=np.int64)
    shapes = table.points[~table.crowd] - table.points[~table.crowd].mean(1, keepdims=True)
    mean = (shapes / np.sqrt((shapes**2).sum(2).mean(1)).clip(min=1e-9)[:, None, None]).mean(0)  # [P, 2]
    distances = np.linalg.norm(mean[:, None] - mean * [-1, 1], axis=2)
    rows, order = linear_sum_assignment(distances)
    has_a_way_up = np.sqrt((mean**2).sum(1).mean()) > 1 - MIRROR_TOLERANCE
    return order if has_a_way_up and distances[rows, order].max() < MIRROR_TOLERANCE else None
