"""From an annotation table to batches: augmentation plans, rendering, batching and loaders."""
