"""Lasting ids for the objects in a video, by ByteTrack (Zhang et al., 2022) from Roboflow's `trackers`."""

import os
from dataclasses import replace

import numpy as np
import torch

from ..util.errors import import_extra
from .detections import Detections

DOUBTFUL = 0.5  # From this share of the threshold up, a detection keeps a track alive, but starts none.


class Tracker:
    """Boxes are followed whatever their class, so an object keeps its id when the model wavers over what it is."""

    def __init__(self, least_by_id: dict[int, float]) -> None:
        """Takes each class's threshold."""
        self._byte_track = import_extra("trackers", "track").ByteTrackTracker()
        self._least = least_by_id
        self._scene: object = None
        self._first_id = self._next_id = 1

    def follow(self, found: Detections) -> Detections:
        """From the next frame's detections, doubtful ones included, to those from the threshold up with their ids."""
        sure = found.scores.numpy() >= np.array([self._least[label] for label in found.labels.tolist()])
        boxes = found.to_supervision()
        boxes.confidence = np.where(sure, 1.0, 0.0)  # Our thresholds, in the place of ByteTrack's own.
        boxes.data["row"] = np.arange(len(found))
        if self._begins_a_scene(found):
            self._byte_track.reset()
            self._first_id = self._next_id
            self._byte_track.update(boxes)  # A track gets its id when it is seen again. The first frame need not wait.
        followed = self._byte_track.update(boxes)
        ids = np.full(len(found), -1)
        if len(followed):
            ids[followed.data["row"]] = np.where(followed.tracker_id < 0, -1, followed.tracker_id + self._first_id)
        self._next_id = max(self._next_id, int(ids.max(initial=0)) + 1)
        return replace(found, track_ids=torch.from_numpy(ids))[sure]

    def _begins_a_scene(self, found: Detections) -> bool:
        """Each video is a scene, and so is each file of pages, each folder of images, and a series of arrays."""
        is_one_file = found.frame is not None or found.page is not None
        before, self._scene = self._scene, found.source if is_one_file else os.path.dirname(found.source or "")
        return self._scene != before or found.frame == 0
