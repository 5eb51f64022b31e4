"""The JSON, .txt and .cls members of an archive, which describe the videos of the same name."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from raypipe.manifest.formats import is_too_deep
from raypipe.manifest.listing import is_hidden
from raypipe.manifest.table import LABEL_NAMES, find_column
from raypipe.storage.archives.entries import SIDECAR_EXTENSIONS, Contents, Problem

_LOST: Problem = ("unreadable", "it is lost, as the archive is damaged")


class Described(NamedTuple):
    """What the sidecars say of one video."""

    columns: dict[str, Any]
    """From `k.json`, `k.txt` and `k.cls`."""
    fields: dict[tuple[str, str], Any]
    """From members such as `k.info.json`: by the `info` and the column."""
    problem: Problem | None


def is_sidecar(name: str) -> bool:
    return name.rpartition(".")[2].lower() in SIDECAR_EXTENSIONS


def _stems(name: str) -> list[str]:
    """WebDataset ends a stem at the first dot, but a name such as `id_30.000.mp4` has one in it."""
    folder, slash, file = name.rpartition("/")
    return [folder + slash + stem for stem in (file.rpartition(".")[0], file.partition(".")[0])]


class Sidecars:
    """Matches one archive's sidecars to its videos, which are given by their positions.

    Attributes:
        unclaimed: The names of the sidecars that belong to no video.
    """

    def __init__(self, contents: Contents, videos: Sequence[int]) -> None:
        self._contents = contents
        self._videos = videos
        stems = {stem for at in videos for stem in _stems(contents.entries[at].name)}
        self._copies: defaultdict[str, dict[tuple[str, str], list[int]]] = defaultdict(dict)
        """By stem, and then by field and extension: the positions of the members of that name."""
        self.unclaimed: list[str] = []
        for at, entry in enumerate(contents.entries):
            if not is_sidecar(entry.name) or is_hidden(entry.name):
                continue
            stem, field, extension = _split(entry.name, stems)
            if stem in stems:
                self._copies[stem].setdefault((field, extension), []).append(at)
            else:
                self.unclaimed.append(entry.name)

    def describe(self) -> Iterator[Described]:
        """Yield what is known of each video, in their order."""
        names = [self._contents.entries[at].name for at in self._videos]
        stems_by_video = list(map(self._stems_by_kind, names))
        claimants: defaultdict[tuple[str, tuple[str, str]], Counter[str]] = defaultdict(Counter)
        for name, stems in zip(names, stems_by_video, strict=True):
            for kind, stem in stems.items():
                claimants[stem, kind][name] += 1
        usual = self._usual_kinds(stems_by_video)
        seen: Counter[str] = Counter()
        for name, stems in zip(names, stems_by_video, strict=True):
            chosen = {}
            for kind, stem in stems.items():
                chosen[kind] = _own_copy(
                    self._copies[stem][kind], claimants[stem, kind], seen[name]
                )
            seen[name] += 1
            yield self._described(name, chosen, [kind for kind in usual if kind not in stems])

    def _stems_by_kind(self, name: str) -> dict[tuple[str, str], str]:
        """The video's whole stem wins over the shorter one that it may share with others."""
        stems = (stem for stem in reversed(_stems(name)) if stem in self._copies)
        return {kind: stem for stem in stems for kind in self._copies[stem]}

    def _usual_kinds(self, by_video: list[dict[tuple[str, str], str]]) -> list[tuple[str, str]]:
        """In a damaged archive, a sidecar that most videos have is lost where it is absent."""
        if not self._contents.losses:
            return []
        counts = Counter(kind for kinds in by_video for kind in kinds)
        return [kind for kind, count in counts.items() if count >= len(by_video) / 2]

    def _described(
        self, video: str, chosen: dict[tuple[str, str], int | None], lost: list[tuple[str, str]]
    ) -> Described:
        columns: dict[str, Any] = {}
        fields: dict[tuple[str, str], Any] = {}
        kinds = sorted([*chosen, *lost], key=lambda e: (e[0], SIDECAR_EXTENSIONS.index(e[1])))
        for field, extension in kinds:
            name = ".".join(filter(None, [_stems(video)[0], field, extension]))
            at = chosen.get((field, extension))
            if (field, extension) in lost:
                return Described(columns, fields, (_LOST[0], f"{name}: {_LOST[1]}"))
            if at is None:
                cause = f"it and {name} do not occur equally often, so they cannot be paired"
                return Described(columns, fields, ("ambiguous", cause))
            entry = self._contents.entries[at]
            if entry.problem:
                problem = (entry.problem[0], f"{entry.name}: {entry.problem[1]}")
                return Described(columns, fields, problem)
            found = _columns_in(self._contents.sidecars[at].strip(), extension)
            if found is None:
                cause = f"{entry.name} is not valid JSON, or is nested too deeply"
                return Described(columns, fields, ("unreadable", cause))
            if field:
                # A member that holds one value, such as `k.en.txt`, is called after its field.
                is_one_value = found.keys() == {extension}
                for column, cell in found.items():
                    fields[field, field if is_one_value else column] = cell
            elif extension == "cls" and not find_column(columns, LABEL_NAMES):
                columns["label"] = found["cls"]
            else:
                columns |= found
        return Described(columns, fields, None)


def _split(name: str, stems: set[str]) -> tuple[str, str, str]:
    """Return the stem, the field and the extension of a name such as `k.info.json`."""
    stem, _, extension = name.rpartition(".")
    whole = stem
    while stem not in stems and "." in stem.rpartition("/")[2]:
        stem = stem.rpartition(".")[0]
    field = whole[len(stem) + 1 :]
    # `id_30.500.json` belongs to `id_30.500.mp4`, even if that is absent.
    if field[:1].isdecimal():
        return whole, "", extension.lower()
    return stem, field, extension.lower()


def _own_copy(copies: list[int], claimants: Counter[str], earlier_namesakes: int) -> int | None:
    """Return which of the members of one name is a video's, or None if that cannot be told."""
    if claimants.total() == 1:
        return copies[-1]  # `tar --append` replaces a file in this way.
    if set(claimants.values()) == {len(copies)}:
        return copies[earlier_namesakes]
    return None


def _columns_in(text: str, extension: str) -> dict[str, Any] | None:
    if extension == "txt":
        return {"txt": text}
    if extension == "cls":
        is_number = text.isascii() and text.isdecimal() and len(text) < 19
        return {"cls": int(text) if is_number else text}
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if is_too_deep(document):
        return None
    return document if isinstance(document, dict) else {"json": document}
