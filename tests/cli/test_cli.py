"""Settings, flags and messages. Nothing here starts Ray."""

import json
import pickle
import socket

import pytest
from pydantic import ValidationError

from raypipe import ClipSpec, ConfigError, Job
from raypipe.cli import main
from raypipe.cli.arguments import parse_arguments
from raypipe.cli.commands import job_from
from raypipe.config import KaldiFbank
from raypipe.distributed.batch import executor
from tests.support.jobs import REPOSITORY, raypipe

VGGSOUND = str(REPOSITORY / "jobs" / "vggsound.yaml")


def job_for(*arguments):
    return job_from(parse_arguments(["run", *arguments]))


@pytest.fixture
def fails(capsys, monkeypatch):
    """Runs a command that must end before Ray starts, and gives its status and its one line."""
    monkeypatch.delattr(executor, "ray_session")

    def fails(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        (line,) = capsys.readouterr().err.splitlines()
        return status, line

    return fails


@pytest.mark.parametrize(
    ("clip", "place", "message"),
    [
        ({"frame": 3}, (), ": unknown setting 'frame'; did you mean 'frames'?"),
        ({"num_frames": 3}, (), ": unknown setting 'num_frames'; did you mean 'frames'?"),
        ({"fit": "x"}, ("fit",), ".fit: should be 'crop' or 'stretch', not 'x'"),
        (
            {"views": {"a": {"augment": {"flip": 3}}}},
            ("views", "a", "augment", "flip"),
            ".views.a.augment.flip: should be less than or equal to 1, not 3",
        ),
    ],
)
def test_a_bad_setting_is_one_line_in_python_and_still_pydantics_error(clip, place, message):
    with pytest.raises(ValidationError) as refusal:
        Job(manifest="m", clip=clip)
    for error in (refusal.value, pickle.loads(pickle.dumps(refusal.value))):
        assert isinstance(error, ConfigError)
        assert str(error) == f"clip{message}"
        assert error.errors()[0]["loc"] == ("clip", *place)


def test_a_setting_is_found_at_any_depth_and_a_copy_takes_no_misspelt_one():
    with pytest.raises(ConfigError, match=r"did you mean 'clip\.augment\.flip'"):
        Job(manifest="m", flip=0.5)
    with pytest.raises(ConfigError, match="did you mean 'frames'"):
        ClipSpec().model_copy(update={"frmes": 3})
    assert ClipSpec().model_copy(update={"frames": 3}) == ClipSpec(frames=3)


def test_defaults():
    job = job_for("m.csv", "out")
    assert (job.clip.sampler, job.clip.frames, job.clip.size, job.clip.audio) == (
        "uniform",
        16,
        224,
        "ast",
    )
    assert (job.format, job.decoder, job.max_failed) == ("parquet", "auto", 0.25)
    assert Job.from_yaml(VGGSOUND).clip == job.clip
    assert pickle.loads(pickle.dumps(job)) == job == Job(**job.model_dump())
    with pytest.raises(ValidationError, match="frozen"):
        job.clip.frames = 8


def test_flags_override_the_file_and_set_overrides_both():
    job = job_for(
        *("m.csv", "--config", VGGSOUND, "--size", "180x320", "--audio", "none", "--frames", "4"),
        *(
            "--set",
            "clip.frames=8",
            "--set",
            "read.pattern={id}.mp4",
            "--set",
            "read.names=[id, label]",
        ),
    )
    assert (job.manifest, job.output) == ("m.csv", "data/vggsound/shards")
    assert job.clip == ClipSpec(frames=8, size=(180, 320), audio=None)
    assert (job.read.pattern, job.read.names) == ("{id}.mp4", ("id", "label"))
    at_rate = job_for("--config", VGGSOUND, "--fps", "2", "--size", "native").clip
    assert (at_rate.sampler, at_rate.frames, at_rate.size) == ("fps", None, None)
    custom = job_for("m", "o", "--set", "clip.audio={kind: fbank, mel_bins: 80}")
    assert custom.clip.audio == KaldiFbank(mel_bins=80)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--frames -1", "clip.frames: should be greater than or equal to 0, not '-1'"),
        ("--frames many", "clip.frames: should be a valid integer"),
        ("--frames 0 --audio none", "nothing to load"),
        ("--frames 200000", "at most 100,000 frames"),
        ("--frames 20000", "every sample would take"),
        ("--fps 0", "clip.fps: should be greater than 0"),
        ("--fps nan", "clip.fps: should be a finite number"),
        ("--size 0x5", "clip.size: should be N, HxW or native"),
        ("--audio wisper", "did you mean 'whisper'?"),
        ("--format tfrecord", "format: should be 'parquet' or 'webdataset'"),
        ("--decoder gpu", "decoder: should be 'auto', 'nvdec' or 'cpu'"),
        ("--shard-size 0", "shard_size:"),
        ("--max-failed 25", "max_failed: should be less than or equal to 1"),
        ("--set clip.frame=8", "clip: unknown setting 'frame'; did you mean 'frames'?"),
        ("--set frames=8", "unknown setting 'frames'; did you mean 'clip.frames'?"),
        ("--set clip.sampler=nowhere:f", "cannot import"),
        ("--set clip.sampler=times", "needs a column 'times'"),
        ("--set clip.stride=2", "go with the window sampler"),
        ("--set clip.audio={kind:}", "needs a kind"),
        ("--set clip.audio.kind=mel --set clip.audio.high_hz=9000", "end by 8000 Hz"),
        ("--set clip.audio.kind=mel --set clip.audio.mel_bins=0", "clip.audio.mel_bins"),
        ("--set nonsense", "--set takes a.b=VALUE"),
        ("--config missing.yaml", "missing.yaml: No such file"),
        ("--fremes 8", "unrecognized arguments"),
    ],
)
def test_bad_setting_is_one_line_and_writes_nothing(arguments, message, fails, awkward, tmp_path):
    status, line = fails("run", awkward, tmp_path / "out", *arguments.split())
    assert (status, message in line) == (2, True), line
    assert not (tmp_path / "out").exists()


def test_bad_places(fails, awkward, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "shard-00000.tar").touch()
    for arguments, message in [
        (["run", tmp_path / "no.csv", "out"], "no such file or folder"),
        (["run", awkward], "needs MANIFEST and OUT"),
        (["run", awkward, tmp_path / "file"], "must be a folder"),
        (["run", awkward, tmp_path / "file" / "out", "--decoder=cpu"], "cannot create"),
        (["run", awkward, "ftp://host/out"], "must be local, or begin with s3://"),
        (["run", awkward, tmp_path, "--overwrite"], "which is not raypipe's"),
        (["status", tmp_path], "holds no raypipe job"),
    ]:
        status, line = fails(*arguments)
        assert (status, message in line) == (2, True), line


def test_wrong_root_stops_at_once(fails, tmp_path):
    (tmp_path / "m.txt").write_text("".join(f"{at}.mp4 0\n" for at in range(5000)))
    status, line = fails("run", tmp_path / "m.txt", tmp_path / "out", "--decoder=cpu")
    assert (status, "--root" in line, (tmp_path / "out").exists()) == (1, True, False)


def test_dead_cluster_address_stops_at_once(fails, awkward, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        status, line = fails("run", awkward, tmp_path / "out", "--address", address)
    assert (status, f"no Ray cluster answers at {address}" in line) == (1, True)


def test_nvdec_without_a_driver(standin, awkward, tmp_path):
    command = raypipe("run", awkward, tmp_path / "out", "--decoder", "nvdec", expect=2)
    assert (
        command.stderr
        == "raypipe: the job needs NVDEC, but there is no NVIDIA driver; use auto or cpu\n"
    )


CLEAN = "manifest: m.csv\noutput: '2024'\nclip:\n  frames: 10\n  audio: null\nmax_failed: 0.1\n"


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        ("# caf\xe9\n---\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("'2024'", "2024").replace("10", "010").replace("0.1", "1e-1").encode(),
        CLEAN.replace("null", "None").replace("0.1", "10%").encode(),
        CLEAN.replace("null", "off").replace("10", '"10"').encode() + b"read:\n",
        b'{"manifest": "m.csv", "output": "2024", "clip": {"frames": 10, "audio": null},'
        b' "max_failed": 0.1}',
    ],
)
def test_spellings_of_a_job_file(contents, tmp_path):
    (tmp_path / "job.yaml").write_bytes(contents)
    clip = ClipSpec(frames=10, audio=None)
    expected = Job(manifest="m.csv", output="2024", clip=clip, max_failed=0.1)
    assert Job.from_yaml(tmp_path / "job.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "output: other\n", "line 7: 'output' is set twice"),
        (CLEAN.replace("  frames", "\tframes"), "line 4"),
        (CLEAN + "---\nformat: webdataset\n", "2 YAML documents"),
        (CLEAN.replace("10", "yes"), "clip.frames"),
        ("- a\n", "`setting: value`"),
    ],
)
def test_faulty_job_file(text, message, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Job.from_yaml(tmp_path / "job.yaml")


def test_flags_go_anywhere():
    usual = job_for("m.csv", "out", "--size", "64", "--overwrite")
    assert job_for("m.csv", "--size", "64", "out", "--overwrite") == usual
    assert job_for("--overwrite", "m.csv", "--size=64", "out") == usual
    assert parse_arguments(["probe", "a", "--json", "b"]).videos == ["a", "b"]


def test_control_characters_in_paths_are_shown_escaped(fails, awkward, tmp_path, capsys):
    name = "a\x1b[2J\r\nb"
    assert r"a\x1b[2J\r\nb.csv" in fails("run", tmp_path / f"{name}.csv", tmp_path / "out")[1]
    (tmp_path / f"{name}.mp4").symlink_to(awkward / "plain.mp4")
    main(["probe", str(tmp_path / f"{name}.mp4"), str(tmp_path / f"{name}.mkv")])
    printed = "".join(capsys.readouterr())
    assert printed.count(r"a\x1b[2J\r\nb.m") == 2
    assert "\x1b" not in printed


def test_probe(awkward, truth, capsys):
    assert main(["probe", "--json", *(str(awkward / name) for name in truth)]) == 1
    lines = capsys.readouterr().out.splitlines()
    for (name, right), facts in zip(truth.items(), map(json.loads, lines), strict=True):
        assert facts.get("frames", 0) == len(right["frame_numbers"]), name
        assert (facts.get("width"), facts.get("height")) == (right["width"], right["height"])
        assert facts.get("duration_seconds") == pytest.approx(right["duration"], abs=1e-3)
        assert facts.get("variable_rate", False) == (name in ("vfr.mp4", "dropped_frames.avi"))
        assert facts.get("truncated", False) == (right["error"] == "truncated")

    assert main(["probe", str(awkward / "cut_copy.mp4")]) == 0
    assert capsys.readouterr().out.splitlines()[1:5] == [
        "  75 frames, 3.000 s, constant 25 fps, shown at 320x240",
        "  8 bits, progressive, transfer function unknown",
        "  sound from 0.000 s to 3.021 s",
        "  * stream 0: video, h264, 320x240, yuv420p, header counts 115 frames, video_stream=0",
    ]


@pytest.mark.parametrize("word", ["none", "None", "no", "off", "false"])
def test_every_optional_setting_takes_the_same_words_for_none(word):
    names = ("audio", "flow", "augment.color_jitter", "augment.flip")
    flags = (f"--set=clip.{name}={word}" for name in names)
    job = job_for("m", "out", f"--set=split_seconds={word}", *flags)
    clip = job.clip
    assert (clip.audio, clip.flow, clip.augment.color_jitter, job.split_seconds) == (None,) * 4
    assert clip.augment.flip == 0
