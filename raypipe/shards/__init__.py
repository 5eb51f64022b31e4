"""The output folder: its layout, its shards and their receipts. docs/output.md gives the format."""
