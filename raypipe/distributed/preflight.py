"""What can be found wrong with a job before Ray starts."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raypipe import limits
from raypipe.columns import Row
from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine, describe_machine_from_outside
from raypipe.errors import ConfigError, JobError
from raypipe.sampling import listed_numbers
from raypipe.storage import locations, remote

_PROBED_ROWS = 32
_MIN_ROWS_FOR_ROOT_CHECK = 4
_AUDIO_BYTES = {"ast": 4 * 128 * 1024, "cavmae": 4 * 128 * 1024, "whisper": 4 * 80 * 3000}
_AUDIO_BYTES |= {"imagebind": 4 * 3 * 128 * 204, "vggsound": 4 * 257 * 1004}


def sample_bytes(job: Job) -> int | None:
    """A stored sample's size, where the settings alone decide it."""
    clip = job.clip
    audio_bytes = _AUDIO_BYTES.get(str(clip.audio)) if clip.audio else 0
    is_fixed = clip.frames == 0 or (clip.frames and clip.size and job.frame_format == "raw")
    if audio_bytes is None or not is_fixed:
        return None
    return _video_bytes(job) + clip.windows * audio_bytes // (
        2 if job.audio_dtype == "float16" else 1
    )


def _video_bytes(job: Job) -> int:
    size = job.clip.size or 0
    pixels = size * size if isinstance(size, int) else size[0] * size[1]
    return job.clip.windows * (job.clip.frames or 0) * 3 * pixels


def check_settings(job: Job, rows: Sequence[Row]) -> None:
    if (size_bytes := _video_bytes(job)) > limits.MAX_SAMPLE_BYTES:
        limit = f"the limit is {limits.MAX_SAMPLE_BYTES:,}"
        raise ConfigError(f"every sample would take {size_bytes:,} bytes, and {limit}")
    for row in rows:
        try:
            if job.clip.sampler in ("times", "indices"):
                listed_numbers(row, str(job.clip.sampler))
            if (scheme := locations.scheme_of(row["path"])) not in locations.READABLE_SCHEMES:
                raise ValueError(f"{scheme}:// cannot be read")
        except ValueError as error:
            raise ConfigError(f"{job.manifest}: row {row['key']}: {error}") from None


def find_videos(job: Job, rows: Sequence[Row]) -> str | None:
    """Stop if no video is where the manifest says. Gives the local folder that holds them."""
    spread = rows[_PROBED_ROWS :: max(1, len(rows) // (2 * _PROBED_ROWS))]
    paths = [row["path"] for row in (*rows[:_PROBED_ROWS], *spread)]
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, len(paths), 8):
            group = paths[start : start + 8]
            if any(found := list(pool.map(remote.exists, group))):
                local: list[str] = [
                    row["path"] for row in rows if not locations.scheme_of(row["path"])
                ]
                if locations.scheme_of(group[found.index(True)]):
                    return None
                return os.path.commonpath(list({os.path.dirname(path) for path in local}))
    if job.max_failed == 1 or len(rows) < _MIN_ROWS_FOR_ROOT_CHECK:
        return None
    raise JobError(
        f"the first videos are all missing, such as {paths[0]}; "
        "set --root to the folder that the manifest's paths start at"
    )


def local_machine(job: Job) -> Machine:
    """The GPUs that an embedded Ray would decode on."""
    if job.decoder == "cpu" or job.clip.frames == 0:
        return Machine(0, 0, "")
    machine = describe_machine_from_outside()
    if machine.problem and job.decoder == "nvdec":
        raise ConfigError(f"decoder is nvdec, but {machine.problem}; use auto or cpu")
    return machine
