"""Reads masks as people save them in image files, and refuses by name those that could be read in two ways."""

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from ...datasets.images import load_pixels, opened
from ...util.errors import UserError
from ...util.structures import Size

MATPLOTLIB_ZERO = (68, 1, 84)  # The colour in which `plt.imsave` saves a mask's background.
VOC_VOID = (224, 224, 192)  # The band that Pascal VOC leaves unlabelled around each object.
JPEG_NOISE = 48  # What ringing can lift black to.
SPECK = 2e-4  # of the mask's area
# Shares of the picture's edge.
SURROUNDED, MOST_OF_THE_EDGE = 0.98, 0.75
ADVICE = "Save the object as white and the background as black, or give COCO JSON."


class Ambiguous(Exception):
    """Says, of a mask file, why it is unclear which pixels are the object."""


def read_mask(path: str, photo: str, size: Size) -> np.ndarray:
    """[h, w], true on the object. It may be painted, numbered, or cut out of the photo."""
    with opened(path) as image:
        lossy, picture = image.format in ("JPEG", "MPO", "WEBP", "AVIF", "HEIF"), ImageOps.exif_transpose(image)
        values = _values(picture)
    if values.shape[:2] != size:
        raise UserError(f"{path} is {values.shape[1]}x{values.shape[0]}, and its photo is {size[1]}x{size[0]}.")
    if (values == 255).all() or (picture.mode == "I;16" and (values == 65535).all()):
        return np.ones(size, dtype=bool)
    try:
        mask = _from_labels(values) if _holds_labels(values, lossy) else _from_shades(values, photo, lossy)
        if edge_of(mask).mean() >= SURROUNDED:
            raise Ambiguous("marks the whole edge of the picture, so it seems inverted")
    except Ambiguous as reason:
        raise UserError(f"The mask {path} {reason}. {ADVICE}") from None
    if lossy:  # One stray pixel would stretch the prompt's box.
        parts = ndimage.label(mask, np.ones((3, 3)))[0]
        mask &= (np.bincount(parts.ravel()) > SPECK * mask.sum())[parts]
    return mask


def edge_of(plane: np.ndarray) -> np.ndarray:
    """The pixels on the four sides."""
    return np.concatenate([plane[0], plane[-1], plane[:, 0], plane[:, -1]])


def _values(picture: Image.Image) -> np.ndarray:
    """The channels that hold the mask: [h, w, 1] or [h, w, 3]."""
    if picture.has_transparency_data:
        alpha = np.asarray(picture.convert("RGBA"))[..., 3:]
        if alpha.min() < alpha.max() / 2:
            return alpha
    if len(picture.getbands()) == 1 and picture.mode not in ("P", "1"):
        return np.nan_to_num(np.asarray(picture))[..., None]
    colours = np.array(picture.convert("RGBA").convert("RGB") if picture.mode == "P" else picture.convert("RGB"))
    if picture.mode == "P":
        if not colours.any():  # Numbers that were saved with no palette.
            return np.asarray(picture)[..., None]
        colours[(np.asarray(picture) == 255) & (colours == VOC_VOID).all(2)] = 0
    is_grey = (colours[..., 0] == colours[..., 1]).all() and (colours[..., 0] == colours[..., 2]).all()
    return colours[..., :1] if is_grey else colours


def _codes(values: np.ndarray) -> np.ndarray:
    """One number for each pixel's value or colour: [..., channels] to [...]."""
    if values.shape[-1] == 1:
        return values[..., 0]
    red, green, blue = (values[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _holds_labels(values: np.ndarray, lossy: bool) -> bool:
    """Labels fill regions evenly. The shades of a soft edge, of JPEG's ringing or of a photo change at every pixel."""
    if not lossy and values.shape[2] == 1 and values.dtype.kind in "iu" and values.max() < 128:
        return True  # Too dark to have been painted, however thin the objects are.
    codes = _codes(values)
    inner = codes[:-1, :-1]
    between = (inner != codes.min()) & (inner != codes.max())
    even = (inner == codes[1:, :-1]) & (inner == codes[:-1, 1:])
    _, value_of, pixels = np.unique(inner[between], return_inverse=True, return_counts=True)
    fills_regions = np.bincount(value_of, even[between]) >= pixels / 5
    # JPEG's blocks can be even too, so a format that may be lossy needs every value to pass.
    return bool(fills_regions.all() or (not lossy and fills_regions.mean() > 0.5))


def _from_labels(values: np.ndarray) -> np.ndarray:
    """Every label but the background's is the object."""
    codes = _codes(values)
    if values.shape[2] == 1 and codes.max() == 255 and (lower := codes[(codes > 0) & (codes < 255)]).size:
        if lower.max() <= 32:
            raise Ambiguous("has 255 beside small numbers, where it may be an object or pixels to ignore")
        is_band = not (ndimage.binary_dilation(codes == 255) & (codes == 0)).any()
        if lower.min() == lower.max() and is_band:
            raise Ambiguous(f"is a trimap, whose band of {lower[0]:g} may or may not belong to the object")
    if (codes == 0).any():
        return codes > 0
    if values.shape[2] == 3 and (is_zero := codes == _codes(np.array(MATPLOTLIB_ZERO))).any():
        return ~is_zero
    # With no zero, the darkest value is the background, if the edge of the picture confirms it.
    brightness = values.sum(2, dtype=np.float32)
    darkest = codes == codes.flat[brightness.argmin()]
    if darkest.all():
        raise Ambiguous("has one value everywhere, which is neither black nor white")
    if edge_of(darkest).mean() < MOST_OF_THE_EDGE:
        raise Ambiguous("has no 0, and its lowest value does not surround the rest, so its background is unknown")
    return ~darkest


def _from_shades(values: np.ndarray, photo: str, lossy: bool) -> np.ndarray:
    """A mask with soft edges or JPEG's noise, or the object cut out of its photo."""
    level = values.max(2)
    if lossy and level.max() <= 3:  # 0 and 1, as JPEG leaves them.
        return level > 0
    if values.shape[2] == 3 and level.min() > JPEG_NOISE / 2:
        level = np.abs(values.astype(np.int16) - np.array(MATPLOTLIB_ZERO, dtype=np.int16)).max(2)
    elif values.dtype == np.uint8 and (cut_out := _from_cut_out(values, photo, lossy)) is not None:
        return cut_out
    top = float(level.max())
    bright, visible = level > top / 2, level > top * JPEG_NOISE / 255
    if visible.all():
        raise Ambiguous("has many shades and no black background")
    # A soft edge slopes down from the object. A dim area that is level, or that stands alone, is something else.
    dim = visible & ~bright
    if dim.sum() > (tolerated := 10 * SPECK * bright.sum()):
        is_level = ndimage.maximum_filter(level, 5) - ndimage.minimum_filter(level, 5) <= top / 50
        parts = ndimage.label(visible, np.ones((3, 3)))[0]
        is_alone = (np.bincount(parts[bright], minlength=parts.max() + 1) == 0)[parts]
        if (dim & (is_level | is_alone)).sum() > tolerated:
            raise Ambiguous("has dim areas beside bright ones, which may or may not belong to the object")
    return bright


def _from_cut_out(values: np.ndarray, photo: str, lossy: bool) -> np.ndarray | None:
    """The mask, if the file's lit pixels are more like the photo's than like one colour of paint."""
    level, pixels = values.max(2), load_pixels(photo).numpy()
    pixels = pixels if values.shape[2] == 3 else np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    lit = level > min(JPEG_NOISE, level.max() / 2)
    shown = values[lit].astype(np.float32)
    from_paint = np.abs(shown - np.median(values[level > level.max() / 2], axis=0)).mean()
    if np.abs(shown - pixels[lit]).mean() >= min(from_paint, JPEG_NOISE / 2):
        return None
    # Where the photo itself is black, the nearest pixel that can tell decides.
    light = pixels.max(2)
    nearest = ndimage.distance_transform_edt(
        light <= (JPEG_NOISE if lossy else 0), return_distances=False, return_indices=True
    )
    return (level > light / 2)[tuple(nearest)]
