"""Stage two: the STN straightens a crop, and a small CTC network (Graves et al., 2006) reads the number."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...util.device import send
from ...util.interface import Losses, Trainable
from ...util.structures import ImageBatch, Size
from .settings import ReaderConfig
from .stn import CARD_SPAN, SpatialTransformer, card_corners, identity, sample

VIEW = (96, 256)  # The straightened card as the network reads it: stretched, because digits are narrow.
BLANK = 10
# The channels of each convolution, its kernel, and its stride down and across.
STAGES = ((16, 5, (2, 2)), (32, 3, (2, 2)), (32, 3, (1, 1)), (64, 3, (2, 1)), (64, 3, (1, 1)))
NUMBER_ROW, NUMBER_ROW_SPREAD = 0.57, 0.1  # Where attention starts, as shares of the card's height.
MIN_CONTRAST = 0.06  # Contrast below this share of the crop's is noise.
LINE_WIDTH = 128


class Label(NamedTuple):
    number: str  # Empty where it is not labelled.
    corners: Tensor  # [4, 2], from -1 to 1 across the crop; NaN where they are not labelled


class Reading(NamedTuple):
    number: str
    confidence: float  # The probability that the network gives the whole number.
    corners: Tensor  # As in `Label`.


@dataclass(frozen=True)
class ReaderOutput:
    log_probabilities: Tensor  # [columns, B, 11]
    transforms: Tensor  # [passes, B, 3, 3]


def _blur(planes: Tensor, cell: int) -> Tensor:
    """A mean over about three cells each way."""
    coarse = F.avg_pool2d(F.avg_pool2d(planes, cell), 3, 1, 1, count_include_pad=False)
    return F.interpolate(coarse, planes.shape[2:], mode="bilinear")


def normalise_strokes(views: Tensor) -> Tensor:
    """[B, 3, h, w] to [B, 1, h, w]: strokes alone, light on dark and at one contrast, whatever the card's colours.

    Without it, CTC stays at chance for thousands of steps.
    """
    grey = 0.3 * views[:, :1] + 0.59 * views[:, 1:2] + 0.11 * views[:, 2:]
    detail = grey - _blur(grey, 4)
    # Ink covers less than paper does, so it lies further from the mean: the skew tells whether it is light or dark.
    cubes = detail.detach() ** 3
    polarity = torch.tanh(8 * _blur(cubes, 8) / (_blur(cubes.abs(), 8) + MIN_CONTRAST**3))
    return polarity * detail * (_blur(detail.detach().square(), 8) + MIN_CONTRAST**2).rsqrt()


class DigitLine(nn.Module):
    """Each column attends to the row that holds the number, and the columns are then read as a line."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        width, rows = 1, VIEW[0]
        for channels, kernel, stride in STAGES:
            convolution = nn.Conv2d(width, channels, kernel, stride, kernel // 2, bias=False)
            layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU(True)]
            width, rows = channels, rows // stride[0]
        self.features, self.row_score = nn.Sequential(*layers), nn.Conv2d(width, 1, 1, bias=False)
        distances = ((torch.arange(rows) + 0.5) / rows - NUMBER_ROW) / NUMBER_ROW_SPREAD
        self.row_bias = nn.Parameter(-distances.square()[:, None] / 2)
        self.line = nn.Sequential(
            nn.Conv1d(width, LINE_WIDTH, 5, padding=2, bias=False),
            *(nn.BatchNorm1d(LINE_WIDTH), nn.ReLU(True), nn.Conv1d(LINE_WIDTH, BLANK + 1, 3, padding=1)),
        )

    def forward(self, views: Tensor) -> Tensor:
        """[B, 3, *VIEW] to log-probabilities [columns, B, 11]."""
        features = self.features(normalise_strokes(views).contiguous(memory_format=torch.channels_last))
        weights = (self.row_score(features) + self.row_bias).softmax(2).to(features.dtype)
        return self.line((features * weights).sum(2)).float().permute(2, 0, 1).log_softmax(2)


class Reader(Trainable):
    def __init__(self, stn: SpatialTransformer | None, corner_weight: float) -> None:
        super().__init__()
        self.stn, self.digits, self.corner_weight = stn, DigitLine(), corner_weight

    def forward(self, crops: ImageBatch) -> ReaderOutput:
        """Each crop is a card's box with a margin. It is normalised by itself, because light varies."""
        planes = crops.pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        spread, mean = torch.std_mean(planes[:, :, ::8, ::8], (1, 2, 3), keepdim=True)
        planes.sub_(mean).div_(spread + 8)
        transforms = self.stn(planes) if self.stn else identity(planes)[None]
        return ReaderOutput(self.digits(sample(planes, transforms[-1], VIEW, CARD_SPAN)), transforms)

    def count(self, targets: Sequence[Label]) -> list[float]:
        """Digits, and coordinates of corners."""
        return [sum(len(each.number) for each in targets), sum(int(each.corners.isfinite().sum()) for each in targets)]

    def loss(self, raw: ReaderOutput, targets: Sequence[Label], totals: Sequence[float] | None = None) -> Losses:
        digits, coordinates = totals or self.count(targets)
        losses, device = Losses(), raw.transforms.device
        labelled = send(torch.tensor([bool(each.number) for each in targets]), device)
        per_card = _negative_log_likelihood(raw, [each.number for each in targets])
        losses["loss_ctc"] = (per_card * labelled).sum() / max(digits, 1)
        if self.stn:
            wanted = send(torch.stack([each.corners for each in targets]), device)
            errors = (
                torch.stack(list(map(card_corners, raw.transforms))) - wanted.nan_to_num()
            ).abs() * wanted.isfinite()
            losses["loss_corners"] = self.corner_weight * errors.mean(0).sum() / max(coordinates, 1)
        return losses

    def decode(self, raw: ReaderOutput, sizes: Sequence[Size]) -> list[Reading]:
        paths = raw.log_probabilities.argmax(2).T.tolist()
        numbers = ["".join(str(symbol) for symbol, _ in groupby(path) if symbol != BLANK) for path in paths]
        confidences = (-_negative_log_likelihood(raw, numbers)).exp().clamp(max=1).tolist()
        return list(map(Reading, numbers, confidences, card_corners(raw.transforms[-1]).detach().cpu()))


def _negative_log_likelihood(raw: ReaderOutput, numbers: Sequence[str]) -> Tensor:
    """[B]: CTC's, which sums over all the alignments of a number with the columns."""
    digits = torch.tensor([int(digit) for number in numbers for digit in number], dtype=torch.int64)
    columns, lengths = torch.full((len(numbers),), len(raw.log_probabilities)), torch.tensor(list(map(len, numbers)))
    return F.ctc_loss(
        raw.log_probabilities, send(digits, raw.transforms.device), columns, lengths, BLANK, reduction="none"
    )


def build_reader(config: ReaderConfig) -> Reader:
    stn = None if config.stn == "none" else SpatialTransformer(config.stn == "projective", config.stn_passes)
    return Reader(stn, config.corner_loss_coef).to(memory_format=torch.channels_last)
