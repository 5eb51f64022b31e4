"""Local disks, `s3://` and `gs://` through `pyarrow.fs`, and reading over `http(s)://`."""
