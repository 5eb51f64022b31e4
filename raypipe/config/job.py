"""`Job`: a manifest, a `ClipSpec`, and where the shards go."""

import math
import os
import re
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
from raypipe.config.dataset import DatasetEntry
from raypipe.config.pack import PackSpec
from raypipe.config.yaml_file import read_yaml
from raypipe.errors import ConfigError
from raypipe.limits import DEFAULT_MAX_FAILED

ShardFormat = Literal["parquet", "webdataset"]
Role = Literal[
    "path",
    "audio_path",
    "key",
    "label",
    "spans",
    "start",
    "end",
    "duration",
    "start_ms",
    "end_ms",
    "duration_ms",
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


def _conditions(value: Any) -> Any:
    """Take a mapping, or texts such as `split=train,val` as the command line has them."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        return {name: _values_for(name, values) for name, values in value.items()}
    conditions: dict[str, tuple[str, ...]] = {}
    for text in value if isinstance(value, list | tuple) else [value]:
        name, equals, values = str(text).partition("=")
        if not (name and equals) or name[-1] in "!<>":
            raise ValueError(f"should be like split=train, not {text!r:.100}")
        # As in labels, a comma with a space after it is part of the value.
        conditions[name.strip()] = (
            *conditions.get(name.strip(), ()),
            *re.split(r",(?=\S)", values),
        )
    return conditions


def _values_for(name: Any, values: Any) -> tuple[Any, ...]:
    is_several = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    listed = tuple(values) if is_several else (values,)
    if not listed or any(each is None or isinstance(each, Mapping | list) for each in listed):
        raise ValueError(f"{name} should have a value or a list of values, not {values!r:.100}")
    return listed


def _dataset(value: Any) -> Any:
    """Build an entry here, so that its own error is shown, and not that it is no name."""
    if not isinstance(value, Mapping):
        return value
    try:
        return DatasetEntry.model_validate(dict(value))
    except ValidationError as error:
        raise ValueError(one_line(error)) from None


Location = Annotated[str, Field(min_length=1), BeforeValidator(_location)]


class ManifestOptions(Settings):
    """How to read a manifest, where its contents do not say. In a job file, this is `read`.

    Raises:
        ConfigError: A setting is unknown or has a bad value.

    Example:
        ```python
        from raypipe import ManifestOptions, read_manifest

        options = ManifestOptions(classes=["cat", "dog"])
        rows = read_manifest("videos/list.csv", options=options)
        ```
    """

    dataset: Annotated[str | DatasetEntry | None, BeforeValidator(_dataset)] = None
    """The name of a public dataset, such as `activitynet_captions`, or an entry of your own. See
    docs/datasets.md.
    """
    where: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(_conditions)] = Field(
        default_factory=dict
    )
    """Keep only the rows with these values, as in `{split: [train, val]}`. See
    docs/manifests.md#choosing-rows.
    """
    layout: Layout = "auto"
    """The kind of text file. `auto` tells it from the contents. `table` is CSV or TSV, `list` has
    `path label` lines, `multilabel` has several labels on a line, and `dali` has `path label start
    end`.
    """
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """The character between a table's fields. By default it is found from the contents."""
    names: tuple[str, ...] | None = None
    """The names of the columns, for a file with no header."""
    columns: dict[Role, str | None] = Field(default_factory=dict)
    """Which column plays which role, as in `{path: clip, start_ms: from, label: null}`. Null leaves
    a role empty. See docs/manifests.md#columns.
    """
    pattern: str | None = None
    """Builds each file's name from the row's columns, as in `{label}/{id}_{start:06d}.mp4`."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The file's encoding, such as `cp1251`, if it is neither Unicode nor Windows-1252."""
    label_from_folder: bool = False
    """Take each video's `label` from the name of the folder that it is in."""
    classes: Annotated[str | tuple[str, ...] | None, BeforeValidator(_classes)] = None
    """A list of class names, or a file of them, which may number them too. Each `label` becomes its
    position in the list. See docs/training.md#class-numbers.
    """
    prefer: Annotated[str, Field(min_length=1)] | None = None
    """If a row matches several members of archives, take the one with this text in its path."""
    index_dir: Location | None = None
    """Where the indexes of archives are kept. The default is a job's output, or else `~/.cache`.
    See docs/archives.md#the-index.
    """

    @model_validator(mode="after")
    def _refuse_two_columns_for_one_edge(self) -> Self:
        for roles in (("start", "start_ms"), ("end", "end_ms", "duration", "duration_ms")):
            given = [role for role, name in self.columns.items() if name and role in roles]
            if len(given) > 1:
                raise ValueError(f"columns takes only one of {' and '.join(given)}")
        return self


class Job(Settings):
    """Which videos to read, what to take from each, and where to run and to write.

    `run`, `pack`, `stream` and `read_clips` take a job. A job file holds the same settings as YAML.

    Raises:
        ConfigError: A setting is unknown, has a bad value, or contradicts another.

    Example:
        ```python
        from raypipe import ClipSpec, Job

        job = Job(manifest="videos", output="small", clip=ClipSpec(frames=8, audio=None))
        from_recipe = Job.from_yaml("vggsound", manifest="videos", format="webdataset")
        ```
    """

    manifest: Annotated[Any, BeforeValidator(_manifest)]
    """The videos: a list file, a folder, a glob, an archive or a pack, local or remote. In Python,
    also a list of paths or rows, or a table. See docs/manifests.md.
    """
    output: Location | None = None
    """The folder for the results: local, `s3://` or `gs://`. Only `run` and `pack` need one."""
    root: Location | None = None
    """The folder or the archives in which the manifest's relative paths start. The default is the
    manifest's own folder. See docs/archives.md.
    """
    read: Annotated[ManifestOptions, BeforeValidator(empty_is_default)] = ManifestOptions()
    """How to read the manifest. See docs/settings.md#manifestoptions."""
    clip: Annotated[ClipSpec, BeforeValidator(empty_is_default)] = ClipSpec()
    """What a sample holds. See docs/settings.md#clipspec."""
    pack: Annotated[PackSpec, BeforeValidator(empty_is_default)] = PackSpec()
    """What `pack` stores of each video. See docs/settings.md#packspec."""
    split_seconds: Annotated[Literal["auto"] | float | None, BeforeValidator(_split)] = "auto"
    """Cut each video into chunks of this many seconds, each of which is a sample. `auto` cuts only
    long videos that are sampled at a rate, and `none` never cuts. See docs/long-videos.md#chunks.
    """
    format: ShardFormat = "parquet"
    """The format of the shards: `parquet`, or `webdataset` for tar files."""
    frame_format: Literal["raw", "jpeg"] = "raw"
    """`raw` stores the exact frames. `jpeg` is lossy, and far smaller."""
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 90
    """The quality of JPEG frames, from 1 to 100."""
    audio_dtype: Literal["float32", "float16"] = "float32"
    """The type in which shards store the audio: `float32` or `float16`."""
    shard_size: PositiveCount | None = None
    """The manifest rows in each shard. One actor writes a whole shard. The default is the number of
    rows over 64, from 1 to 256.
    """
    max_failed: Annotated[float, Field(ge=0, le=1), BeforeValidator(_fraction)] = DEFAULT_MAX_FAILED
    """The share of the rows that may fail before `FailureBudgetError` is raised."""
    overwrite: bool = False
    """Remove the job that the output folder holds, and start afresh."""
    retry_failed: bool = False
    """Try the rows that failed in an earlier run again."""
    redo_changed: bool = False
    """Make the samples again whose row, video or code has changed. See docs/jobs.md#resuming."""
    timeout_seconds: Positive = 60.0
    """How long a clip may go without reading or decoding one more packet. See
    docs/jobs.md#crashes-and-hangs.
    """
    decoder: DecoderChoice = "auto"
    """`auto` takes NVDEC if there is one, and else the CPU. It reads packs on the CPU. `nvdec`
    fails without one, and `cpu` never uses one.
    """
    engines_per_gpu: Annotated[int, Field(ge=1, le=64)] | None = None
    """The NVDEC engines to use on each GPU, each of which gets an actor. The default is all that
    the driver reports.
    """
    decoders_per_actor: Annotated[int, Field(ge=1, le=64)] = 1
    """The NVDEC engines that each actor feeds. More gives fewer actors. See
    docs/nvdec.md#one-process-for-each-gpu.
    """
    hybrid: bool = False
    """Also decode on the cores that the NVDEC engines leave free. See docs/clusters.md#the-pool."""
    device: Literal["cpu", "cuda"] = "cpu"
    """Where an NVDEC actor runs your transforms and flow model: `cpu` or `cuda`."""
    max_actors: PositiveCount | None = None
    """The most actors that a job may use. By default it uses the whole cluster."""
    address: str | None = None
    """A Ray cluster to join. The default is `RAY_ADDRESS`, which `ray job submit` sets. Without
    either, raypipe starts a Ray of its own.
    """
    progress: bool = True
    """Show the progress bar and the lines before it."""
    ray_logs: bool = False
    """Show Ray's own log."""
    array_format: Literal["npy", "arrow"] = "npy"
    """How Parquet holds arrays: `npy` as the bytes of `.npy` files, or `arrow` as typed lists that
    SQL can use. See docs/output.md#typed-columns.
    """
    append: bool = False
    """Add the rows whose keys the output lacks, as new shards. See docs/output.md#appending."""

    @property
    def manifest_name(self) -> str:
        """What messages call the manifest."""
        return self.manifest if isinstance(self.manifest, str) else "the manifest"

    def without_classes(self) -> Self:
        """Return this job for work that writes a manifest, where labels stay as they were given."""
        return self.model_copy(update={"read": self.read.model_copy(update={"classes": None})})

    def on_cpu(self) -> Self:
        """Return this job for actors that have no GPU."""
        settings = {"decoder": "cpu", "device": "cpu", "decoders_per_actor": 1, "hybrid": False}
        return self.model_copy(update=settings)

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
        """Read a job file, or one of the recipes that come with raypipe.

        Args:
            path: A YAML file, or a name that `raypipe recipes` lists, such as "vggsound".
            **overrides: Settings that replace the file's. A section, such as `clip`, is replaced
                as a whole.

        Returns:
            The job.

        Raises:
            ConfigError: The file cannot be read, or a setting is bad.
        """
        return cls.from_settings({**read_yaml(path), **overrides})

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Build a job from a mapping, such as a parsed configuration file.

        Args:
            settings: The job's settings by name.

        Returns:
            The job.

        Raises:
            ConfigError: A setting is bad.
        """
        try:
            return cls.model_validate(dict(settings))
        except ValidationError as error:
            raise ConfigError(one_line(error)) from None
