"""What both a job and the readers of manifests have to know of an output's folder."""

FORMAT_VERSION = 4
"""That of every new output. Those of versions 1 to 3 have checksums only of whole shards."""
FIRST_CHECKED_VERSION = 4
JOB_FILE = "_job.json"
RECEIPTS = "_receipts"
MAIN_SUFFIX = "mp4"
"""In a pack, how the name ends of the clip for a row's `path`."""
PACK_INDEX_FOLDER = "_pack_index"


def shard_stem(shard: int) -> str:
    return f"shard-{shard:05d}"


def receipt_name(shard: int) -> str:
    return f"{RECEIPTS}/{shard_stem(shard)}.json"


def mark_name(shard: int) -> str:
    """Name the empty file that says that a shard has been found damaged."""
    return f"{RECEIPTS}/{shard_stem(shard)}.suspect"


def index_name(shard: int) -> str:
    return f"{PACK_INDEX_FOLDER}/{shard_stem(shard)}.parquet"
