"""A flat card in a photo. Corners are [4, 2] in pixels, clockwise from the card's own top left."""

import math

import numpy as np

ASPECT_RATIO = 85.6 / 53.98  # ID-1: bank cards, ID cards and driving licences.
SQUARE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])


def homography(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """[3, 3], which takes four points to four others."""
    rows = []
    for (x, y), (u, v) in zip(source, target, strict=True):
        rows += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
    return np.append(np.linalg.lstsq(np.array(rows), target.ravel(), rcond=None)[0], 1).reshape(3, 3)


def seen_from(tilt: float, axis: float, roll: float, distance: float) -> np.ndarray:
    """The corners of a card of height 2, tilted about a line through its centre. Angles are in radians."""
    along, across = np.array([math.cos(axis), math.sin(axis)]), np.array([-math.sin(axis), math.cos(axis)])
    flat = SQUARE * [ASPECT_RATIO, 1]
    tilted = np.outer(flat @ along, along) + np.outer(flat @ across, across) * math.cos(tilt)
    magnification = distance / (distance + flat @ across * math.sin(tilt))
    turn = np.array([[math.cos(roll), math.sin(roll)], [-math.sin(roll), math.cos(roll)]])
    return (tilted * magnification[:, None]) @ turn


def viewing_angle(corners: np.ndarray) -> float:
    """Degrees from head-on. At its centre, a tilted card is squeezed by the angle's cosine."""
    matrix = homography(SQUARE * [ASPECT_RATIO, 1], corners)
    largest, smallest = np.linalg.svd(matrix[:2, :2] - np.outer(matrix[:2, 2], matrix[2, :2]), compute_uv=False)
    return math.degrees(math.acos(smallest / largest)) if largest else 0.0
