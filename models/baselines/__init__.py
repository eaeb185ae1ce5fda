"""Other people's detectors, to compare with and to start from."""
