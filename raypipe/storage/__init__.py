"""Where bytes are: files and URLs through `pyarrow.fs` or HTTP, archives, and Parquet cells."""
