"""Wheat heads: Wheatlo, its classifier for pretraining, and the competition's metric and submission file."""
