"""The detectors, their parts and their losses."""
