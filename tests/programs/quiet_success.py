"""Reads clips on an embedded Ray, and then has a worker and Ray itself say something."""

import logging
import sys

import ray.data  # noqa: F401 - it replaces the handlers of its logger

import raypipe

log = logging.FileHandler(sys.argv[2])
logging.getLogger("ray.data").addHandler(log)
clips = raypipe.read_clips([sys.argv[1]], raypipe.ClipSpec(frames=1, audio=None), max_actors=1)
print("=>", len(clips.take_all()))
logging.getLogger("ray.data").warning("A real warning")
