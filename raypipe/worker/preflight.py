"""What can be found wrong with a job before Ray starts."""

import os
import re
import socket

from raypipe import limits
from raypipe.clips.sampling import listed_numbers
from raypipe.config import Job
from raypipe.decode.nvdec.driver import Machine, describe_machine_from_outside
from raypipe.errors import ConfigError, JobError
from raypipe.sample import Manifest
from raypipe.storage import locations, remote
from raypipe.worker.shared_disk import LocalVideos

_CONNECT_SECONDS = 20
_PROBED_ROWS = 32
_MIN_ROWS_FOR_ROOT_CHECK = 4
_AUDIO_BYTES = {"ast": 4 * 128 * 1024, "cavmae": 4 * 128 * 1024, "whisper": 4 * 80 * 3000}
_AUDIO_BYTES |= {"imagebind": 4 * 3 * 128 * 204, "vggsound": 4 * 257 * 1004}


def sample_bytes(job: Job) -> int | None:
    """A stored sample's size, where the settings alone decide it."""
    clip = job.clip
    audio_bytes = _AUDIO_BYTES.get(str(clip.audio)) if clip.audio else 0
    is_fixed = clip.frames == 0 or (clip.frames and clip.size and job.frame_format == "raw")
    has_plugins = clip.transform is not None or clip.video_transform is not None
    if audio_bytes is None or not is_fixed or has_plugins:
        return None
    return _video_bytes(job) + clip.windows * audio_bytes // (
        2 if job.audio_dtype == "float16" else 1
    )


def _video_bytes(job: Job) -> int:
    size = job.clip.size or 0
    pixels = size * size if isinstance(size, int) else size[0] * size[1]
    return job.clip.windows * (job.clip.frames or 0) * pixels * job.clip.bytes_per_pixel


def check_settings(job: Job, manifest: Manifest) -> None:
    if (size_bytes := _video_bytes(job)) > limits.MAX_SAMPLE_BYTES:
        limit = f"the limit is {limits.MAX_SAMPLE_BYTES:,}"
        raise ConfigError(f"every sample would take {size_bytes:,} bytes, and {limit}")
    urls = (path for path in manifest.columns["path"] if not path.startswith("/"))
    for scheme in set(map(locations.scheme_of, urls)).difference(locations.READABLE_SCHEMES):
        raise ConfigError(f"{job.manifest}: videos at {scheme}:// cannot be read")
    if (name := job.clip.sampler) in ("times", "indices"):
        cells = manifest.columns.get(str(name), [None])
        for key, cell in zip(manifest.columns["key"], cells, strict=False):
            try:
                listed_numbers({str(name): cell}, str(name))
            except ValueError as error:
                raise ConfigError(f"{job.manifest}: row {key}: {error}") from None


def find_videos(job: Job, manifest: Manifest) -> LocalVideos | None:
    """Stop if no video is where the manifest says."""
    every: list[str] = manifest.columns["path"]
    paths = every[:_PROBED_ROWS] + every[_PROBED_ROWS :: max(1, len(every) // (2 * _PROBED_ROWS))]
    if found := remote.first_existing(paths):
        if not found.startswith("/"):
            return None
        return LocalVideos(_common_folder([path for path in every if path.startswith("/")]), found)
    if job.max_failed == 1 or len(every) < _MIN_ROWS_FOR_ROOT_CHECK:
        return None
    raise JobError(
        f"the first videos are all missing, such as {paths[0]}; "
        "set --root to the folder that the manifest's paths start at"
    )


def _common_folder(paths: list[str]) -> str:
    return os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))])


def local_machine(job: Job) -> Machine:
    """The GPUs that an embedded Ray would decode on."""
    if job.decoder == "cpu" or job.clip.frames == 0:
        return Machine(0, 0, "")
    machine = describe_machine_from_outside()
    check_nvdec_is_optional(job, machine)
    return machine


def check_nvdec_is_optional(job: Job, machine: Machine) -> None:
    """Raises if the machine has no NVDEC, and the job cannot do without."""
    if machine.problem and (job.decoder == "nvdec" or job.device == "cuda"):
        raise ConfigError(f"the job needs NVDEC, but {machine.problem}; use auto or cpu")


def check_address(address: str | None) -> None:
    """Ray would go on trying a dead HOST:PORT for many minutes."""
    if found := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address or ""):
        try:
            socket.create_connection((found[1], int(found[2])), _CONNECT_SECONDS).close()
        except OSError as error:
            raise JobError(f"no Ray cluster answers at {address}: {error}") from None
