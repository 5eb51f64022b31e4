"""One entry for each dataset, written from its own documentation and lists."""

import re
from collections.abc import Collection

from raypipe.config import DatasetEntry
from raypipe.config.base import suggestion
from raypipe.errors import ConfigError
from raypipe.manifest.cells import NUMBER
from raypipe.manifest.table import ManifestProblem, folded

# The downloaders of the YouTube datasets agree on no name. `{youtube_id}` also finds the columns
# `ytid` and `video_id`.
_CUT_FILES = (
    "{youtube_id}_{start:06d}_{end:06d}.mp4",
    "{youtube_id}_{start:06d}.mp4",
    "{youtube_id}_{start:.3f}.mp4",
)
_OTHER_FILES = (
    "{youtube_id}_{start:d}.mp4",
    "{youtube_id}_{start:d}_{end:d}.mp4",
    "{youtube_id}.mp4",
    "Y{youtube_id}.mp4",
)
_FILES = (*_CUT_FILES, *_OTHER_FILES)
_FOLDERS = ("", "{label}", "{split}", "{split}/{label}", "video", "videos")
_ACTIVITYNET_FOLDERS = (
    *("", "videos", "video", "all_videos"),
    *("v1-2/train", "v1-2/val", "v1-2/test", "v1-3/train_val", "v1-3/test"),
)
_CHARADES_FOLDERS = ("", "Charades_v1", "Charades_v1_480", "videos")

ENTRIES: dict[str, DatasetEntry] = {
    "activitynet": DatasetEntry(
        lists=("activity_net.v1-3.min.json",),
        rows="database/{video_id}/annotations/*",
        columns={
            "label": ("label",),
            "split": ("subset",),
            "start": ("segment.0",),
            "end": ("segment.1",),
        },
        may_lack=("label", "start", "end"),  # The test videos have no annotations.
        files=("v_{video_id}.mp4", "{video_id}.mp4"),
        folders=_ACTIVITYNET_FOLDERS,
    ),
    "activitynet_captions": DatasetEntry(
        lists=("{split:train|val_1|val_2}.json",),
        rows="{video_id}",
        expand=("timestamps", "sentences"),
        columns={"caption": ("sentences",), "start": ("timestamps.0",), "end": ("timestamps.1",)},
        files=("{video_id}.mp4",),
        folders=_ACTIVITYNET_FOLDERS,
    ),
    "audioset": DatasetEntry(
        lists=("{split:balanced_train|unbalanced_train|eval}_segments.csv",),
        already_cut=True,
        files=(*reversed(_CUT_FILES), *_OTHER_FILES),
        folders=_FOLDERS,
    ),
    "cavmae": DatasetEntry(files=("{video_id}.mp4",)),  # Its `video_path` is a folder of frames.
    "charades": DatasetEntry(
        lists=("Charades_v1_{split:train|test}.csv",),
        items={"actions": "{label} {start} {end}"},
        columns={"label": ("label",), "start": ("start",), "end": ("end",)},
        files=("{id}.mp4",),
        folders=_CHARADES_FOLDERS,
    ),
    "charades_sta": DatasetEntry(
        lists=("charades_sta_{split:train|test}.txt",),
        line=(r"{video_id:\w+} {start:[\d.]+} {end:[\d.]+}##{caption}",),
        columns={"caption": ("caption",), "start": ("start",), "end": ("end",)},
        files=("{video_id}.mp4",),
        folders=_CHARADES_FOLDERS,
    ),
    "ego4d_nlq": DatasetEntry(
        lists=("nlq_{:train|val|test_unannotated}.json",),
        rows="videos/*/clips/*/annotations/*/language_queries/*",
        columns={"caption": ("query",), "start": ("clip_start_sec",), "end": ("clip_end_sec",)},
        skip_without=("caption",),  # A few queries have no text, and the benchmark ignores them.
        files=("{clip_uid}.mp4", "{video_uid}.mp4"),
        folders=(
            *("", "clips", "full_scale", "video_540ss"),
            *("v2/clips", "v2/full_scale", "v2/video_540ss", "v1/clips", "v1/full_scale"),
        ),
        span_if_named_by={"video_uid": ("video_start_sec", "video_end_sec")},
    ),
    "epic_kitchens": DatasetEntry(
        lists=("EPIC_100_{split:train|validation|test}{:_timestamps|}.csv",),
        columns={
            "caption": ("narration",),
            "start": ("start_timestamp",),
            "end": ("stop_timestamp",),
        },
        may_lack=("caption",),
        files=("{video_id}.MP4",),
        folders=(
            *("{participant_id}/videos", "EPIC-KITCHENS/{participant_id}/videos"),
            *("{participant_id}", "videos/train/{participant_id}", "videos/test/{participant_id}"),
            *("videos", ""),
        ),
    ),
    "hmdb51": DatasetEntry(
        lists=("{label}_test_split1.txt",),
        other_lists=("{label}_test_split{:[23]}.txt",),
        line=("{name}.avi {split}",),
        columns={"label": ("label",), "split": ("split",)},
        values={"split": {"1": "train", "2": "test", "0": "unused"}},
        already_cut=True,
        files=("{label}/{name}.avi", "{name}.avi"),
        folders=("", "hmdb51_org", "hmdb51", "videos"),
    ),
    "kinetics": DatasetEntry(
        lists=("{:train|val|test}.csv",),
        already_cut=True,
        files=_FILES,
        folders=_FOLDERS,
        prefer="replacement",
    ),
    "msrvtt": DatasetEntry(
        lists=("{:train_val|test}_videodatainfo.json",),
        rows="videos/*",
        join=("sentences/*", "video_id"),
        expand=("caption",),  # Copies on the Hub list a video's captions in its row.
        columns={"caption": ("caption", "sentence"), "label": ("category",)},
        may_lack=("caption", "label"),
        already_cut=True,
        files=("{video_id}.mp4",),
        folders=("", "TrainValVideo", "TestVideo", "video", "videos", "videos/all"),
    ),
    "openvid": DatasetEntry(
        lists=("OpenVid-1M.csv",),
        columns={"caption": ("caption",)},
        already_cut=True,
        files=("{video}",),
        folders=("", "video"),
        prefer="OpenVid_part",  # The zips of OpenVidHD hold some of the clips again.
    ),
    "panda70m": DatasetEntry(lists=("panda70m_{split}.csv",), files=_FILES, folders=_FOLDERS),
    "ssv2": DatasetEntry(
        lists=("{:something-something-v2-|}{split:train|validation|test}.json",),
        other_lists=("{split:test}-answers.csv",),
        line=(r"{id:\d+};{template}",),
        columns={"caption": ("label",), "label": ("template",)},
        may_lack=("caption", "label"),
        delete_from_label="[]",  # The classes in labels.json are the templates without these.
        already_cut=True,
        files=("{id}.webm",),
        folders=("", "20bn-something-something-v2", "videos"),
    ),
    "ucf101": DatasetEntry(
        lists=("{split:train|test}list01.txt",),
        other_lists=("{split:train|test}list0{:[23]}.txt",),
        line=(r"{label:\w+}/{name}.avi {class_index:\d+}", r"{label:\w+}/{name}.avi"),
        columns={"label": ("label",)},
        already_cut=True,
        files=("{label}/{name}.avi", "{name}.avi"),
        folders=("", "UCF-101", "UCF101", "videos"),
    ),
    "vggsound": DatasetEntry(
        lists=("vggsound.csv",),
        other_lists=("{split:train|test}.csv",),
        already_cut=True,
        files=("{path}", *_FILES),
        folders=_FOLDERS,
    ),
    # `videofolder.py` adds what depends on where each of its files lies.
    "videofolder": DatasetEntry(lists=("metadata.{:csv|jsonl|parquet}",)),
    "webvid": DatasetEntry(
        already_cut=True,
        files=(
            "{page_dir}/{youtube_id}.mp4",
            "videos/{page_dir}/{youtube_id}.mp4",
            "{youtube_id}.mp4",
        ),
    ),
}


def in_folders(files: Collection[str], folders: Collection[str]) -> tuple[str, ...]:
    """Return each pattern of `files` under each folder."""
    prefixes = [f"{folder.rstrip('/')}/" if folder else "" for folder in folders]
    return tuple(prefix + file for file in files for prefix in prefixes)


ANY_LIST_OF_IDS = DatasetEntry(files=in_folders(_FILES, _FOLDERS))
"""Another dataset's ids may recur from folder to folder, so all its rows keep to one pattern."""


def has_youtube_ids(entry: DatasetEntry) -> bool:
    """Whether its files may have any of the names that downloaders of YouTube give."""
    return _CUT_FILES[0] in entry.files


def sound_files(entry: DatasetEntry) -> tuple[str, ...]:
    """Return the names under which a list of YouTube ids may have its sound alone."""
    videos = entry.files if entry is ENTRIES["audioset"] else _FILES
    stems = [file.removesuffix(".mp4") for file in videos]
    stems.append("Y{youtube_id}_{start:.3f}_{end:.3f}")
    files = [f"{stem}.{extension}" for stem in stems for extension in ("wav", "flac")]
    return in_folders(files, ("", "audio", "{split}"))


def entry_for(dataset: str | DatasetEntry) -> DatasetEntry:
    """Return the entry that `read.dataset` gives or names."""
    if isinstance(dataset, DatasetEntry):
        return dataset
    names = {folded(name): name for name in ENTRIES}
    if folded(dataset) not in names:
        raise ConfigError(f"read.dataset: unknown {dataset!r:.80}; {suggestion(dataset, ENTRIES)}")
    return ENTRIES[names[folded(dataset)]]


# These lists can be read in only one way, so they need no name.
_TELLING_COLUMNS = {
    "webvid": {"videoid", "pagedir", "contenturl"},
    "cavmae": {"videoid", "wav", "videopath"},
    "audioset": {"positivelabels"},
    "kinetics": {"youtubeid", "timestart", "timeend"},
    "vggsound": {"youtubeid", "startseconds", "label", "split"},
}
_YOUTUBE_ID = re.compile(r"[\w-]{11}|#NAME\?")
SPLITS = ("train", "test", "val", "valid", "validation")


def entry_by_columns(columns: Collection[str]) -> DatasetEntry | None:
    """Return the entry of the dataset whose list has such columns."""
    present = set(map(folded, columns))
    return next((ENTRIES[name] for name, own in _TELLING_COLUMNS.items() if own <= present), None)


def names_without_header(cells: list[str]) -> list[str] | None:
    """Name the columns of a row from VGGSound's or AudioSet's list, which have no header."""
    if len(cells) == 4 and _YOUTUBE_ID.fullmatch(cells[0]) and NUMBER.fullmatch(cells[1]):
        if cells[3].lower() in SPLITS:
            return ["youtube_id", "start_seconds", "label", "split"]
        if NUMBER.fullmatch(cells[2]) and cells[3].startswith("/"):
            return ["ytid", "start_seconds", "end_seconds", "positive_labels"]
    return None


# These lists would pass for something else. Each expression sees the file's name, a line break,
# and the beginning of its text.
_NEEDS_ITS_NAME = {
    "activitynet": (
        r'.*\n\s*\{(?s:.*?)("database"\s*:\s*\{\s*"[^"]+"\s*:\s*\{'
        r'|"taxonomy"\s*:\s*\[\s*\{[^{}]*"nodeName")'
    ),
    "activitynet_captions": r'.*\n\s*\{\s*"v_[\w-]+"\s*:\s*\{[^{}]*"(timestamps|sentences)"',
    "charades_sta": r".*\n\s*\w+\s+[\d.]+\s+[\d.]+##",
    "epic_kitchens": r".*\n\W*narration_id\W+participant_id\W+video_id\W(?!.*(path|file|url))",
    "hmdb51": r".*_test_split[123]\.txt\n.*\.avi\s+[012]\s",
}
_SEEN_CHARACTERS = 2000


def refuse_if_it_needs_a_name(file_name: str, text: str) -> None:
    for name, expression in _NEEDS_ITS_NAME.items():
        if re.match(expression, f"{file_name}\n{text[:_SEEN_CHARACTERS]}\n"):
            raise ManifestProblem(
                f"it looks like a list of {name}; set read.dataset: {name}, or pass --dataset"
            )
