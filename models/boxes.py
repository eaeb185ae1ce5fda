"""Box geometry. Everything broadcasts over the leading dimensions, so one formula serves pairs and tables."""

import torch
from torch import Tensor

TINY = 1e-12
MAX_LOG_GROWTH = 6.0


def to_corners(boxes: Tensor) -> Tensor:
    """[..., 4]: centre and size to xyxy."""
    centre, size = boxes.split(2, dim=-1)
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def to_centred(boxes: Tensor) -> Tensor:
    """[..., 4]: xyxy to centre and size."""
    first, last = boxes.split(2, dim=-1)
    return torch.cat([(first + last) / 2, last - first], dim=-1)


def box_scale(sizes: Tensor) -> Tensor:
    """Heights and widths [..., 2] to the factors [..., 4] that turn fractions into pixels."""
    return torch.cat([sizes.flip(-1)] * 2, dim=-1).float()


def move_box(box: Tensor, change: Tensor) -> Tensor:
    """Shifts centre-and-size boxes [4, ...] in units of their size, and scales them on a log scale."""
    growth = change[2:].clamp(-MAX_LOG_GROWTH, MAX_LOG_GROWTH).exp()
    return torch.cat([box[:2] + change[:2] * box[2:], box[2:] * growth])


def compare_boxes(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The L1 distance along each axis [2, ...], the IoU and the generalised IoU of centre-and-size boxes [4, ...].

    Coordinates come first so that each operation runs along a long, contiguous dimension.
    """
    apart, size_gap, both = (a[:2] - b[:2]).abs(), (a[2:] - b[2:]).abs(), (a[2:] + b[2:]) / 2
    # Along each axis: how far the boxes are from coinciding, whether side by side or one inside the other.
    slack = torch.maximum(apart, size_gap / 2)
    overlap, hull = (both - slack).clamp(min=0), both + slack
    intersection, hull_area = overlap[0] * overlap[1], hull[0] * hull[1] + TINY
    union = a[2] * a[3] + b[2] * b[3] - intersection + TINY
    iou = intersection / union
    return apart + size_gap, iou, iou - 1 + union / hull_area
