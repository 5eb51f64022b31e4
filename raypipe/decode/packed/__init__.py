"""Reads the clips of a pack from their own tables, with no demuxer."""
