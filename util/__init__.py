"""Core types, checkpoints, devices, processes, the console, files and errors. Imports nothing else from the package."""
