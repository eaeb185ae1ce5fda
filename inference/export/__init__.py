"""Writing a model for other runtimes."""
