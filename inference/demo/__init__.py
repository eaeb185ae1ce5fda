"""The demo pages: a small server for this machine only, and the detector's page."""
