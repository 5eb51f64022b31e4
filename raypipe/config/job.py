"""`Job`: a manifest, a `ClipSpec`, and where the shards go."""

import math
import os
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from raypipe.config.base import (
    DecoderChoice,
    Positive,
    PositiveCount,
    Settings,
    empty_is_default,
    means_none,
    one_line,
)
from raypipe.config.clip import ClipSpec
from raypipe.config.pack import PackSpec
from raypipe.config.yaml_file import read_yaml
from raypipe.errors import ConfigError

ShardFormat = Literal["parquet", "webdataset"]
Role = Literal[
    "path", "key", "label", "spans", "start", "end", "duration", "start_ms", "end_ms", "duration_ms"
]
Layout = Literal["auto", "table", "list", "multilabel", "dali"]


def _location(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


def _manifest(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and value:
        return _location(value)
    if hasattr(value, "columns"):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    raise ValueError(f"should be a path, a list of paths or rows, or a table, not {value!r:.100}")


def _fraction(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    return value


def _split(value: Any) -> Any:
    if means_none(value) or value == "auto":
        return "auto" if value == "auto" else None
    with suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise ValueError(f"should be auto, none or a number of seconds above 0, not {value!r}")


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding; try one such as cp1251 or gbk") from None
    return name


def _classes(value: Any) -> Any:
    if value is None or isinstance(value, str | os.PathLike):
        return _location(value)
    if isinstance(value, Mapping | Set) or not isinstance(value, Iterable):
        raise ValueError(f"should be a list of names in order, or a file, not {value!r:.100}")
    names = list(value)
    if any(name is None or isinstance(name, bool) for name in names):
        raise ValueError("YAML has read a name such as yes, no or null as a value; quote it")
    return tuple(map(str, names))


Location = Annotated[str, Field(min_length=1), BeforeValidator(_location)]


class ManifestOptions(Settings):
    """How to read a manifest where its contents do not say. See docs/manifests.md."""

    layout: Layout = "auto"
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    names: tuple[str, ...] | None = None
    """The names of the columns, for a file with no header."""
    columns: dict[Role, str | None] = Field(default_factory=dict)
    """Which column plays each role. None leaves the role empty. Times are in seconds, or _ms."""
    pattern: str | None = None
    """Builds a file's name from the row, as in "{label}/{youtube_id}_{start:06d}.mp4"."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The file's encoding, such as "cp1251", if it is not Unicode or Windows-1252."""
    label_from_folder: bool = False
    """Take each video's `label` from the name of the folder that it is in."""
    classes: Annotated[str | tuple[str, ...] | None, BeforeValidator(_classes)] = None
    """Turns each `label` into its place in this list, or in this file of one name a line."""
    prefer: Annotated[str, Field(min_length=1)] | None = None
    """If a row matches several members of archives, take the one with this text in its path."""
    index_dir: Location | None = None
    """Where the indexes of archives are kept. The default is a job's output, or else ~/.cache."""

    @model_validator(mode="after")
    def _refuse_two_columns_for_one_edge(self) -> Self:
        for roles in (("start", "start_ms"), ("end", "end_ms", "duration", "duration_ms")):
            given = [role for role, name in self.columns.items() if name and role in roles]
            if len(given) > 1:
                raise ValueError(f"columns takes only one of {' and '.join(given)}")
        return self


class Job(Settings):
    """Everything that `run`, `pack` and `stream` need. See docs/settings.md."""

    manifest: Annotated[Any, BeforeValidator(_manifest)]
    """A path, a URL or a glob. In Python, also a list of paths or rows, or a table."""
    output: Location | None = None
    """Only `run` and `pack` need one."""
    root: Location | None = None
    read: Annotated[ManifestOptions, BeforeValidator(empty_is_default)] = ManifestOptions()
    clip: Annotated[ClipSpec, BeforeValidator(empty_is_default)] = ClipSpec()
    pack: Annotated[PackSpec, BeforeValidator(empty_is_default)] = PackSpec()
    """Only `pack` uses these."""
    split_seconds: Annotated[Literal["auto"] | float | None, BeforeValidator(_split)] = "auto"
    """Cut each video into chunks of this length, each a sample. See docs/long-videos.md."""
    format: ShardFormat = "parquet"
    frame_format: Literal["raw", "jpeg"] = "raw"
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 90
    audio_dtype: Literal["float32", "float16"] = "float32"
    shard_size: PositiveCount | None = None
    """Manifest rows per shard. The default follows from the manifest's length alone."""
    max_failed: Annotated[float, Field(ge=0, le=1), BeforeValidator(_fraction)] = 0.25
    overwrite: bool = False
    retry_failed: bool = False
    timeout_seconds: Positive = 60.0
    """How long a clip may go without reading or decoding one more packet."""
    decoder: DecoderChoice = "auto"
    engines_per_gpu: Annotated[int, Field(ge=1, le=64)] | None = None
    """Actors on each GPU. The default is the number of NVDEC engines that the driver reports."""
    decoders_per_actor: Annotated[int, Field(ge=1, le=64)] = 1
    """NVDEC decoders that run as threads in one process, and share its CUDA context."""
    hybrid: bool = False
    """Also decode on the cores that the NVDEC engines leave free."""
    device: Literal["cpu", "cuda"] = "cpu"
    """Where an actor puts a sample for the user's transforms and flow model."""
    max_actors: PositiveCount | None = None
    address: str | None = None
    """A Ray cluster to join. The default is the one this job was submitted to, if any."""
    progress: bool = True
    ray_logs: bool = False
    array_format: Literal["npy", "arrow"] = "npy"
    """How Parquet holds arrays: as `.npy` bytes, or as typed lists that SQL can use."""
    append: bool = False
    """Add the rows whose keys the output lacks, as new shards."""

    @property
    def manifest_name(self) -> str:
        """What messages call the manifest."""
        return self.manifest if isinstance(self.manifest, str) else "the manifest"

    def without_classes(self) -> Self:
        """Return this job for work that writes a manifest, where labels stay as they were given."""
        return self.model_copy(update={"read": self.read.model_copy(update={"classes": None})})

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        augments = [view.augment for view in self.clip.all_views.values()]
        if self.frame_format == "jpeg" and any(e.normalize or e.layout != "TCHW" for e in augments):
            raise ValueError("JPEG frames are uint8 TCHW, so they take no normalize and no layout")
        if self.array_format == "arrow" and self.format != "parquet":
            raise ValueError("array_format: arrow needs format: parquet")
        if self.append and self.overwrite:
            raise ValueError("choose append or overwrite, not both")
        if self.hybrid and (self.decoder == "cpu" or self.decoders_per_actor > 1):
            raise ValueError("hybrid goes with neither decoder: cpu nor decoders_per_actor")
        if self.device == "cuda" and (self.hybrid or self.decoder == "cpu"):
            raise ValueError("only NVDEC actors have a GPU, so device: cuda needs them all to be")
        lists_frames = self.clip.has_sampler("times", "indices") or self.clip.span_unit == "frames"
        if isinstance(self.split_seconds, float) and lists_frames:
            raise ValueError("split_seconds cannot cut rows that list times or count in frames")
        return self

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read a job file. Keywords replace its settings. Raises `ConfigError`."""
        return cls.from_settings({**read_yaml(path), **overrides})

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """As `Job(**settings)`, but a bad setting raises a one-line `ConfigError`."""
        try:
            return cls.model_validate(dict(settings))
        except ValidationError as error:
            raise ConfigError(one_line(error)) from None
