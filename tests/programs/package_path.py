"""Prints where raypipe is imported from."""

import raypipe

print(raypipe.__file__)
