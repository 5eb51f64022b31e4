"""NVDEC, through PyNvVideoCodec's low-level API. docs/nvdec.md lists that library's traps."""
