"""Who is blamed when the decoder process dies: the clip, or the machine. Needs no Ray."""

import ctypes
import os
import pickle
import re
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from raypipe import ClipSpec, DecodeError, GpuError, JobError, heartbeat
from raypipe.clips import loader
from raypipe.sample import ClipRequest
from raypipe.storage.health import StoreHealth
from raypipe.worker import process
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.supervisor import Supervisor
from raypipe.worker.work import LoadClips
from tests.support.jobs import started, wait_for

GOOD, ODD = "plain.mp4", "vfr.mp4"


def misbehave(timeline, generator=None):
    """A sampler that does what MISDEED says to the variable-rate clip, and logs each try."""
    if timeline.is_variable_rate:
        log = Path(os.environ["TRIES"])
        with log.open("a") as file:
            file.write("x")
        match os.environ["MISDEED"]:
            case "segfault":
                ctypes.string_at(0)
            case "segfault once" if log.read_text() == "x":
                ctypes.string_at(0)
            case "killed twice" if len(log.read_text()) <= 2:
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang holding the GIL":
                ctypes.PyDLL(None).sleep(600)
            case "slow but working":
                for _ in range(30):
                    time.sleep(0.1)
                    heartbeat.beat()
            case "slow":
                time.sleep(3)
            case "stalled read":
                with heartbeat.waiting_for_storage():
                    time.sleep(600)
            case "bug":
                return [1 / 0]
            case "exit":
                sys.exit(3)
    return [0]


class FaultyDecoding(LoadClips):
    """Misbehaves inside raypipe's own steps, where a fault of FFmpeg's would strike."""

    def prepare(self, decoder, store_health):
        plan_video = loader.plan_video

        def faulty(spec, request, track, selection):
            misbehave(track.index.timeline)
            return plan_video(spec, request, track, selection)

        loader.plan_video = faulty  # This runs in the child process only.
        super().prepare(decoder, store_health)


WORK = FaultyDecoding(ClipSpec(frames=1, size=32, audio=None))
FAULTY_SAMPLER = LoadClips(ClipSpec(sampler=misbehave, size=32, audio=None))


def supervising(work, timeout_seconds, decoder="cpu"):
    return closing(
        Supervisor(pickle.dumps(work), timeout_seconds, StoreHealth(), DecoderSetup(decoder))
    )


@pytest.fixture
def load(awkward, tmp_path, monkeypatch):
    """Gives each row's key or failure, and how often the odd clip was tried."""

    def load(misdeed, decoder="cpu", work=WORK):
        monkeypatch.setenv("MISDEED", misdeed)
        monkeypatch.setenv("TRIES", str(tmp_path / "tries"))
        names = [GOOD, ODD, GOOD]
        rows = [{"key": str(at), "path": str(awkward / name)} for at, name in enumerate(names)]
        with supervising(work, 1.5, decoder) as supervisor:
            outcomes = [each.outcome for each in supervisor.answers(list(map(ClipRequest, rows)))]
        found = [each.kind if isinstance(each, DecodeError) else each["key"] for each in outcomes]
        return found, len((tmp_path / "tries").read_text())

    return load


@pytest.mark.parametrize(
    ("misdeed", "outcome", "tries"),
    [
        ("segfault", "crashed", 2),
        ("hang holding the GIL", "timeout", 2),
        ("segfault once", "1", 2),
        ("killed twice", "1", 3),
        ("slow but working", "1", 1),
    ],
)
def test_a_clip_is_blamed_only_after_a_try_alone(misdeed, outcome, tries, load):
    assert load(misdeed) == (["0", outcome, "2"], tries)


def meet_the_next_call(timeline, generator):
    """A sampler that holds the clip of 90 frames until the odd clip has been started."""
    started = Path(os.environ["TRIES"])
    if timeline.is_variable_rate:
        started.touch()
    elif len(timeline) == 90:
        wait_for(started.exists, "the next call's clip", 30)
    return [0]


def test_decoder_threads_start_on_the_next_call_before_this_one_ends(
    standin, awkward, tmp_path, monkeypatch
):
    for name, value in standin.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TRIES", str(tmp_path / "started"))
    work = LoadClips(ClipSpec(sampler=meet_the_next_call, size=32, audio=None))
    names = [GOOD] * 4 + ["b_frames.mp4", ODD]
    queue = [ClipRequest({"key": name, "path": str(awkward / name)}) for name in names]
    with supervising(work, 60, "nvdec") as supervisor:
        # The first call has five clips, and the second call comes while they are in work.
        first_call = supervisor.answers(queue[:5])
        answers = [next(first_call)]
        second_call = supervisor.answers(queue[5:])
        answers += [*first_call, *second_call]
    assert [each.outcome["key"] for each in answers] == names


def test_requests_that_were_given_up_never_answer_later_ones(awkward):
    first, unwanted, later = (
        ClipRequest({"key": key, "path": str(awkward / GOOD)}) for key in "abc"
    )
    with supervising(WORK, 60) as supervisor:
        assert next(supervisor.answers([first, unwanted])).outcome["key"] == "a"
        assert next(supervisor.answers([later])).outcome["key"] == "c"


def test_real_work_moves_the_deadline(awkward):
    from raypipe import ClipLoader

    beats = []
    for frames in (1, 75):
        before = heartbeat._current.beats
        ClipLoader(ClipSpec(frames=frames, size=32, audio=None), "cpu")(awkward / GOOD)
        beats.append(heartbeat._current.beats - before)
    assert beats[1] - beats[0] == 75 - 13  # one for each further packet


def test_a_bug_is_raised_with_its_traceback(load):
    with pytest.raises(JobError, match=r"(?s)ZeroDivisionError.*in misbehave"):
        load("bug")


def test_the_users_code_may_take_longer_than_the_decoder(load):
    assert load("slow", work=FAULTY_SAMPLER) == (["0", "1", "2"], 1)


@pytest.mark.parametrize(
    ("misdeed", "cause"),
    [
        ("segfault", "its process crashed"),
        ("hang holding the GIL", "did not return.*raise timeout_seconds"),
        ("exit", r"sys\.exit\(3\)"),
        ("bug", "ZeroDivisionError"),
    ],
)
def test_the_users_code_is_named_and_the_video_is_not_blamed(misdeed, cause, load, monkeypatch):
    monkeypatch.setattr(process, "_USER_CODE_TIMEOUTS", 1)
    with pytest.raises(JobError, match=cause) as raised:
        load(misdeed, work=FAULTY_SAMPLER)
    first_line = str(raised.value).splitlines()[0]
    assert re.search(r"the sampler \S*misbehave.* clip 1 \(.*vfr\.mp4\)", first_line)
    assert "decod" not in first_line


def test_stalled_storage_is_not_the_clips_fault(load, monkeypatch):
    monkeypatch.setattr(process, "_STORAGE_STALL_SECONDS", 1)
    with pytest.raises(JobError, match=r"vfr\.mp4 stalled"):
        load("stalled read")


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ({"DECODE_ERROR": 700}, GpuError, "the GPU failed.*700"),
        ({"CRASH_WIDTH": -1}, JobError, "cannot decode even a generated clip"),
    ],
)
def test_a_broken_gpu_is_not_the_clips_fault(fault, error, message, standin, load, monkeypatch):
    for name, value in standin.environment(**fault).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=message):
        load("none", "nvdec")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child that holds the GIL")
def test_a_hung_child_does_not_outlive_its_parent(awkward, tmp_path):
    environment = {"MISDEED": "hang holding the GIL", "TRIES": str(tmp_path / "tries")}
    with started(
        awkward / ODD, program=("-m", "tests.programs.supervise"), environment=environment
    ) as command:
        wait_for((tmp_path / "tries").exists, "the hang")
        (child,) = psutil.Process(command.process.pid).children()
        assert child in command.decoders()
        command.process.kill()
        wait_for(lambda: not command.family(), "the child to end", 10)
