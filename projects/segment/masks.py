"""Masks as COCO's run-length encoding (RLE), which is how we keep them."""

import warnings
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from ...util.errors import UserError
from ...util.structures import Size

Rle = dict[str, Any]  # COCO's: `size` and `counts`.


def encode(mask: np.ndarray) -> Rle:
    rle = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": list(rle["size"]), "counts": rle["counts"].decode()}


def decode(rle: Rle) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools', about numpy 2.
        return np.ascontiguousarray(coco_mask.decode(rle)).view(bool)


def area(rle: Rle) -> int:
    return int(coco_mask.area(rle))


def union(rles: list[Rle]) -> Rle:
    return coco_mask.merge(rles)


def box_of(rle: Rle) -> list[float]:
    x, y, width, height = coco_mask.toBbox(rle).tolist()
    return [x, y, x + width, y + height]


def overlap(found: Rle, truth: Rle) -> tuple[float, float]:
    """Dice and IoU."""
    iou = float(coco_mask.iou([found], [truth], [0])[0, 0])
    return 2 * iou / (1 + iou), iou


def from_coco(segmentation: Any, size: Size, path: str) -> Rle | None:
    """Polygons, or RLE with its counts as a list or as text. None if it covers nothing."""
    try:
        if isinstance(segmentation, dict):
            counts, rle = segmentation["counts"], segmentation
            if tuple(rle["size"]) != size or (isinstance(counts, list) and sum(counts) != size[0] * size[1]):
                raise ValueError("its RLE is not the image's size")
            rle = coco_mask.frPyObjects(rle, *size) if isinstance(counts, list) else rle
        elif polygons := [list(map(float, each)) for each in segmentation or () if len(each) >= 6]:
            rle = union(coco_mask.frPyObjects(polygons, *size))
        else:
            return None
        return rle if area(rle) else None
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"An object in {path} has a segmentation that cannot be read: {error}.") from None
