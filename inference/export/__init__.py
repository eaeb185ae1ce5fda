"""Writing a model for other runtimes, and running such a file as a model."""
