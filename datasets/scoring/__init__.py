"""Scores for boxes, points and quadrilaterals."""
