"""CVAT's own XML, for images or for video, with all of them in one file."""

import math
import re
from collections import defaultdict
from xml.etree.ElementTree import Element

import numpy as np

from ...util.structures import Size
from ..images import MOST_PIXELS
from .draft import Draft
from .finding import find_images
from .listing import Listing, head_of
from .naming import split_named
from .parsing import number, read_xml, reading, stated_size, text_at

Frames = dict[tuple[str, str], tuple[Size, list[tuple[str, Element]]]]  # By subset and name: size, classes and shapes.


def find(listing: Listing) -> list[list[str]]:
    files = [path for path in listing.files(".xml") if not listing.has_image(path)]
    return listing.by_split_family([path for path in files if re.search(rb"<annotations[\s>]", head_of(path, 1000))])


def read(files: list[str], listing: Listing, draft: Draft) -> None:
    for path in files:
        root = read_xml(path)
        with reading(path, "CVAT XML"):
            for label in root.iterfind("meta/*/labels/label"):
                if text_at(label, "type") != "tag" and not text_at(label, "parent"):
                    draft.label_of(text_at(label, "name"))
            frames = _frames(root)
            for subset in dict.fromkeys(subset for subset, _ in frames):
                split = split_named(subset) or listing.split_of_file(path)
                names = [name for each, name in frames if each == subset]
                # A project's export keeps each subset's images in a folder of that name.
                stated = [f"{subset}/{name}" if listing.folders_named(subset) else name for name in names]
                for name, found in zip(names, find_images(stated, path, split, listing, draft), strict=True):
                    if not found:
                        draft.add_missing(name, split)
                        continue
                    size, shapes = frames[subset, name]
                    image = draft.add_image(found, split, size, source=path)
                    for class_name, shape in shapes:
                        _add_shape(draft, image, draft.label_of(class_name), shape)
    draft.number_classes()


def _frames(root: Element) -> Frames:
    frames: Frames = defaultdict(lambda: ((0, 0), []))
    for image in root.iterfind("image"):
        key = image.get("subset", ""), image.attrib["name"]
        if key in frames:
            raise ValueError(f"two images are called {key[1]}")
        shapes = [(shape.attrib["label"], shape) for shape in image if shape.tag != "tag"]
        frames[key] = stated_size(image.get("height"), image.get("width")), shapes
    for track in root.iterfind("track"):
        for shape in track:
            _, shapes = frames[track.get("subset", ""), f"frame_{int(shape.attrib['frame']):06}"]
            if shape.get("outside") != "1":
                shapes.append((track.attrib["label"], shape))
    return frames


def _add_shape(draft: Draft, image: int, label: int, shape: Element) -> None:
    def numbers(*names: str) -> list[float]:
        return [number(shape.attrib[name]) for name in names]

    degrees = number(shape.get("rotation") or 0)
    if shape.tag == "box":
        draft.add_rotated(image, label, numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    elif shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        added = draft.add_object(image, label, (x, y, x + width, y + height))
        if "segmentation" in draft.extras:
            draft.extras["segmentation"][added] = _coco_mask(shape, draft.stated_sizes[image])
    elif shape.tag == "ellipse":
        x, y, a, b = numbers("cx", "cy", "rx", "ry")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
        draft.add_object(image, label, (x - across, y - down, x + across, y + down))
    elif lists := [each.attrib["points"] for each in shape.iter() if each.get("points") and each.get("outside") != "1"]:
        points = [list(map(number, pair.split(","))) for pair in ";".join(lists).split(";")]
        if shape.tag == "polygon":
            draft.add_polygons(image, label, [points])
        else:
            draft.add_outline(image, label, points)
    else:
        raise ValueError(f"a <{shape.tag}> gives no box")


def _coco_mask(shape: Element, size: Size) -> dict[str, object]:
    """CVAT's runs go along the rows of the mask's box, and COCO's down the columns of the whole image."""
    x, y, width, height = (int(shape.attrib[name]) for name in ("left", "top", "width", "height"))
    runs = [int(run) for run in shape.attrib["rle"].split(",")]
    if sum(runs) != width * height or max(width * height, size[0] * size[1]) > MOST_PIXELS:
        raise ValueError("a mask does not fit its box or its image")
    mask = np.zeros(size, dtype=bool)
    mask[y : y + height, x : x + width] = np.repeat(np.arange(len(runs)) % 2, runs).reshape(height, width)
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    return {"size": list(size), "counts": np.diff([0, *changes, mask.size]).tolist()}
