"""Finds the stored samples whose row, video or code has changed since they were made."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field

from raypipe.clips.row_files import file_columns, files_of
from raypipe.clips.source_notes import BETWEEN_FILES, SourceNote, file_name_of
from raypipe.config import ClipSpec
from raypipe.decode.demux.source import Source
from raypipe.errors import ConfigError, DecodeError, StorageError, warn
from raypipe.job.code_digest import code_digests
from raypipe.manifest import Manifest
from raypipe.manifest.identity import digest_of_columns
from raypipe.sample import Row
from raypipe.shards.origins import Origin, Origins
from raypipe.shards.output import PARALLEL_READS, Output
from raypipe.storage import locations
from raypipe.storage.health import StoreHealth, store_of
from raypipe.storage.stamps import stamp_of

_NAMED_ROWS = 3


def digests_of_code(clip: ClipSpec) -> dict[str, str]:
    """Return digests under such names as `transform`, and `transform SCALE` for its variable."""
    return {
        f"{setting} {variable}".rstrip(): digest
        for setting, code in clip.user_code.items()
        for variable, digest in code_digests(code).items()
    }


@dataclass
class Changes:
    samples: dict[int, set[str]] = field(default_factory=dict)
    """By shard: the keys of the samples whose own row or video has changed."""
    whole_shards: set[int] = field(default_factory=set)
    """The shards of which every sample has to be made again."""
    causes: dict[str, None] = field(default_factory=dict)
    new_videos: dict[tuple[str, str], str] = field(default_factory=dict)
    unlisted_videos: dict[tuple[str, str], str] = field(default_factory=dict)
    """Keys by their videos' and columns' digests: of changed rows, and of rows that are absent."""

    @property
    def shards(self) -> set[int]:
        return self.samples.keys() | self.whole_shards

    def refuse(self, output: Output) -> None:
        """Raise `ConfigError` if anything has changed."""
        if not self.causes:
            return
        named = list(self.causes)[:_NAMED_ROWS]
        if more := len(self.causes) - len(named):
            named.append(f"and {more:,} more")
        raise ConfigError(
            f"{output.folder} was made from other inputs: {'; '.join(named)}. Use --redo-changed "
            "to make only those samples again, or use another folder, or --overwrite"
        )


def find_changes(
    output: Output, manifest: Manifest, clip: ClipSpec, store_health: StoreHealth
) -> Changes:
    """Compare the finished shards with the rows that this manifest has of them.

    A video is opened only if its stamp differs. If its digest is the same, the new stamp is
    recorded, so that the next run need not open it.
    """
    row_numbers = {key: number for number, key in enumerate(manifest.columns["key"])}
    stores_down: set[str] = set()
    code = digests_of_code(clip)

    def check(shard: int) -> Changes:
        own = _ShardCheck(output, shard, clip, store_health, stores_down)
        return own.compare(manifest, row_numbers, code)

    filled = [at for at, each in sorted(output.finished.items()) if each.ok or each.dropped]
    changes = Changes()
    # A local disk is quicker without threads, which would only take turns with the GIL.
    is_remote = store_health.check_files or locations.scheme_of(output.folder.location)
    with ThreadPoolExecutor(2 * PARALLEL_READS if is_remote else 1) as threads:
        for found in threads.map(check, filled):
            changes.samples |= found.samples
            changes.whole_shards |= found.whole_shards
            changes.causes |= found.causes
            changes.new_videos |= found.new_videos
            changes.unlisted_videos |= found.unlisted_videos
    for video in changes.new_videos.keys() & changes.unlisted_videos.keys():
        raise ConfigError(
            f"the rows have shifted: the video that {output.folder} holds as "
            f"{changes.unlisted_videos[video]} is now {changes.new_videos[video]}; "
            "give each row a `key`, and use another folder, or --overwrite"
        )
    if down := sorted(stores_down):
        warn(f"{down[0]} does not answer, so its finished videos count as deleted and unchanged")
    return changes


class _ShardCheck:
    def __init__(
        self,
        output: Output,
        shard: int,
        clip: ClipSpec,
        store_health: StoreHealth,
        stores_down: set[str],
    ) -> None:
        self._clip = clip
        self._stores_down = stores_down
        self._output = output
        self._shard = shard
        self._store_health = store_health
        # Several rows may be spans of one file.
        self._stamps: dict[str, str | None] = {}
        self._digests: dict[str, str | None] = {}

    def compare(
        self, manifest: Manifest, row_numbers: Mapping[str, int], code: Mapping[str, str]
    ) -> Changes:
        output, shard = self._output, self._shard
        origins = Origins.read(output.folder, shard)
        if origins is None or origins.shard_sha256 != output.finished[shard].sha256:
            if not output.layout.is_checked:  # The release that wrote it recorded none.
                return Changes()
            name = output.layout.shard_name(shard)
            return self._whole(f"the record of what {name} was made from is damaged or gone")
        for name, digest in origins.code.items():
            if code.get(name) == digest:
                continue
            setting, _, variable = name.partition(" ")
            if variable:
                return self._whole(f"clip.{setting} uses {variable}, which has another value")
            return self._whole(f"clip.{setting} has been edited, or Python has another version")

        changes = Changes()
        current = dict(origins.samples)
        for key, origin in origins.samples.items():
            if origin.row_key not in row_numbers:  # An append need not list the earlier rows.
                changes.unlisted_videos[origin.digest, origin.columns] = origin.row_key
                continue
            row = manifest.row(row_numbers[origin.row_key])
            columns = digest_of_columns(row, file_columns(self._clip))
            paths = self._paths_of(row)
            renewed = self._with_same_files(origin, paths)
            if isinstance(renewed, str):
                cause = f"the row {origin.row_key} has {renewed}"
                digests = BETWEEN_FILES.join(self._digests.get(path) or "" for path in paths)
                changes.new_videos[digests, columns] = origin.row_key
            elif columns != origin.columns:
                cause = f"the row {origin.row_key} has other values in its columns"
            else:
                current[key] = renewed
                continue
            changes.samples.setdefault(shard, set()).add(key)
            changes.causes[cause] = None
        if current != origins.samples:
            with suppress(OSError):  # A read-only copy only has to compare its videos again.
                origins._replace(samples=current).write(output.folder, shard)
        return changes

    def _whole(self, cause: str) -> Changes:
        return Changes(whole_shards={self._shard}, causes={cause: None})

    def _paths_of(self, row: Row) -> list[str]:
        try:
            return [file.path for file in files_of(self._clip, row)]
        except DecodeError:  # It has lost a view's file or offset.
            return []

    def _with_same_files(self, origin: Origin, paths: list[str]) -> Origin | str:
        """Return the origin with the files' present names and stamps, or else say what is new."""
        texts = (origin.file_name, origin.stamp, origin.digest)
        parts = zip(*(text.split(BETWEEN_FILES) for text in texts), strict=True)
        notes = list(map(SourceNote._make, parts))
        if len(notes) != len(paths):
            return "other files"
        renewed = []
        for note, path in zip(notes, paths, strict=True):
            present = self._if_same_video(note, path)
            if present is None:
                return f"another video, {path}"
            renewed.append(present)
        names, stamps, _ = map(BETWEEN_FILES.join, zip(*renewed, strict=True))
        return origin._replace(file_name=names, stamp=stamps)

    def _if_same_video(self, note: SourceNote, path: str) -> SourceNote | None:
        """Return the note with the file's present name and stamp, or None for another video."""
        if path not in self._stamps:
            self._stamps[path] = self._stamp_of(path)
        stamp = self._stamps[path]
        file_name = file_name_of(path)
        has_same_name = file_name == note.file_name
        if has_same_name and stamp and stamp == note.stamp:
            return note
        if path not in self._digests:
            self._digests[path] = None if stamp is None else self._digest_of(path)
        digest = self._digests[path]
        if digest is None:  # Deleting a video once it is stored changes nothing.
            return note if has_same_name else None
        if digest != note.digest:
            return None
        return note._replace(file_name=file_name, stamp=stamp or "")

    def _stamp_of(self, path: str) -> str | None:
        """A server that has been shut down must not hold up a job that has all it needs from it."""
        if self._stores_down and store_of(path) in self._stores_down:
            return None
        try:
            return stamp_of(path, self._store_health)
        except StorageError:
            self._stores_down.add(store_of(path))
            return None

    def _digest_of(self, path: str) -> str | None:
        """Return None for a video that is gone, or that can no longer be fetched."""
        try:
            with closing(Source(path, store_health=self._store_health)) as source:
                return source.digest()
        except DecodeError as error:
            return "" if error.kind == "empty" else None
