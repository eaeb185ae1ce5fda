"""Large images as overlapping tiles: cutting them for the model, and merging what it finds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..util.structures import Instances, Size
from .geometry import areas, iou_table
from .table import OBJECT_COLUMNS, AnnotationTable

OVERLAP = 0.25  # At least this share of a tile's side is also in its neighbour.
EDGE_MARGIN = 0.01  # A box this near an edge, as a share of the tile, is taken to be cut by it.
SAME_OBJECT_IOU = 0.5
OTHER_CLASS_WEIGHT = 0.5  # In pairing two tiles' boxes, so that a rider and a horse each find their own.
LEAST_VISIBLE = 0.25


def tile_windows(size: Size, tile: int) -> np.ndarray:
    """[tiles, 4], xyxy, in reading order. All have one size."""

    def starts(side: int) -> list[int]:
        count = math.ceil(max(0, side - tile) / (tile * (1 - OVERLAP))) + 1
        return np.linspace(0, max(0, side - tile), count).round().astype(int).tolist()

    height, width = (min(side, tile) for side in size)
    return np.array([(x, y, x + width, y + height) for y, x in product(*map(starts, size))])


def cut_into_tiles(table: AnnotationTable, tile: int) -> AnnotationTable:
    """A table whose images are the tiles, numbered in order. With a `tile` of 0, the table itself."""
    if not tile:
        return table
    images, windows, rows, boxes = [], [], [], []
    for image, (first, last) in enumerate(pairwise(table.offsets)):
        whole = table.boxes[first:last]
        for window in tile_windows(table.size(image), tile):
            cut = (whole - np.tile(window[:2], 2)).clip(0, np.tile(window[2:] - window[:2], 2))
            # Enough of the object, or enough of the tile: a large object is a small share of itself in each.
            enough = LEAST_VISIBLE * np.minimum(areas(whole), areas(window) * LEAST_VISIBLE)
            seen = areas(cut) > enough
            if table.points is not None and table.points.shape[1] == 1:
                spots = table.points[first:last, 0]
                seen = ((spots >= window[:2]) & (spots <= window[2:])).all(1)
            keep = np.flatnonzero(seen)
            images.append(image)
            windows.append(window)
            rows.append(first + keep)
            boxes.append(cut[keep])
    places, kept = np.array(windows), np.concatenate(rows)
    objects = table.columns(OBJECT_COLUMNS, kept)
    objects["boxes"] = np.concatenate(boxes)
    if table.points is not None:
        objects["points"] -= np.repeat(places[:, None, :2], list(map(len, rows)), axis=0)
    return replace(
        table,
        paths=table.paths[images],
        ids=np.arange(len(images)),
        sizes=(places[:, 2:] - places[:, :2])[:, ::-1].copy(),
        windows=np.concatenate([places[:, :2], table.sizes[images, ::-1]], axis=1),
        offsets=np.cumsum([0, *map(len, rows)]),
        **objects,
    )


def merge_tiles(found: Sequence[Instances], windows: np.ndarray, within_classes: bool = False) -> Instances:
    """Joins each tile's detections, in its own pixels, into the image's, best first.

    Two tiles saw one object if their boxes agree inside the area that they share. Each side of the joined box comes
    from the surest tile whose edge did not cut it there, and its points from the surest that saw it whole. Boxes from
    one tile never suppress each other. Where tiles disagree on an object's class, the surest decides; only COCO's AP
    joins `within_classes`, and so keeps each opinion.
    """
    tiles = np.repeat(np.arange(len(found)), [len(each) for each in found])
    boxes = np.concatenate([each.boxes.numpy() for each in found]) + np.tile(windows[tiles, :2], 2)
    labels = np.concatenate([each.labels.numpy() for each in found])
    scores = np.concatenate([np.asarray(each.scores) for each in found])
    side = (windows[0, 2:] - windows[0, :2]).max()
    inner_edge = windows != [0, 0, *windows[-1, 2:]]
    cut = inner_edge[tiles] & (np.abs(boxes - windows[tiles]) < EDGE_MARGIN * side)  # [n, 4]
    # What an edge cuts this short, the neighbour sees better.
    keep = ~(cut & (np.tile(boxes[:, 2:] - boxes[:, :2], 2) < (OVERLAP - 2 * EDGE_MARGIN) * side)).any(1)
    tiles, boxes, labels, scores, cut = (column[keep] for column in (tiles, boxes, labels, scores, cut))

    links = _same_objects(tiles, boxes, labels, scores, windows, 0 if within_classes else OTHER_CLASS_WEIGHT)
    count, objects = connected_components(links, directed=False)
    best = _first_of_each(objects, -scores)
    outwards = boxes * [-1, -1, 1, 1]
    sides = [
        boxes[_first_of_each(objects, np.where(cut[:, i], -outwards[:, i], -scores), cut[:, i]), i] for i in range(4)
    ]
    merged = np.stack(sides, axis=1).reshape(count, 4)
    result = Instances(torch.from_numpy(merged).float(), torch.from_numpy(labels[best]), torch.from_numpy(scores[best]))
    if found[0].points is not None:
        points = np.concatenate([np.asarray(each.points) for each in found])[keep] + windows[tiles, None, :2]
        result = replace(result, points=torch.from_numpy(points[_first_of_each(objects, -scores, cut.any(1))]).float())
    return result[torch.from_numpy(np.argsort(-scores[best], kind="stable"))]


def _same_objects(
    tiles: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
    windows: np.ndarray,
    other_class: float,
) -> coo_array:
    """[n, n], linking detections one to one between each pair of overlapping tiles."""
    members = [np.arange(*span) for span in pairwise(np.searchsorted(tiles, np.arange(len(windows) + 1)))]
    links = [np.zeros((2, 0), dtype=np.int64)]
    for a, b in np.argwhere(np.triu(iou_table(windows, windows) > 0, k=1)):
        low, high = np.maximum(windows[a, :2], windows[b, :2]), np.minimum(windows[a, 2:], windows[b, 2:])
        shared = [boxes[members[tile]].clip(np.tile(low, 2), np.tile(high, 2)) for tile in (a, b)]
        visible = [areas(part) > 0 for part in shared]
        ours, theirs = members[a][visible[0]], members[b][visible[1]]
        iou = iou_table(shared[0][visible[0]], shared[1][visible[1]])
        agreement = np.where(labels[ours, None] == labels[theirs], 1, other_class)
        fit = iou * (iou > SAME_OBJECT_IOU) * agreement * scores[ours, None] * scores[theirs]
        rows, columns = linear_sum_assignment(fit, maximize=True)
        links.append(np.stack([ours[rows], theirs[columns]])[:, fit[rows, columns] > 0])
    first, second = np.concatenate(links, axis=1)
    return coo_array((np.ones(len(first)), (first, second)), shape=(len(tiles), len(tiles)))


def _first_of_each(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """For each group in order, the index of its member that sorts first. The last key counts most."""
    order = np.lexsort((*keys, groups))
    return order[np.unique(groups[order], return_index=True)[1]]
