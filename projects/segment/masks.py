"""Masks: as people save them in image files, as COCO writes them, and as the run-length codes that we keep."""

import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from scipy import ndimage

from ...datasets.images import load_pixels, opened
from ...util.errors import UserError
from ...util.structures import Size

Rle = dict[str, Any]  # COCO's: `size` and `counts`.
JPEG_NOISE = 48  # What ringing can lift black to.
MOST_LABELS = 32  # A lossless file with no more values than this numbers its objects.
SURROUNDED = 0.98
SPECK = 2e-4  # of the mask's area


def encode(mask: np.ndarray) -> Rle:
    rle = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": list(rle["size"]), "counts": rle["counts"].decode()}


def decode(rle: Rle) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools', about numpy 2.
        return np.ascontiguousarray(coco_mask.decode(rle)).view(bool)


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
            rle = coco_mask.merge(coco_mask.frPyObjects(polygons, *size))
        else:
            return None
        return rle if coco_mask.area(rle) else None
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"An object in {path} has a segmentation that cannot be read: {error}.") from None


def read_mask(path: str, photo: str, size: Size) -> np.ndarray:
    """[h, w], true on the object. It may be white or any colour on black, numbered, or cut out of the photo."""
    with opened(path) as image:
        lossy, picture = image.format in ("JPEG", "WEBP"), ImageOps.exif_transpose(image)
        alpha = np.asarray(picture.convert("RGBA"))[..., 3] if picture.has_transparency_data else None
        values = np.atleast_3d(
            np.asarray(picture if len(picture.getbands()) == 1 and picture.mode != "P" else picture.convert("RGB"))
        )
    if values.shape[:2] != size:
        raise UserError(f"{path} is {values.shape[1]}x{values.shape[0]}, and its photo is {size[1]}x{size[0]}.")
    mask = alpha > 127 if alpha is not None and alpha.min() <= 127 else _lit(values, photo, lossy)
    if lossy:  # One stray pixel would stretch the prompt's box.
        parts = ndimage.label(mask, np.ones((3, 3)))[0]
        mask &= (np.bincount(parts.ravel()) > SPECK * mask.sum())[parts]
    if np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean() >= SURROUNDED and not mask.all():
        raise UserError(f"{path} is light all round its edge, so it seems inverted. The background must be black.")
    return mask


def _lit(values: np.ndarray, photo: str, lossy: bool) -> np.ndarray:
    level = values.max(2)
    if level.max() <= (JPEG_NOISE if lossy else 1) or (not lossy and len(np.unique(level)) <= MOST_LABELS):
        return level > (level.max() // 3 if lossy else 0)
    bright = level > level.max() / 2
    pixels = load_pixels(photo).numpy()
    pixels = pixels if values.shape[2] == 3 else np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    shown = values[level > min(JPEG_NOISE, level.max() / 2)].astype(np.float32)
    like_paint = np.abs(shown - np.median(values[bright], axis=0)).mean()
    if like_paint <= np.abs(shown - pixels[level > min(JPEG_NOISE, level.max() / 2)]).mean():
        return bright
    # A cut-out keeps the photo's pixels. Where the photo itself is black, the nearest pixel that can tell decides.
    light = pixels.max(2)
    nearest = ndimage.distance_transform_edt(
        light <= (JPEG_NOISE if lossy else 0), return_distances=False, return_indices=True
    )
    return (level > light / 2)[tuple(nearest)]
