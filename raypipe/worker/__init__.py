"""Supervised child processes that load clips, and an executor made of them. It needs no Ray."""
