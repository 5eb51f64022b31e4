"""Reads frames 50 and 7 of a video with each decoder named, and prints who decoded them."""

import sys

from raypipe import VideoReader
from tests.support.media import numbers_in

path, *decoders = sys.argv[1:]
for decoder in decoders:
    reader = VideoReader(path, decoder)
    print(numbers_in(reader.get_batch([50, 7])), reader.decoder)
