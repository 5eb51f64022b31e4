"""The output folder: its plan, its shards and their receipts. docs/output.md gives the format."""
