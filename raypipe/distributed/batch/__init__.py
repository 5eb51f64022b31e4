"""Ray Data actor pools: the executor of `run` and `pack`, and `read_clips`."""
