"""A model at work on the labels: finding those that are wrong, and choosing the photos to label next."""
