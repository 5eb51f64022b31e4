"""Prints how many samples each of its arguments holds, or why they cannot be read."""

import sys

from raypipe import ConfigError, read_shards

for path in sys.argv[1:]:
    try:
        print("=>", len(list(read_shards(path, "numpy"))))
    except (ConfigError, TypeError) as error:
        print("=>", f"{type(error).__name__}: {error}")
