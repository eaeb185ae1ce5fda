"""A network that needs no training, and small files to give it."""

import csv
import json
from pathlib import Path

import av
import numpy as np
import torch
from helpers import tiny_config
from scipy import ndimage

from wbdetr.inference.network import Network
from wbdetr.inference.predictor import Predictor
from wbdetr.util.checkpoint import Checkpoint
from wbdetr.util.structures import Category, Instances

CLASSES = [Category(90, "red"), Category(3, "grün"), Category(17, "=blue()")]


class Blobs(Network):
    """Finds each bright patch. Its class is its strongest colour, and its score that colour's brightness."""

    def input_size(self, size):
        return size

    def detect(self, images, original_sizes):
        return [self.blobs(image.numpy()) for image in images]

    def blobs(self, pixels):
        rows = []
        for y, x in ndimage.find_objects(ndimage.label(pixels.max(2) > 60)[0]):
            colour = pixels[y, x].mean((0, 1)) / 255
            rows.append([x.start, y.start, x.stop, y.stop, colour.argmax(), colour.max()])
        rows = torch.tensor(sorted(rows, key=lambda row: -row[5]), dtype=torch.float32).view(-1, 6)
        return Instances(rows[:, :4], rows[:, 4].long(), rows[:, 5])


def blob_finder(validated=True, **settings):
    config = tiny_config(**settings)
    return Predictor(
        Checkpoint({}, {}, CLASSES, metrics={"threshold": 0.5} if validated else {}), config, Blobs(config)
    )


def scene(*patches, size=(64, 96)):
    """Black, with a square of 12 pixels for each x, y, colour channel and brightness."""
    pixels = np.zeros((*size, 3), np.uint8)
    for x, y, channel, brightness in patches:
        pixels[y : y + 12, x : x + 12, channel] = brightness
    return pixels


def walking(count):
    return [scene((2 * step, 10, 0, 255)) for step in range(count)]


def write_video(path, frames, prepare=lambda stream: None, codec="libx264", **options):
    """At ten frames a second."""
    with av.open(str(Path(path).absolute()), "w", **options) as clip:
        stream = clip.add_stream(codec, rate=10, width=frames[0].shape[1], height=frames[0].shape[0])
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        prepare(stream)
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            clip.mux(stream.encode(frame))


def entries(folder="out"):
    return json.loads(Path(folder, "predictions.json").read_text())


def counts(folder="out"):
    with open(Path(folder, "counts.csv"), encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))
