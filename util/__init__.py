"""Settings, core types and training plumbing. Imports nothing else from the package."""
