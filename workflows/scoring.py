"""Picks the evaluator that suits a model's element."""

from collections.abc import Sequence

from ..datasets.scoring.boxes import BoxEvaluator
from ..datasets.scoring.evaluator import SetEvaluator
from ..datasets.scoring.points import PointEvaluator, QuadEvaluator
from ..datasets.table import AnnotationTable
from ..models.build import build_element
from ..settings.config import Config
from ..util.structures import Category


def build_evaluator(
    table: AnnotationTable, classes: Sequence[Category], config: Config, threshold: float | None = None
) -> SetEvaluator:
    """Precision and recall count detections from `threshold` up; by default, from the score of the best F1."""
    scored_as = build_element(config).scored_as
    if scored_as == "point":
        return PointEvaluator(table, classes, config.tile, threshold, config.get("match_distance"))
    if scored_as == "quad":
        return QuadEvaluator(table, classes, config.tile, threshold)
    return BoxEvaluator(table, classes, config.get("max_dets"), config.tile, threshold)
