"""Reads a container once: its tracks, their packets, and which packet holds which frame."""
