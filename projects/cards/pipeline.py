"""The whole pipeline: a detector's boxes, straightened and read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...datasets.holdout import Earlier
from ...inference.predictor import Predictor
from ...inference.sources import Source, read_source, source_picture, take
from ...util.checkpoint import load_checkpoint, locate
from ...util.device import autocast, pick_device, pick_dtype
from ...util.structures import ImageBatch, Size
from .crops import cut, needed_scale
from .design import HEIGHT, WIDTH
from .numbers import passes_luhn
from .perspective import SQUARE, homography
from .reader import build_reader
from .settings import ReaderConfig

MIN_CONFIDENCE = 0.5  # The Luhn check alone is too weak: one wrong number in ten passes it.


@dataclass(frozen=True)
class Card:
    number: str = field(repr=False)  # So that logging a card does not log its number.
    confidence: float
    corners: np.ndarray  # [4, 2] in the photo's pixels, clockwise from the card's own top left
    box: np.ndarray  # xyxy, the detector's
    source: Source = field(repr=False)

    @property
    def passes_luhn(self) -> bool:
        return passes_luhn(self.number)

    @property
    def is_trusted(self) -> bool:
        return self.passes_luhn and self.confidence >= MIN_CONFIDENCE

    def straightened(self) -> Image.Image:
        """The card head-on, at twice the size that the generator draws."""
        size = (2 * WIDTH, 2 * HEIGHT)
        matrix = homography((SQUARE + 1) / 2 * size, self.corners).ravel()[:8].tolist()
        return source_picture(self.source).transform(
            size, Image.Transform.PERSPECTIVE, matrix, Image.Resampling.BICUBIC
        )

    def to_dict(self) -> dict[str, Any]:
        geometry = {"corners": self.corners.round(1).tolist(), "box": self.box.round(1).tolist()}
        return {
            "number": self.number,
            "confidence": round(self.confidence, 4),
            "passes_luhn": self.passes_luhn,
            "is_trusted": self.is_trusted,
        } | geometry


def find_cards(detector: Predictor, photo: Source, threshold: float | None = None) -> np.ndarray:
    """xyxy boxes [n, 4], best first: the detector's class called card or, if it has none, all that it finds."""
    found = detector.predict(take(photo), threshold)
    knows_cards = any(category.name.casefold() == "card" for category in detector.classes)
    return found.boxes.double().numpy()[[name.casefold() == "card" or not knows_cards for name in found.names]]


class CardReader:
    def __init__(self, weights: str | Path, device: str = "auto", precision: str = "auto") -> None:
        """`weights` is a run of `wbdetr cards train`, or its checkpoint."""
        checkpoint = load_checkpoint(locate(weights), ReaderConfig.KIND)
        self.trained_on = Earlier(checkpoint.split, checkpoint.config["data"])
        self.device = pick_device(device)
        self.dtype = pick_dtype(precision, self.device)
        with torch.random.fork_rng([]):
            self.model = build_reader(ReaderConfig.restored(checkpoint.config))
        self.model.load_state_dict(checkpoint.model)
        self.model.to(self.device).eval()

    def read(self, photo: Source, boxes: np.ndarray) -> list[Card]:
        """A card for each xyxy box. One that does not read upright is also tried sideways and upside down."""
        if not len(boxes):
            return []
        pixels, size = read_source(photo, lambda _: max(map(needed_scale, boxes)))
        cards = []
        for box in boxes:
            (card,) = self._read_turned(photo, pixels, size, box, [0])
            if not card.is_trusted:
                turned = self._read_turned(photo, pixels, size, box, [1, 2, 3])
                card = next((each for each in turned if each.is_trusted), card)
            cards.append(card)
        return cards

    @torch.inference_mode()
    def _read_turned(
        self, photo: Source, pixels: Tensor, size: Size, box: np.ndarray, turns: Sequence[int]
    ) -> list[Card]:
        crops, (centre, *_), (half, *_) = zip(*(cut(pixels, size, box, each) for each in turns), strict=True)
        with autocast(self.device, self.dtype):
            readings = self.model.decode(self.model(ImageBatch.of(crops).to(self.device)), [])
        cards = []
        for (number, confidence, corners), quarters in zip(readings, turns, strict=True):
            unturned = corners.numpy() @ np.linalg.matrix_power([[0, 1], [-1, 0]], quarters)
            cards.append(Card(number, confidence, centre + half * unturned, box, photo))
        return cards
