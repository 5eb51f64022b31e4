"""Prints each row's key, and the size of its video if that is in an archive.

Arguments: the limit on descriptors, the size up to which a file is fetched whole, and manifests.
pyarrow holds the GIL while it starts a download from Cloud Storage, so this cannot run in the same
process as the emulator's proxy.
"""

import resource
import sys

resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[1]),) * 2)

from raypipe import ConfigError, read_manifest  # noqa: E402
from raypipe.storage import remote  # noqa: E402

remote.WHOLE_FILE_BYTES = int(sys.argv[2])
for manifest in sys.argv[3:]:
    try:
        for row in read_manifest(manifest):
            if not hasattr(row["path"], "place"):
                print(row["key"], "loose")
                continue
            with row["path"].place.open("") as file:
                print(row["key"], len(file.read()))
    except ConfigError as error:
        print(error)
