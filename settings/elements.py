"""The settings of the set elements."""

from dataclasses import dataclass

from .schema import Section, architecture, setting


@dataclass(frozen=True)
class BoxSettings(Section):
    """Boxes. For `--element box`, the default."""

    max_dets: int | None = setting(None, "detections scored in an image; auto is 100, or more for crowded data", low=11)


@dataclass(frozen=True)
class PointSettings(Section):
    """Points. For `--element point`."""

    point_radius: float | None = architecture(None, "how far a point's object reaches, in input pixels", low=1)
    match_distance: float | None = setting(
        None, "pixels of the original image within which a point is found; auto is half its box", low=0.01
    )
