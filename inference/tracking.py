"""Lasting ids for the objects in a video, by the C-BIoU tracker (Yang et al., 2023) of Roboflow's `trackers`."""

import os
from dataclasses import replace

import numpy as np
import torch

from ..datasets.geometry import iou_table, pair_in_order
from ..util.errors import import_extra
from .detections import Detections

DOUBTFUL = 0.5  # From this share of the threshold up, a detection keeps a track alive, but starts none.
LIBRARY_SURE, LIBRARY_DOUBTFUL = 1.0, 0.3  # Scores that the library's own thresholds read as ours.
SAME_PLACE_IOU = 0.6
LANE_WIDTH = 10  # images


def undiscounted(threshold: float, no_object_weight: float) -> float:
    """The score that is right as often as `threshold` says. DETR's loss discounts "no object", which inflates odds."""
    return threshold / (threshold + (1 - threshold) * no_object_weight)


class Tracker:
    _last_boxes: np.ndarray
    _last_lanes: np.ndarray

    def __init__(self, least_by_id: dict[int, float]) -> None:
        """Takes each class's threshold."""
        self._library = import_extra("trackers", "track").CBIoUTracker()
        self._least = least_by_id
        self._lane_of = {class_id: lane for lane, class_id in enumerate(least_by_id)}
        self._scene: object = None
        self._next_id = 1
        self._reset()

    def follow(self, found: Detections) -> Detections:
        """From the next frame's detections, doubtful ones included, to those from the threshold up with their ids."""
        if self._begins_a_scene(found):
            self._reset()
        sure = found.scores.numpy() >= np.array([self._least[label] for label in found.labels.tolist()])
        boxes = found.to_supervision()
        # The library knows no classes. Side by side, they cannot take each other's ids.
        boxes.xyxy = boxes.xyxy + np.outer(self._lanes(found), [1.0, 0, 1, 0]) * LANE_WIDTH * max(found.size)
        boxes.confidence = np.where(sure, LIBRARY_SURE, LIBRARY_DOUBTFUL)
        boxes.data["row"] = np.arange(len(found))
        followed, ids = self._library.update(boxes), np.full(len(found), -1)
        if len(followed):
            ids[followed.data["row"]] = np.where(followed.tracker_id < 0, -1, followed.tracker_id + self._first_id)
        self._next_id = max(self._next_id, int(ids.max(initial=0)) + 1)
        return replace(found, track_ids=torch.from_numpy(ids))[sure]

    def _lanes(self, found: Detections) -> np.ndarray:
        """Each detection's class or, where the model wavers over an object, the class that it had a frame before."""
        boxes, lanes = found.boxes.numpy(), np.array([self._lane_of[label] for label in found.labels.tolist()], int)
        iou = iou_table(boxes, self._last_boxes)
        before = pair_in_order((iou + (lanes[:, None] == self._last_lanes)) * (iou > SAME_PLACE_IOU))
        lanes[before >= 0] = self._last_lanes[before[before >= 0]]
        self._last_boxes, self._last_lanes = boxes, lanes
        return lanes

    def _reset(self) -> None:
        self._library.reset()
        self._first_id = self._next_id
        self._last_boxes, self._last_lanes = np.zeros((0, 4)), np.zeros(0, int)

    def _begins_a_scene(self, found: Detections) -> bool:
        """Each video is a scene, and so is each file of pages, each folder of images, and a series of arrays."""
        is_one_file = found.frame is not None or found.page is not None
        before, self._scene = self._scene, found.source if is_one_file else os.path.dirname(found.source or "")
        return self._scene != before or found.frame == 0
