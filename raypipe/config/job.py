"""`Job`: a manifest, a `ClipSpec`, and where the shards go."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError

from raypipe.config.base import DecoderChoice, Positive, PositiveCount, Settings, one_line
from raypipe.config.clip import ClipSpec
from raypipe.config.yaml_file import read_yaml
from raypipe.errors import ConfigError

ShardFormat = Literal["parquet", "webdataset"]
Role = Literal["path", "key", "label", "start", "end", "spans"]
Layout = Literal["auto", "table", "list", "multilabel", "dali"]


def _location(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


def _fraction(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(value.strip()[:-1]) / 100
    return value


def _empty_is_default(value: Any) -> Any:
    return {} if value is None else value


Location = Annotated[str, Field(min_length=1), BeforeValidator(_location)]


class ManifestOptions(Settings):
    """How to read a manifest where its contents do not say. See docs/manifests.md."""

    layout: Layout = "auto"
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    names: tuple[str, ...] | None = None
    """The names of the columns, for a file with no header."""
    columns: dict[Role, str | None] = Field(default_factory=dict)
    """Which column plays each role. None leaves the role empty."""
    pattern: str | None = None
    """Builds a file's name from the row, as in "{label}/{youtube_id}_{start:06d}.mp4"."""


class Job(Settings):
    """Everything `run` needs. See docs/settings.md."""

    manifest: Location
    output: Location
    root: Location | None = None
    read: Annotated[ManifestOptions, BeforeValidator(_empty_is_default)] = ManifestOptions()
    clip: Annotated[ClipSpec, BeforeValidator(_empty_is_default)] = ClipSpec()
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
    max_actors: PositiveCount | None = None
    address: str | None = None
    """A Ray cluster to join. The default is the one this job was submitted to, if any."""
    progress: bool = True
    ray_logs: bool = False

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
