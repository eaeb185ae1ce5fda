"""Whole jobs, from settings to files on disk, shared by the commands and the Python API."""
