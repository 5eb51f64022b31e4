"""Datasets that are read by name. `entries` describes each, and the other modules follow that."""
