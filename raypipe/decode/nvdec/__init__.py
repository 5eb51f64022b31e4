"""NVDEC, through PyNvVideoCodec's low-level API. docs/nvdec.md lists the wheel's traps."""
