"""Feeding Ray Train, from the videos and from shards."""

import json
import re

import pytest

from raypipe import ClipLoader, ClipSpec, ConfigError, Job, stream
from tests.support.jobs import helper, raypipe, write_manifest
from tests.support.media import Clip, Video
from tests.support.media.pan import write_pan

pytestmark = pytest.mark.ray


@pytest.mark.slow
def test_two_ranks_through_a_bad_clip_a_restart_and_a_killed_actor(awkward, tmp_path):
    names = ["empty.mp4", *["plain.mp4", "b_frames.mp4", "hevc.mp4"] * 4]
    rows = {f"k{at}": {"key": f"k{at}", "path": awkward / name} for at, name in enumerate(names)}
    manifest = write_manifest(tmp_path / "m.jsonl", rows.values())
    command = raypipe(manifest, tmp_path, program=("-m", "tests.programs.train"))
    assert len(re.findall("refused: .* room for 0", command.stdout)) == 2

    def log(name):
        return [json.loads(line) for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]

    first, restarted = (
        [log(f"{attempt}-{rank}") for rank in (0, 1)] for attempt in ("first", "restarted")
    )
    assert [len(lines) for lines in first] == [3 * 4] * 2
    loader = ClipLoader(ClipSpec(sampler="segments", frames=3, size=8, audio=None), "cpu")
    orders, frames = set(), []
    for epoch in range(3):
        lines = [line for lines in first for line in lines if line["epoch"] == epoch]
        flags = [pair for line in lines for pair in zip(line["keys"], line["ok"], strict=True)]
        assert sorted(flags) == sorted([("", False)] * 3 + [(key, key != "k0") for key in rows])
        good = [key for key, ok in flags if ok]
        shown = dict(zip(good, (each for line in lines for each in line["frames"]), strict=True))
        assert shown == {key: loader(rows[key], epoch)["frame_indices"].tolist() for key in good}
        orders.add(tuple(good))
        frames.append(shown)
    assert len(orders) == 3
    assert all(frames[0][key] != frames[1][key] != frames[2][key] for key in frames[0])
    assert all(0 < line["wait_share"] <= 1 for line in first[0])

    def decoders(lines):
        return len({pid for line in lines for pid in line["pids"]})

    def content(lines):
        return [[line[name] for name in ("epoch", "keys", "ok", "frames")] for line in lines]

    assert [decoders(lines) for lines in (*first, *restarted)] == [1, 1, 1, 2]
    assert [content(lines) for lines in restarted] == [content(lines[2:]) for lines in first]


def test_two_ranks_decode_on_nvdec_through_a_killed_actor_and_a_killed_rank(
    standin, awkward, tmp_path
):
    names = ["empty.mp4", "odd_size.webm", "web_page.mp4", *["plain.mp4", "b_frames.mp4"] * 8]
    rows = [{"key": f"k{at}", "path": awkward / name} for at, name in enumerate(names)]
    raypipe(
        *(write_manifest(tmp_path / "m.jsonl", rows), tmp_path),
        program=("-m", "tests.programs.train_on_nvdec"),
        environment=standin.environment(ENGINES=2),
    )

    def log(name, rank):
        lines = (tmp_path / f"{name}-{rank}.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    for rank in (0, 1):
        expected = log("actors", rank)
        assert [line["right"] for line in expected] == [True] * 2 * 5
        assert log("trainer", rank) == expected[:8]
        assert log("restarted", rank) == expected[2:]
        use = log("driver", rank)
        assert {(each["own contexts"], each["primary context"]) for each in use} == {(0, True)}
        assert {each["decoders"] for each in use} == {2 * 2}  # two for each engine
        assert (use[0]["has cuda"], use[-1]["has cuda"]) == ([False, False], [False, False])
        assert len({each["actor"] for each in use}) == (2 if rank == 0 else 1)
    decoders = [each for rank in (0, 1) for line in log("actors", rank) for each in line["decoder"]]
    assert [decoders.count(name) for name in ("nvdec", "cpu", "")] == [2 * 16, 2 * 1, 2 * 3]


def test_an_unknown_place_to_decode_is_refused():
    with pytest.raises(ConfigError, match="decode_in should be 'actors' or 'trainer', not 'gpu'"):
        stream(Job(manifest="any"), decode_in="gpu")


@pytest.mark.slow
def test_the_example_learns_beside_another_ray(shared_head):
    command = raypipe(program=("jobs/train_av.py",))
    alarms = "Traceback|constructor arguments in the object store"
    assert not re.search(alarms, command.stdout + command.stderr), command.stderr
    assert "'epoch': 4" in command.stdout  # A worker has printed this.
    assert int(re.search(r"Accuracy on 30 held-out clips: (\d+)%", command.stdout)[1]) >= 90


@pytest.mark.slow
def test_the_example_learns_from_a_pack():
    command = raypipe("--pack", program=("jobs/train_av.py",))
    assert int(re.search(r"Accuracy on 30 held-out clips: (\d+)%", command.stdout)[1]) >= 90


@pytest.mark.slow
def test_motion_reaches_a_stream_and_a_ray_dataset(shared_head, tmp_path):
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": write_pan(tmp_path / "a.mp4")}])
    options = {"program": helper("motion"), "environment": shared_head.environment}
    printed = raypipe(manifest, tmp_path / "out", **options).stdout
    assert "same motion_vectors motion_valid flow flow_confidence [True, False]" in printed


@pytest.mark.slow
def test_closing_with_calls_in_flight_raises_no_false_alarm(awkward, tmp_path):
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": awkward / "plain.mp4"}] * 9)
    command = raypipe(manifest, program=helper("close_early"))
    assert command.answers == ["True", "True"]
    assert "ClipActor.load failed" not in command.stdout + command.stderr


@pytest.mark.slow
def test_nvdec_beside_a_slow_trainer_that_holds_the_whole_node(standin, awkward, tmp_path):
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": awkward / "plain.mp4"}] * 99)
    options = {"program": helper("beside_a_trainer"), "environment": standin.environment(ENGINES=2)}
    printed = raypipe(manifest, tmp_path / "log", **options).stdout
    # One actor feeds four decoders. It holds four batches and the rank two, and there are no more.
    assert "['nvdec', 'nvdec', 'nvdec'] 18 1\n" in printed


@pytest.mark.slow
def test_a_dropped_iterator_ends_its_actors(awkward, tmp_path):
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": awkward / "plain.mp4"}] * 9)
    assert raypipe(manifest, program=("-m", "tests.programs.drop_a_stream")).answers == ["1", "0"]


def test_buckets_weights_and_classes_are_the_same_as_in_a_data_loader(
    make_clip, shared_head, tmp_path
):
    wide, tall = (
        make_clip(Clip("a.mp4", video=Video(clockwise=turn), audio=None)) for turn in (0, 90)
    )
    rows = [{"path": wide, "label": "wide"}] * 10 + [{"path": tall, "label": "tall"}] * 2
    manifest = write_manifest(tmp_path / "m.jsonl", rows)
    answers = raypipe(
        manifest, program=helper("buckets"), environment=shared_head.environment
    ).answers
    assert answers == ["True", "True", "({0}, (16, 24)) ({1}, (24, 16))"]
