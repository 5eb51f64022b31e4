"""A default pack serves the presets without decoding, and keeps the source's own sound too."""

import av
import numpy as np
import pytest

from raypipe import ClipLoader, ClipSpec, DecodeError, read_manifest
from raypipe.config import Waveform
from raypipe.decode.packed import ready_audio
from raypipe.decode.packed.tracks import PackedAudio
from raypipe.packing import ready_audio as ready_writer
from tests.support.archives import contents
from tests.support.executors import make_pack

RATE_HZ = 48_000


def write_sound(path, channels, rate_hz=RATE_HZ):
    layout = "stereo" if len(channels) == 2 else "mono"
    with av.open(path, "w") as container:
        stream = container.add_stream("aac", rate_hz, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(channels, np.float32), "fltp", layout)
        frame.sample_rate, frame.pts = rate_hz, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def packed(path, out, row=None, **settings):
    assert not make_pack([{"path": path} | (row or {})], out, clip={"frames": 0}, **settings).failed
    return read_manifest(out)[0]


def hear(row, audio="waveform"):
    return ClipLoader(ClipSpec(frames=0, audio=audio), "cpu", arrays="numpy")(row)["audio"]


@pytest.fixture(scope="module")
def noise():
    return np.random.default_rng(0).normal(0, 0.1, (2, 3 * RATE_HZ))


@pytest.fixture(scope="module")
def stereo(noise, tmp_path_factory):
    return write_sound(tmp_path_factory.mktemp("sound") / "stereo.m4a", noise)


@pytest.fixture
def decodes(monkeypatch):
    """A list that grows whenever a pack's audio stream is decoded."""
    calls, decode = [], PackedAudio._decode
    monkeypatch.setattr(PackedAudio, "_decode", lambda *given: calls.append(1) or decode(*given))
    return calls


@pytest.mark.parametrize(
    ("setting", "decoded"),
    [
        ({}, {"cavmae", "imagebind"}),
        ({"ready_audio": "first"}, {"ast", "beats", "whisper", "vggish", "vggsound"}),
        ({"ready_audio": "both"}, set()),
    ],
)
def test_the_presets_give_the_source_s_features(setting, decoded, stereo, tmp_path, decodes):
    row = packed(stereo, tmp_path, **setting)
    for preset in ("ast", "beats", "whisper", "vggish", "vggsound", "cavmae", "imagebind"):
        decodes.clear()
        assert np.abs(hear(row, preset) - hear(stereo, preset)).mean() < 1e-3
        assert bool(decodes) == (preset in decoded), preset


def test_one_copy_of_mono_serves_every_preset(noise, tmp_path, decodes):
    path = write_sound(tmp_path / "mono.m4a", noise[:1])
    row = packed(path, tmp_path / "pack")
    for preset in ("ast", "cavmae"):
        assert np.abs(hear(row, preset) - hear(path, preset)).mean() < 1e-3
    assert not decodes


def test_the_source_s_rate_and_channels_are_still_served(stereo, tmp_path, caplog):
    row = packed(stereo, tmp_path)
    for rate_hz in (RATE_HZ, 16_000):
        form = Waveform(sample_rate_hz=rate_hz, channels="stereo")
        np.testing.assert_allclose(hear(row, form), hear(stereo, form), atol=1e-6)
    assert not caplog.text


@pytest.mark.parametrize("gain", [0, 0.005, 8])
def test_quiet_sound_keeps_its_detail_and_loud_sound_does_not_clip(gain, noise, tmp_path):
    path = write_sound(tmp_path / "a.m4a", gain * noise[:1])
    expected = hear(path)
    peak = np.abs(expected).max()
    assert (peak > 1) == (gain == 8)
    np.testing.assert_allclose(hear(packed(path, tmp_path / "pack")), expected, atol=peak / 60_000)


def test_channels_that_cancel_are_heard(tmp_path):
    tone = 0.1 * np.sin(np.arange(RATE_HZ) / 10)
    path = write_sound(tmp_path / "a.m4a", [tone, -tone])
    assert hear(packed(path, tmp_path / "pack")).std() > 0.06


def test_any_span_has_the_source_s_samples(tmp_path, monkeypatch, decodes):
    monkeypatch.setattr(ready_writer, "_PIECE_SAMPLES", 30 * ready_audio.BLOCK_SAMPLES)
    monkeypatch.setattr(ready_writer, "_ENCODED_SAMPLES", 8 * ready_audio.BLOCK_SAMPLES)
    monkeypatch.setattr(ready_audio, "_BLOCKS_AT_ONCE", 7)
    seconds = np.arange(4 * RATE_HZ) / RATE_HZ
    sweep = 0.5 * np.sin(2 * np.pi * (300 + 200 * seconds) * seconds)
    path = write_sound(tmp_path / "a.m4a", [sweep])
    row = packed(path, tmp_path / "pack", {"start": 1.01, "end": 3.9})
    for span in ({"start": 1.01, "end": 3.9}, {"start": 1.5037, "end": 1.51}, {"start": 3.3}):
        asked = row | span
        np.testing.assert_allclose(hear(asked), hear(asked | {"path": path}), atol=0.01)
    assert not decodes


@pytest.mark.parametrize(("rate_hz", "setting"), [(16_000, "mono"), (RATE_HZ, "none")])
def test_a_pack_without_it_is_hardly_larger_than_its_sound(rate_hz, setting, noise, tmp_path):
    path = write_sound(tmp_path / "a.m4a", noise, rate_hz)
    row = packed(path, tmp_path / "pack", ready_audio=setting)
    assert len(contents([row])[0]) < path.stat().st_size + 5000
    np.testing.assert_allclose(hear(row), hear(path), atol=1e-6)


def test_damaged_sound_fails_only_where_the_source_does(stereo, tmp_path):
    with av.open(stereo) as container:
        packet = list(container.demux())[120]
    data = bytearray(stereo.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\x21" + b"\xff" * (packet.size - 1)
    (path := tmp_path / "damaged.m4a").write_bytes(data)
    row = packed(path, tmp_path / "pack")
    early = row | {"end": 1.0}
    np.testing.assert_allclose(hear(early), hear(early | {"path": path}), atol=1e-6)
    with pytest.raises(DecodeError, match="its audio is damaged"):
        hear(row)


def test_rounded_timestamps_leave_no_seam_in_a_long_clip(tmp_path):
    """Matroska rounds to milliseconds, so a read that begins anew lands a few samples off."""
    rate_hz = 22_050
    with av.open(path := tmp_path / "a.mka", "w") as container:
        stream = container.add_stream("flac", rate_hz, layout="mono")
        tone = 8000 * np.sin(np.arange(31 * rate_hz) / 4)
        frame = av.AudioFrame.from_ndarray(tone[None].astype(np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = rate_hz, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    np.testing.assert_allclose(hear(packed(path, tmp_path / "pack")), hear(path), atol=1e-4)


def test_a_stray_timestamp_does_not_fill_the_pack_with_silence(stereo, tmp_path):
    with av.open(stereo) as source, av.open(path := tmp_path / "a.mka", "w") as container:
        stream = container.add_stream_from_template(source.streams.audio[0])
        packets = [packet for packet in source.demux() if packet.size]
        packets[-1].pts = packets[-1].dts = 1200 * RATE_HZ
        for packet in packets:
            packet.stream = stream
            container.mux(packet)
    row = packed(path, tmp_path / "pack")
    assert len(contents([row])[0]) < 1_000_000
    np.testing.assert_allclose(hear(row, "ast"), hear(path, "ast"), atol=1e-3)
