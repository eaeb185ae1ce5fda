"""Reading, augmenting, batching and scoring labelled images."""
