"""Declaring settings, the sections that hold them, and resolving them from flags, YAML and checkpoints."""
