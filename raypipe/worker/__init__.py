"""The supervised child process in which clips are loaded. Nothing here imports Ray."""
