"""NVDEC, through PyNvVideoCodec's low-level API. docs/contributing.md lists its traps."""
