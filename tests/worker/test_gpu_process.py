"""The one process that holds a GPU's decoders: who shares it, and what its death costs."""

import os
import signal
import socket
import uuid
from contextlib import closing
from itertools import islice

import numpy as np
import psutil
import pytest

from raypipe import ClipLoader, ClipSpec, DecodeError, Job, JobError
from raypipe.decode.decoder import choose_decoder
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.plan import OutputArray, plan_decode
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.gpu import messages
from tests.support.jobs import WITHOUT_RAY, failures_in, started, wait_for, write_manifest
from tests.support.media import Clip, Video, numbers_in

SPEC = ClipSpec(frames=4, size=(48, 64), audio=None)


@pytest.fixture
def remote(nvdec, request, monkeypatch):
    """A client of a new GPU's process. Over the stand-in, width 336 crashes it."""
    if "standin" in request.node.name:
        environment = request.getfixturevalue("standin").environment(ENGINES=2, CRASH_WIDTH=336)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
    decoder = DecoderSetup(nvdec, group=uuid.uuid4().hex, timeout_seconds=4).connect().decoder
    yield decoder
    keeper = psutil.Process(decoder.remote.welcome.keeper_id)
    for link in decoder.remote._idle:
        link.close()
    wait_for(lambda: not keeper.is_running() or keeper.status() == "zombie", "the keeper's end", 30)


def gpu_process_of(decoder):
    return wait_for(psutil.Process(decoder.remote.welcome.keeper_id).children, "a process")[0]


def streamed(decoder, path, count=None):
    with MediaFile(path, audio=False) as media:
        track = media.video
        framing = Framing(Shape(48, 64), "stretch", track.orientation)
        plan = plan_decode(track, OutputArray.of(range(len(track.index.positions)), framing))
        with closing(decoder.stream(plan)) as frames:
            return [np.array(render().tolist(), np.uint8) for _, render in islice(frames, count)]


def test_it_gives_this_processs_own_bytes_whatever_happens_to_it(
    remote, awkward, bad_reference, make_clip, request
):
    """These share a test because each GPU's process takes seconds to start."""
    own = ClipLoader(SPEC, "nvdec", arrays="numpy")
    loader = ClipLoader(SPEC, arrays="numpy")
    loader.use_decoder(remote)
    good = [awkward / name for name in ("plain.mp4", "hevc.mp4", "open_gop.mp4", "rotate_90.mp4")]
    expected = [own(path)["video"] for path in good]

    def assert_good(samples, rounds):
        assert [each["decoder"] for each in samples] == ["nvdec"] * len(good) * rounds
        assert all(map(np.array_equal, expected * rounds, (each["video"] for each in samples)))

    # A stream that is left early, or that meets damage, leaves its connection fit for use.
    assert numbers_in(np.stack(streamed(remote, good[0], 3))) == [0, 1, 2]
    assert len(streamed(remote, bad_reference)) <= 26
    in_process = streamed(choose_decoder("nvdec", "cpu"), good[0])
    assert np.array_equal(streamed(remote, good[0]), in_process)

    # A stopped process stands for one that hangs with the GIL.
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        results = loader.map(good * 3, threads=2)
        samples = [next(results)]
        gpu_process_of(remote).send_signal(fault)
        assert_good(samples + list(results), rounds=3)

    bad = {bad_reference: "unreadable"}
    if "standin" in request.node.name:
        bad[make_clip(Clip("a.mp4", video=Video(size=(336, 240))))] = "crashed"
    outcomes = list(loader.map([*good, *bad, *good], threads=3))
    failures = [each for each in outcomes if isinstance(each, DecodeError)]
    assert [each.kind for each in failures] == list(bad.values())
    assert all("Segmentation fault" in str(each) for each in failures[1:])
    assert_good([each for each in outcomes if isinstance(each, dict)], rounds=2)


def test_a_gpu_with_no_room_for_the_decoders_is_an_error(standin, awkward, monkeypatch):
    for name, value in standin.environment(ENGINES=7, EXIT_AT_DECODER=6).items():
        monkeypatch.setenv(name, value)
    loader = ClipLoader(SPEC, arrays="numpy")
    loader.use_decoder(DecoderSetup("nvdec", group=uuid.uuid4().hex).connect().decoder)
    with pytest.raises(JobError, match=r"cannot make 2 decoders .* lower engines_per_gpu"):
        loader(awkward / "plain.mp4")


def test_only_the_same_user_counts_as_a_peer(monkeypatch):
    one, other = socket.socketpair()
    with one, other:
        assert messages.is_own_user(one)
        another_user = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: another_user)
        assert not messages.is_own_user(one)


def test_a_buffer_that_one_end_has_released_grows_again_for_the_other():
    descriptor = os.memfd_create("test")
    size_bytes = messages.KEPT_BUFFER_BYTES + 1
    with (
        closing(messages.SharedBuffer(descriptor)) as ours,
        closing(messages.SharedBuffer(os.dup(descriptor))) as theirs,
    ):
        theirs.view(size_bytes)
        ours.release_if_large()
        assert os.fstat(descriptor).st_size == 0
        first, empty, last = theirs.arrays([(2, 3), (0, 3), (size_bytes - 6,)])
        first[1, 2], last[-1] = 5, 7
        assert (empty.size, ours.view(size_bytes)[5], ours.view(size_bytes)[-1]) == (0, 5, 7)


@pytest.mark.parametrize(
    "program",
    [WITHOUT_RAY, pytest.param(("-m", "raypipe"), marks=[pytest.mark.ray, pytest.mark.slow])],
    ids=["local", "ray"],
)
def test_a_job_on_seven_engines(program, standin, awkward, bad_reference, tmp_path):
    from raypipe import read_shards  # `make gpu-check` runs without pyarrow.

    paths = [awkward / "plain.mp4", awkward / "b_frames.mp4", bad_reference, awkward / "vfr.mp4"]
    rows = [{"key": f"row{at}", "path": path} for at, path in enumerate(paths * 12)]
    out = tmp_path / "out"
    log = tmp_path / "decoders"
    with started(
        *("run", write_manifest(tmp_path / "m.jsonl", rows), out, "--frames=4", "--size=48x64"),
        "--shard-size=2",
        environment=standin.environment(DECODER_LOG=log),
        program=program,
    ) as command:
        wait_for(lambda: len(list(out.glob("_receipts/*"))) >= 2, "two shards")
        (first,) = command.with_nvdec_loaded()
        assert log.read_text().split() == [str(first.pid)] * 14
        wait_for(lambda: len(list(out.glob("_receipts/*"))) >= 8, "eight shards")
        first.kill()
        assert command.finish().status == 0, command.stderr
        wait_for(lambda: not command.family("raypipe GPU"), "the GPU's process to end", 30)
    makers = log.read_text().split()
    assert makers == [str(first.pid)] * 14 + [makers[-1]] * 14

    failures = [(each["key"], each["kind"]) for each in failures_in(out)]
    assert failures == [(row["key"], "unreadable") for row in rows[2::4]]
    own = ClipLoader(SPEC, "nvdec")
    expected = {str(path): own(path)["video"] for path in paths if path != bad_reference}
    samples = list(read_shards(out))
    assert [sample["decoder"] for sample in samples] == ["nvdec"] * 36
    assert all(sample["video"].equal(expected[sample["path"]]) for sample in samples)


def test_a_job_reads_a_pack_on_the_cpu_unless_it_began_on_nvdec(standin, awkward, tmp_path):
    from raypipe.job.run import run_job
    from tests.support.executors import InProcessExecutor, make_pack
    from tests.support.jobs import results_in

    make_pack([awkward / "plain.mp4", awkward / "b_frames.mp4"], tmp_path / "pack")

    def run(name, decoder):
        settings = {"clip": SPEC, "decoder": decoder, "progress": False}
        job = Job(manifest=tmp_path / "pack", output=tmp_path / name, **settings)
        return run_job(job, InProcessExecutor(decoder)).clips_by_decoder

    assert run("new", "auto") == {"cpu": 2}
    assert run("begun", "nvdec") == {"nvdec": 2}
    whole = results_in(tmp_path / "begun")
    (tmp_path / "begun" / "_receipts" / "shard-00001.json").unlink()
    assert run("begun", "auto") == {"nvdec": 2}
    assert results_in(tmp_path / "begun") == whole
