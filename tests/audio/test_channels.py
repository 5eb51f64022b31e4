"""Stereo, peak normalising, and the presets' options."""

import numpy as np
import pytest

from raypipe import ClipLoader, ClipSpec, read_manifest
from tests.support.executors import make_pack
from tests.support.media import Audio, Clip, beep_seconds
from tests.support.media.encode import write_stereo

STEREO = {"kind": "waveform", "channels": "stereo", "sample_rate_hz": 44_100}


@pytest.fixture
def audio_of(make_clip):
    def load(sound, audio, **settings):
        spec = ClipSpec(frames=1, size=8, audio=audio, **settings)
        return ClipLoader(spec, "cpu")(make_clip(Clip("a.mov", audio=sound)))["audio"].numpy()

    return load


@pytest.mark.parametrize("layout", ["stereo", "5.1"])
@pytest.mark.parametrize("side", [0, 1])
def test_stereo_keeps_the_sides_apart(audio_of, layout, side):
    waveform = audio_of(Audio("pcm_s16le", 48_000, layout, beep_channel=side), STEREO)
    assert waveform.shape == (2, 3 * 44_100)
    assert beep_seconds(waveform[side], 44_100) == pytest.approx(1.5, abs=0.005)
    assert not waveform[1 - side].any()


def test_mono_and_silence_fill_both_sides(audio_of):
    sound = Audio("pcm_s16le", layout="mono")
    mono = audio_of(sound, STEREO | {"channels": "mix"})
    assert np.array_equal(audio_of(sound, STEREO), [mono, mono])
    assert np.array_equal(audio_of(None, STEREO | {"peak": 1}), np.zeros((2, 3 * 44_100)))


def test_peak_scales_the_waveform(audio_of):
    plain = audio_of(Audio(), "waveform")
    scaled = audio_of(Audio(), {"kind": "waveform", "peak": 0.95})
    assert np.allclose(scaled, plain * 0.95 / np.abs(plain).max(), atol=1e-6)


def test_a_preset_may_take_other_channels(audio_of):
    left, mono = Audio("pcm_s16le", beep_channel=0), Audio("pcm_s16le", layout="mono")
    first = audio_of(left, {"kind": "ast", "channels": "first"})
    assert np.allclose(first, audio_of(mono, "ast"), atol=1e-3)
    assert not np.allclose(first, audio_of(left, "ast"), atol=0.01)
    both = audio_of(left, {"kind": "ast", "channels": "stereo"})
    assert both.shape == (2, 128, 1024)
    assert np.allclose(both[0], first, atol=1e-3)


def test_masks_before_normalising_are_cavmaes(audio_of):
    masks = {"time_mask": 192, "frequency_mask": 48}
    after = audio_of(Audio(), "cavmae", augment=masks)
    before = audio_of(Audio(), "cavmae", augment=masks | {"mask_before_normalize": True})
    assert (after == 0).any()
    assert np.allclose(before, np.where(after == 0, (0 + 5.081) / 4.4849, after))


@pytest.mark.parametrize("name", ["a.wav", "a.m4a"])
def test_where_stereo_cancels_the_first_channel_is_heard(name, tmp_path, caplog):
    """The sides are unlike for 2 s, and then each other's negative."""
    left, other = (0.4 * np.sin(np.arange(4 * 48_000) / period) for period in (8, 13))
    right = np.concatenate([other[:96_000], -left[96_000:]])
    path = write_stereo(tmp_path / name, left, right)

    def load(row, **settings):
        spec = ClipSpec(frames=0, audio={"kind": "waveform"} | settings)
        return ClipLoader(spec, "cpu")(row)["audio"].numpy()

    heard, first = load(path), load(path, channels="first")
    assert not caplog.messages
    mix = load(path, channels="mix")
    assert np.array_equal(heard[:31_000], mix[:31_000])
    assert np.allclose(heard[34_000:63_000], first[34_000:63_000], atol=1e-6)
    assert np.abs(mix[34_000:63_000]).max() < 0.02
    for audio in ("copy", 16_000):
        make_pack([path], tmp_path / str(audio), clip={"frames": 0}, audio=audio)
        (row,) = read_manifest(tmp_path / str(audio))
        assert np.abs(load(row) - heard)[34_000:63_000].mean() < 0.02


def test_stereo_cancels_even_if_its_highest_tones_do_not(tmp_path):
    """So it is with AAC, which puts separate noise in each side's highest bands."""
    steps = np.arange(48_000)
    tone, hiss = 0.2 * np.sin(steps / 8), 0.03 * np.sin(steps * 2)
    path = write_stereo(tmp_path / "a.wav", tone + hiss, hiss - tone)
    heard = ClipLoader(ClipSpec(frames=0, audio="waveform"), "cpu")(path)["audio"].numpy()
    assert heard.std() == pytest.approx(tone.std(), rel=0.01)
