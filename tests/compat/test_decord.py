"""The decord layer, call for call against decord2."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from raypipe import DecodeError
from raypipe.compat import decord
from tests.programs import decord_calls
from tests.support.media import Audio, Clip, beep_seconds, numbers_in


@pytest.fixture(scope="module")
def compare():
    """decord2 runs in a process of its own, as its libraries' symbols displace the stand-in's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:

        def compare(calls, path, *arguments):
            theirs = other.submit(calls, "decord", str(path), *arguments)
            return calls("raypipe.compat.decord", str(path), *arguments), theirs.result()

        yield compare


@pytest.mark.parametrize("name", ["plain.mp4", "b_frames.mp4", "vp9.webm"])
@pytest.mark.parametrize("size", [{}, {"width": 160, "height": 96}, {"width": 160}])
def test_video_reader(name, size, awkward, compare):
    ours, theirs = compare(decord_calls.video, awkward / name, size)
    for (facts, array), (their_facts, expected) in zip(ours[0], theirs[0], strict=True):
        assert facts == their_facts
        a, b = (each.reshape(-1, *each.shape[-3:]) for each in (array, expected))
        assert numbers_in(a) == numbers_in(b)
        assert np.abs(a.astype(int) - b).mean() < (4 if size else 1)
    for times, expected in zip(ours[1], theirs[1], strict=True):
        np.testing.assert_allclose(times, expected, atol=1e-5, strict=True)
    assert ours[2] == theirs[2]


def test_torch_bridge_iteration_and_file_objects(awkward):
    with decord.bridge.use_torch(), (awkward / "b_frames.mp4").open("rb") as file:
        assert numbers_in(torch.stack(list(decord.VideoReader(file)))) == list(range(90))
    assert isinstance(decord.VideoReader(awkward / "plain.mp4")[0], decord.NDArray)


def test_gpu_context(nvdec, awkward):
    reader = decord.VideoReader(awkward / "b_frames.mp4", decord.gpu(0))
    assert numbers_in(reader.get_batch([70, 3]).asnumpy()) == [70, 3]
    assert reader._reader.decoder == nvdec


def test_errors_are_what_decord_programs_catch(awkward):
    for name in ("gone.mp4", "truncated.mp4"):
        with pytest.raises(RuntimeError) as raised:
            decord.VideoReader(awkward / name)
        assert isinstance(raised.value, DecodeError)


@pytest.mark.parametrize("options", [{}, {"sample_rate": 16000}, {"mono": False}])
def test_audio_reader(options, make_clip, compare):
    path = make_clip(Clip("a.mp4", audio=Audio(beep_channel=1)))
    ours, theirs = compare(decord_calls.audio, path, options)
    assert ours[:2] == pytest.approx(theirs[:2], abs=0.03)
    assert [facts for facts, _ in ours[2][:2]] == [facts for facts, _ in theirs[2][:2]]
    samples, expected = ours[2][2][1], theirs[2][2][1]
    assert samples.shape[1] == pytest.approx(expected.shape[1], abs=1024)  # the encoder's padding
    rate_hz = options.get("sample_rate", 44100)
    assert beep_seconds(samples[-1], rate_hz) == pytest.approx(1.5, abs=0.005)
    assert np.array_equal(*(np.abs(each).max(axis=1) > 0.1 for each in (samples, expected)))


def test_av_reader(awkward, compare):
    (sounds, frames), (their_sounds, their_frames) = compare(
        decord_calls.both, awkward / "plain.mp4"
    )
    assert numbers_in(frames) == numbers_in(their_frames)
    for sound, expected in zip(sounds, their_sounds, strict=True):
        assert sound.shape == pytest.approx(expected.shape, abs=1)
    assert beep_seconds(np.hstack(sounds)[0]) == pytest.approx(1.5 - 30 / 25, abs=0.005)


def test_the_average_rate_is_the_containers(shared):
    reader = decord.VideoReader(str(shared / "media" / "real" / "nasa_270p.mp4"))
    assert reader.get_avg_fps() == pytest.approx(30_000 / 1001)
