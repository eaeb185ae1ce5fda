"""Ranks the places where a model and the labels disagree.

Either side may be wrong. People slip about as often on easy objects as on hard ones, but a model errs mostly on the
hard ones: low scores, small boxes, difficult classes. So each kind of disagreement is counted among like cases of the
dataset itself, by logistic regression, and the rarer it is among them, the likelier that the label is at fault.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.optimize import linear_sum_assignment, minimize
from scipy.special import expit, logit

from ...datasets.geometry import areas, iou_table
from ...datasets.scoring.evaluator import Found
from ...datasets.table import AnnotationTable
from ..report.mistakes import HIT_IOU, on_a_crowd

NO_BOX, NO_OBJECT, WRONG_CLASS, BAD_BOX = "missing box", "no object", "wrong class", "loose or shifted box"
IOU_BANDS = (0.1, 0.3, 0.5, 0.7)  # Below the first, two boxes are different objects. From the last, they agree.
SLIP_ODDS = 0.02  # How often a label is taken to be wrong in each way. It sets the scores' scale, not their order.
NO_OBJECT_SHARE = 0.25  # People draw a box on nothing less often than they slip in the other ways.
MIN_CHANCE = 0.2  # A detection that is less likely than this to be an object has no say.


@dataclass(frozen=True)
class Suspect:
    kind: str
    score: float  # From 0 to 1.
    image: int
    row: int  # The label's row in the table, or -1.
    detection: int  # An index into the detections, or -1.


def find_suspects(table: AnnotationTable, found: Found, is_train: np.ndarray) -> list[Suspect]:
    """Most suspect first, with each label and each detection at most once. Crowds are not judged.

    `is_train` [images] tells like from unlike too: a model errs less on images that it saw, and a fold's model more.
    """
    row, iou, overlap, is_covered = _pair_up(table, found)
    features = logit(found.scores.clip(1e-4, 1 - 1e-4)), *_difficulty(table, found.images, found.boxes, is_train)
    is_paired, is_wrong_class = row >= 0, np.append(table.labels, -1)[row] != found.labels
    unlabelled_odds = _odds(~is_paired, is_paired | ~is_covered, found.labels, *features, overlap)
    has_a_say = 1 / (1 + unlabelled_odds) >= MIN_CHANCE

    # For each kind: which detections show it, and its odds against agreement among those like them.
    kinds = [(NO_BOX, ~is_paired & ~is_covered, unlabelled_odds)]
    confused = is_paired & is_wrong_class
    odds = _odds(confused, is_paired, found.labels, *features)
    odds[confused] *= _how_usual(found.labels[confused], table.labels[row[confused]], len(np.unique(table.labels)))
    kinds.append((WRONG_CLASS, confused, odds))
    for low, high in pairwise(IOU_BANDS):
        in_band = is_paired & (low <= iou) & (iou < high)
        odds = _odds(in_band, in_band | (iou >= IOU_BANDS[-1]), found.labels, *features)
        kinds.append((BAD_BOX, in_band, odds * (len(IOU_BANDS) - 1)))  # Slips spread over all the bands.
    suspects = [
        Suspect(kind, _score(odds[each]), int(found.images[each]), int(row[each]), each)
        for kind, shows_it, odds in kinds
        for each in np.flatnonzero(shows_it & has_a_say).tolist()
    ]
    suspects += _labels_on_nothing(table, row[is_paired & has_a_say], is_train)
    strongest = {(each.row, each.detection): each for each in sorted(suspects, key=lambda each: each.score)}
    return sorted(strongest.values(), key=lambda each: -each.score)


def _labels_on_nothing(table: AnnotationTable, seen_rows: np.ndarray, is_train: np.ndarray) -> Iterator[Suspect]:
    unseen, owners = ~np.isin(np.arange(len(table.labels)), seen_rows), table.owners()
    odds = _odds(unseen, ~table.crowd, table.labels, *_difficulty(table, owners, table.boxes, is_train))
    for row in np.flatnonzero(unseen & ~table.crowd).tolist():
        yield Suspect(NO_OBJECT, _score(odds[row] / NO_OBJECT_SHARE), int(owners[row]), row, -1)


def _difficulty(
    table: AnnotationTable, images: np.ndarray, boxes: np.ndarray, is_train: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Two features of each box [n, 4] in these images [n]: its log size, and whether it is in a training image."""
    return np.log(areas(boxes).clip(min=1) / table.sizes.prod(1)[images]), is_train[images].astype(float)


def _how_usual(predicted: np.ndarray, labelled: np.ndarray, classes: int) -> np.ndarray:
    """Slips go to any class, but a model confuses look-alikes. Above 1 for a pair with more than an even share."""
    _, pair, pair_counts = np.unique(np.stack([predicted, labelled]), axis=1, return_inverse=True, return_counts=True)
    others = max(1, classes - 1)
    return others * (pair_counts[pair.ravel()] + 1) / (np.bincount(predicted)[predicted] + others)


def _score(odds: float) -> float:
    return float(SLIP_ODDS / (SLIP_ODDS + odds))


def _pair_up(table: AnnotationTable, found: Found) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Matches detections and labels one to one, whatever their classes.

    For each detection: its label's row, or -1; their IoU; its highest IoU with a better detection; and whether a label
    or a crowd covers it, so that it cannot be a missing box.
    """
    count = len(found.scores)
    partner, fit, overlap, is_covered = np.full(count, -1), np.zeros(count), np.zeros(count), np.zeros(count, bool)
    for image, (first, last) in enumerate(pairwise(np.searchsorted(found.images, np.arange(len(table) + 1)))):
        own, rows = found.where(slice(first, last)), table.rows(image)
        iou = iou_table(own.boxes, table.boxes[rows])
        # The score counts, or a wrong label would always find some faint detection that fits it.
        detections, places = linear_sum_assignment(own.scores[:, None] * iou * (iou >= IOU_BANDS[0]), maximize=True)
        touch = iou[detections, places] >= IOU_BANDS[0]
        detections, places = detections[touch], places[touch]
        partner[first + detections], fit[first + detections] = rows[places], iou[detections, places]
        overlap[first:last] = np.tril(iou_table(own.boxes, own.boxes), -1).max(1, initial=0)
        is_covered[first:last] = (iou >= HIT_IOU).any(1) | on_a_crowd(table, image, own.boxes, own.labels)
    return partner, fit, overlap, is_covered


def _odds(happened: np.ndarray, among: np.ndarray, labels: np.ndarray, *features: np.ndarray) -> np.ndarray:
    """[n], the odds of `happened` for cases of each one's class and features, fitted on those that are `among`."""
    if not among.any():
        return np.ones(len(among))
    inputs = np.column_stack([np.ones(len(among)), *(each - each[among].mean() for each in features)])
    x, y, classes, width = inputs[among], happened[among], labels[among], inputs.shape[1]

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        """A weight for each input, then an offset for each class. A unit Gaussian prior steadies rare classes."""
        logits = x @ weights[:width] + weights[width:][classes]
        errors = expit(logits) - y
        gradient = np.concatenate([errors @ x, np.bincount(classes, errors, len(weights) - width)])
        return (np.logaddexp(0, logits) - y * logits).sum() + weights @ weights / 2, gradient + weights

    weights = minimize(loss_and_gradient, np.zeros(width + labels.max() + 1), jac=True, method="L-BFGS-B").x
    return np.exp(inputs @ weights[:width] + weights[width:][labels])
