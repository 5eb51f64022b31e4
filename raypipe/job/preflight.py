"""What can be told about a job from its settings and this machine, before Ray starts."""

from raypipe import limits
from raypipe.clips.columns import check_cells
from raypipe.config import ClipSpec, Job
from raypipe.decode.geometry import Shape
from raypipe.decode.nvdec.driver import Machine, describe_machine_from_outside
from raypipe.errors import ConfigError
from raypipe.manifest import Manifest
from raypipe.sample import check_no_column_is_replaced
from raypipe.shards.records import RecordFormat
from raypipe.storage import locations
from raypipe.transforms.sizes import frame_size

_AUDIO_VALUES = {"ast": 128 * 1024, "cavmae": 128 * 1024, "whisper": 80 * 3000}
_AUDIO_VALUES |= {"imagebind": 3 * 128 * 204, "vggsound": 257 * 1004}


def sample_bytes(clip: ClipSpec, stored_as: RecordFormat) -> int | None:
    """Return a stored sample's size, if the settings alone decide it."""
    audio_values = _AUDIO_VALUES.get(str(clip.audio)) if clip.audio else 0
    views = clip.all_views.values()
    is_fixed = all(view.frames and view.size and not stored_as.jpeg_quality for view in views)
    has_plugins = clip.transform is not None or any(view.video_transform for view in views)
    if audio_values is None or not is_fixed or has_plugins:
        return None
    bytes_per_value = 2 if stored_as.audio_dtype == "float16" else 4
    return _video_bytes(clip) + clip.audio_clips * audio_values * bytes_per_value


def typical_sample_bytes(clip: ClipSpec) -> int | None:
    """Estimate a sample's size before any transform, or return None if only its video can tell."""
    if not all(view.frames and (view.size or view.buckets) for view in clip.all_views.values()):
        return None
    # Other features grow with the sound. This is about ten seconds of a waveform.
    audio_values = _AUDIO_VALUES.get(str(clip.audio), 500_000) if clip.audio else 0
    return _video_bytes(clip) + clip.audio_clips * audio_values * 4


def _video_bytes(clip: ClipSpec) -> int:
    """Return the least that a sample's frames take, whatever the video."""
    total = 0
    for view in clip.all_views.values():
        sizes = view.buckets or [frame_size(view, Shape(1, 1)) if view.size else (0, 0)]
        pixels = min(height * width for height, width in sizes)
        frames = len(range(0, view.frames or 0, getattr(view, "every_nth_frame", 1)))
        total += view.clips * frames * pixels * clip.bytes_per_pixel_of(view)
    return total


def check_settings(clip: ClipSpec, manifest: Manifest, name: str) -> None:
    """Raise `ConfigError` for what would fail on every row. `name` is the manifest's."""
    if (size_bytes := _video_bytes(clip)) > limits.MAX_SAMPLE_BYTES:
        limit = f"the limit is {limits.MAX_SAMPLE_BYTES:,}"
        raise ConfigError(f"every sample would take {size_bytes:,} bytes, and {limit}")
    urls = (path for path in manifest.columns["path"] if not path.startswith("/"))
    for scheme in set(map(locations.scheme_of, urls)):
        if not locations.is_readable_scheme(scheme):
            raise ConfigError(f"{name}: videos at {scheme}:// cannot be read")
    check_no_column_is_replaced(clip.array_names, manifest.columns, clip.box_columns)
    check_cells(clip, manifest, name)


def local_machine(job: Job) -> Machine:
    """Describe the GPUs of this machine that the job would decode on."""
    if job.decoder == "cpu" or job.clip.frames == 0:
        return Machine(0, 0, "")
    machine = describe_machine_from_outside()
    check_nvdec_is_optional(job, machine)
    return machine


def check_nvdec_is_optional(job: Job, machine: Machine) -> None:
    """Raise `ConfigError` if the machine has no NVDEC, and the job cannot do without."""
    if machine.problem and (job.decoder == "nvdec" or job.device == "cuda"):
        raise ConfigError(f"the job needs NVDEC, but {machine.problem}; use auto or cpu")
