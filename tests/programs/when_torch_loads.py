"""Prints whether torch is loaded after `prepare`, and after the first clip."""

import sys

import raypipe

path, audio = sys.argv[1:]
loader = raypipe.ClipLoader(raypipe.ClipSpec(audio=audio), "cpu", arrays="numpy")
loader.prepare()
print("torch" in sys.modules)
loader(path)
print("torch" in sys.modules)
