"""Overlaps of boxes and polygons, and pairing detections with objects. Places are in pixels, in numpy."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

Polygon = list[list[float]]  # Corners in order, each x and y.


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def box_corners(boxes: np.ndarray) -> np.ndarray:
    """[..., 4, 2], clockwise from the top left, for xyxy boxes [..., 4]."""
    return boxes[..., [[0, 1], [2, 1], [2, 3], [0, 3]]]


def rotated_corners(xyxy: Sequence[float], degrees: float, pivot: Sequence[float] = ()) -> Polygon:
    """A box's corners after a clockwise turn about its centre, or about `pivot`."""
    corners = box_corners(np.array(xyxy, dtype=float))
    centre = np.array(pivot) if pivot else corners.mean(0)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return ((corners - centre) @ [[cos, sin], [-sin, cos]] + centre).round(6).tolist()


def iou_table(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[n, m], for xyxy boxes [n, 4] and [m, 4]."""
    overlap = (np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(min=0).prod(-1)
    return overlap / np.maximum(areas(a)[:, None] + areas(b) - overlap, 1e-12)


def pair_in_order(fits: np.ndarray) -> np.ndarray:
    """Each detection in turn takes the free object that fits it best. [detections], -1 where no fit is above 0."""
    partner, free = np.full(len(fits), -1), np.ones(fits.shape[1], dtype=bool)
    for detection in np.flatnonzero((fits > 0).any(1)):
        if (options := fits[detection] * free).max() > 0:
            partner[detection] = options.argmax()
            free[partner[detection]] = False
    return partner


def polygon_iou(a: Polygon, b: Polygon) -> float:
    """Exact unless a polygon's own sides cross: `b` is a signed sum of triangles that each clip `a`."""
    shared = 0.0
    for second, third in pairwise(b[1:]):
        sign = 1 if _signed_area([b[0], second, third]) > 0 else -1
        shared += sign * _signed_area(_clip(a, [b[0], second, third][::sign]))
    union = abs(_signed_area(a)) + abs(_signed_area(b)) - abs(shared)
    return min(1.0, abs(shared) / union) if union > 0 else 0.0


def _sides(polygon: Polygon) -> list[tuple[list[float], list[float]]]:
    return list(pairwise(polygon + polygon[:1]))


def _signed_area(polygon: Polygon) -> float:
    return sum(x1 * y2 - x2 * y1 for (x1, y1), (x2, y2) in _sides(polygon)) / 2


def _clip(polygon: Polygon, window: Polygon) -> Polygon:
    """Sutherland and Hodgman's method, for a convex window of positive area."""
    for (x1, y1), (x2, y2) in _sides(window):
        kept = []
        for p, q in _sides(polygon):
            p_depth, q_depth = ((x2 - x1) * (y - y1) - (y2 - y1) * (x - x1) for x, y in (p, q))
            if p_depth >= 0:
                kept.append(p)
            if p_depth * q_depth < 0:
                kept.append([u + (v - u) * p_depth / (p_depth - q_depth) for u, v in zip(p, q, strict=True)])
        polygon = kept
    return polygon
