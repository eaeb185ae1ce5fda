"""A run's state, optimisers, schedule, metrics and folder."""
