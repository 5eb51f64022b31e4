"""Rows of several files, against frames that carry their numbers and a beep at a known time."""

import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from torch.utils.data import DataLoader

from raypipe import (
    ClipDataset,
    ClipLoader,
    ClipSpec,
    ConfigError,
    DecodeError,
    Job,
    collate,
    read_manifest,
    read_shards,
)
from raypipe.cli import main
from raypipe.job.inputs import JobInput
from raypipe.job.layout import different_settings, layout_of_run
from raypipe.job.released_settings import with_own_sound
from raypipe.job.run import pack_job, run_job
from tests.support.cameras import (
    VIEWS,
    assert_in_step,
    camera_row,
    camera_spec,
    on_screen,
)
from tests.support.executors import InProcessExecutor, make_pack
from tests.support.jobs import write_manifest
from tests.support.media import Audio, Clip, beep_seconds, numbers_in
from tests.support.servers import http_server

FILES = ("path", "wrist", "top", "audio_path")


@pytest.fixture
def row(make_clip):
    return camera_row(make_clip)


def copied(row, folder):
    """Return the row with names that are relative to a folder, which gets its files."""
    folder.mkdir()
    return row | {name: Path(shutil.copy(row[name], folder)).name for name in FILES}


@pytest.mark.parametrize("place", ["folder", "tar", "parquet", "web"])
def test_each_file_may_be_anywhere(place, row, tmp_path):
    root = tmp_path / "videos"
    relative = copied(row, root)
    with http_server(root) as server:
        manifest = write_manifest(tmp_path / "rows.jsonl", [relative])
        if place == "tar":
            with tarfile.open(root := tmp_path / "videos.tar", "w") as tar:
                for name in FILES:
                    tar.add(row[name], relative[name])
        elif place == "parquet":
            cells = row | {name: Path(row[name]).read_bytes() for name in FILES}
            cells["video"] = cells.pop("path")
            pd.DataFrame([cells]).to_parquet(manifest := tmp_path / "rows.parquet")
            root = None
        elif place == "web":
            relative["wrist"] = f"{server.url}/wrist.mp4?ticket=hunter2"
            write_manifest(manifest, [relative])
            root = server.url
        sample = ClipDataset(manifest, camera_spec(), root=root, errors="raise")[0]
    assert_in_step(sample)
    assert type(sample["wrist"]) is str
    assert "hunter2" not in sample["wrist"]


def test_a_failed_row_names_the_file_at_fault(row):
    changes = {
        "gone.mp4: no such file": {"wrist": "/gone.mp4"},
        "gone.wav: no such file": {"audio_path": "/gone.wav"},
        "top.mp4: it is an audio_path with no sound": {"audio_path": row["top"]},
        "sound.wav: it has no video": {"top": row["audio_path"]},
        "top.mp4: its span, 1 to 2.5 at an offset of 60": {"top_from": 60},
        "its column 'wrist' names no file": {"wrist": None},
        "its column 'top_from' needs an offset": {"top_from": None},
    }
    rows = [row | change | {"key": str(at)} for at, change in enumerate(changes.values())]
    dataset = ClipDataset([*rows, row], camera_spec(), max_failed=1)
    batch = next(iter(DataLoader(dataset, len(dataset), collate_fn=collate)))
    assert batch["ok"].tolist() == [False] * len(rows) + [True]
    for expected, error in zip(changes, batch["error"], strict=False):
        assert expected in error
    assert not batch["video_top"][:-1].any()
    with pytest.raises(ConfigError, match="no row has the column 'wrist'"):
        ClipDataset([row["path"]], camera_spec())


def test_a_separate_file_replaces_the_video_s_own_sound(row, make_clip, tmp_path):
    video = make_clip(Clip("a.mp4", audio=Audio(beep=0.5)))
    (tmp_path / "a.csv").write_text(f"video_path,audio_path\n{video},{row['audio_path']}\n{video},")
    spec = ClipSpec(frames=1, audio="waveform")

    def beeps(spec, **options):
        samples = ClipDataset(tmp_path / "a.csv", spec, options=options, errors="raise")
        return pytest.approx([beep_seconds(each["audio"]) for each in samples], abs=0.002)

    assert beeps(spec) == [1.5, 0.5]
    assert beeps(ClipSpec(frames=0, audio="waveform")) == [1.5, 0.5]
    assert beeps(spec, columns={"audio_path": None}) == [0.5, 0.5]


def test_the_rows_of_an_earlier_release_s_output_keep_their_own_sound(make_clip, tmp_path):
    video = make_clip(Clip("a.mp4", audio=Audio(beep=0.5)))
    (tmp_path / "a.csv").write_text(f"video_path,audio_path,note\n{video},a.wav,b")
    job = Job(manifest=tmp_path / "a.csv", clip=ClipSpec(frames=1, audio="waveform"))
    plain = JobInput.load(job, separate_audio=False).manifest
    (row,) = with_own_sound(job, plain).rows()
    assert list(row.items())[2:] == [("audio_path", "a.wav"), ("note", "b")]
    sample = ClipLoader(job.clip, "cpu")(row)
    assert beep_seconds(sample["audio"]) == pytest.approx(0.5, abs=0.002)
    with pytest.raises(ConfigError, match="did not read the files"):
        with_own_sound(job.model_copy(update={"append": True}), plain)


def test_silence_beside_a_column_of_audio_files_is_warned_of(row, caplog):
    loader = ClipLoader(ClipSpec(frames=1, audio="waveform"), "cpu")
    loader({"path": row["path"], "format": "wav"})
    assert "has no sound" not in caplog.text
    loader({"path": row["path"], "wav_file": row["audio_path"]})
    assert "the column 'wav_file'" in caplog.text


def test_a_pack_says_which_files_it_lacks(row, tmp_path, caplog):
    make_pack([row | {"end": 1.2}], tmp_path / "pack")
    ClipDataset(tmp_path / "pack", camera_spec())
    assert "lacks the files that the column 'wrist' names" in caplog.text
    with pytest.raises(ConfigError, match="not their videos' own"):
        ClipDataset(tmp_path / "pack", options={"columns": {"audio_path": None}})


@pytest.mark.parametrize("offset", [1.0, -0.25])
def test_the_sound_may_have_an_offset(offset, row):
    spec = ClipSpec(frames=1, audio="waveform", audio_offset_column="sound_from")
    audio = ClipLoader(spec, "cpu")(row | {"start": 0, "end": 2, "sound_from": offset})["audio"]
    assert len(audio) == 32_000
    assert beep_seconds(audio) == pytest.approx(1.5 - offset, abs=0.002)


@pytest.mark.parametrize(("unit", "start", "end"), [("frames", 30, 75), ("seconds", -5, -3.5)])
def test_the_first_view_gives_a_span_its_meaning(unit, start, end, row, tmp_path):
    spec, row = camera_spec(span_unit=unit), row | {"start": start, "end": end}
    assert_in_step(ClipLoader(spec, "cpu")(row))
    make_pack([row], tmp_path / "pack", clip=spec)
    assert_in_step(ClipDataset(tmp_path / "pack", spec, errors="raise")[0])


def test_a_camera_that_starts_late_or_stops_early_is_padded(row):
    row = row | {"start": 0, "end": 6, "wrist_from": -1.5}
    sample = ClipLoader(camera_spec(sampler="fps", fps=1), "cpu")(row)
    assert numbers_in(sample["video_wrist"]) == [0, 0, 5, 15, 25, 35]
    assert sample["frame_valid_wrist"].tolist() == [False] * 2 + [True] * 4
    assert numbers_in(sample["video_top"]) == [51, 76, 101, 126, 149, 149]
    assert sample["frame_valid_top"].tolist() == [True] * 4 + [False] * 2
    with pytest.raises(DecodeError, match=r"wrist\.mp4: time 0 s is outside 1\.5 to"):
        ClipLoader(camera_spec(sampler="fps", fps=1, pad="error"), "cpu")(row)


def test_a_view_with_its_own_sampler_covers_the_same_span(row):
    own = {"path_column": "top", "offset_column": "top_from", "sampler": "fps", "fps": 2}
    views = {"front": {"frames": 2}, "top": own}
    sample = ClipLoader(ClipSpec(views=views, size=(72, 96), audio=None), "cpu")(row)
    assert numbers_in(sample["video_top"]) == on_screen("top", [1, 1.5, 2])


def test_chunks_go_by_the_first_view_s_file(row):
    views = {"top": {"path_column": "top", "offset_column": "top_from"}}
    spec = ClipSpec(fps=1, views=views, size=(72, 96), audio=None)
    job = Job(manifest=[row | {"start": None, "end": None}], clip=spec, split_seconds=2)
    samples = ClipLoader(spec, "cpu").map(JobInput.load(job).split().rows())
    assert [numbers_in(each["video_top"]) for each in samples] == [[51, 76], [101, 126]]


def test_a_job_knows_each_of_a_row_s_files_again(row, tmp_path, decoder):
    manifest = write_manifest(tmp_path / "rows.jsonl", [copied(row, tmp_path / "videos")])

    def run(root):
        settings = {"clip": camera_spec(), "root": str(tmp_path / root), "progress": False}
        job = Job(manifest=manifest, output=tmp_path / "out", **settings)
        return run_job(job, InProcessExecutor(decoder))

    run("videos")
    (sample,) = read_shards(tmp_path / "out")
    assert_in_step(sample)
    shutil.copytree(tmp_path / "videos", tmp_path / "moved", copy_function=shutil.copy)
    assert run("moved").ok == 1
    shutil.copy(row["top"], tmp_path / "moved" / "wrist.mp4")
    with pytest.raises(ConfigError, match=r"has another video, .*wrist\.mp4"):
        run("moved")


def test_a_pack_holds_every_file(row, tmp_path, decoder):
    videos, out = tmp_path / "videos", tmp_path / "pack"
    relative = copied(row, videos)
    rows = [relative, relative | {"key": "late", "top": "late.mp4"}]
    settings = {"clip": camera_spec(), "root": str(videos), "max_failed": 1, "progress": False}
    job = Job(manifest=rows, output=out, shard_size=2, **settings)
    assert pack_job(job, InProcessExecutor(decoder)).failed == 1
    shutil.copy(row["top"], videos / "late.mp4")
    retry = job.model_copy(update={"retry_failed": True})
    assert pack_job(retry, InProcessExecutor(decoder)).ok == 2
    shutil.rmtree(videos)

    assert main(["verify", str(out)]) == 0
    as_text = pd.DataFrame(read_manifest(out)).astype(dict.fromkeys(FILES, "string"))
    for manifest in (out, read_manifest(out), as_text):
        for sample in ClipDataset(manifest, camera_spec(), decoder=decoder, errors="raise"):
            assert_in_step(sample)
    with tarfile.open(out / "shard-00000.tar") as tar:
        assert tar.getnames()[:5] == ["a.json", "a.mp4", "a.wrist.mp4", "a.top.mp4", "a.audio.m4a"]
    moved = read_manifest(out)[0] | {"top_from": 3}
    with pytest.raises(DecodeError, match=r"a\.top\.mp4: the pack holds only its span"):
        ClipLoader(camera_spec(), "cpu")(moved)


def test_a_pack_of_rows_whose_own_file_no_view_shows(row, tmp_path):
    spec = camera_spec(views={"top": VIEWS["top"] | {"same_frames_as": None}}, sampler="fps", fps=2)
    make_pack([row | {"audio_path": None}], tmp_path / "pack", clip=spec)
    sample = ClipDataset(tmp_path / "pack", spec, errors="raise")[0]
    assert numbers_in(sample["video_top"]) == on_screen("top", [1, 1.5, 2])
    assert not sample["has_audio"]


def test_views_that_were_recorded_without_the_newer_settings_are_the_same_job(row):
    job = Job(manifest=[row], clip=ClipSpec(views={"a": {}}))
    layout, earlier = (layout_of_run(job, JobInput.load(job).manifest) for _ in range(2))
    for name in ("match", "clamp", "boxes", "path_column", "offset_column"):
        del earlier.settings["clip"]["views"]["a"][name]
    assert different_settings(layout, earlier) == []
