"""Encodes one row as a small MP4 file that is quick to seek in. `decode/packed` reads it."""
