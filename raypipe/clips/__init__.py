"""`ClipLoader` and its steps. `loader.py` has the whole route from a row to a sample."""
