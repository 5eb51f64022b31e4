"""Audio on the video's clock, and presets against independent implementations."""

import random
import warnings
import wave
from fractions import Fraction
from typing import get_args

import av
import numpy as np
import pytest
import torch
from torchaudio.compliance import kaldi

from raypipe import ClipLoader, ClipSpec, DecodeError, VideoReader
from raypipe.config import KaldiFbank, MelSpectrogram, Waveform
from raypipe.config.audio import PresetName
from raypipe.decode.demux import packets
from raypipe.decode.demux.video_track import VideoTrack
from tests.support.media import Audio, Clip, Video, beep_seconds, numbers_in, remux
from tests.support.media.encode import configure, video_packets

SMALL = Video(size=(64, 48))


def audio_of(row, audio="waveform"):
    return ClipLoader(ClipSpec(frames=0, audio=audio))(row)["audio"].numpy()


def write_wav(path, samples, rate_hz=16_000):
    """Gives the samples, (n,) or (n, channels), as 16 bits store them."""
    pcm = np.round(np.asarray(samples) * 32767).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1 if pcm.ndim == 1 else pcm.shape[1], 2, rate_hz, 0, "NONE", ""))
        file.writeframes(pcm.tobytes())
    return pcm.astype(np.float32) / 32768


@pytest.fixture(params=[0.7, 4.0, 12.5], ids=lambda seconds: f"{seconds}s")
def sound(request, tmp_path):
    """(path, samples) of a chirp in noise, off centre."""
    time = np.arange(round(request.param * 16_000)) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.1, time.size)
    samples = 0.3 * np.sin(2 * np.pi * (200 + 250 * time) * time) + noise + 0.02
    return tmp_path / "sound.wav", write_wav(tmp_path / "sound.wav", samples)


def native_fbank(samples, window, bins, rate_hz=16_000, mel=(), **frame):
    """(bins, frames), from Kaldi's own C++."""
    knf = pytest.importorskip("kaldi_native_fbank")
    options = knf.FbankOptions()
    frame |= {"dither": 0, "window_type": window, "samp_freq": rate_hz}
    for section, values in (
        (options.frame_opts, frame),
        (options.mel_opts, dict(mel, num_bins=bins)),
    ):
        for name, value in values.items():
            setattr(section, name, value)
    fbank = knf.OnlineFbank(options)
    fbank.accept_waveform(rate_hz, samples.tolist())
    fbank.input_finished()
    return np.stack([fbank.get_frame(at) for at in range(fbank.num_frames_ready)]).T


def numpy_fbank(samples, window, bins=128):
    """(bins, frames), from transformers' numpy code.

    Kaldi's C++ refuses the 128 bins that these models use, as one of the filters is empty.
    """
    utils = pytest.importorskip("transformers.audio_utils")
    with warnings.catch_warnings(action="ignore"):
        filters = utils.mel_filter_bank(257, bins, 20, 8000, 16_000, None, "kaldi", True)
    taper = utils.window_function(400, window.replace("hanning", "hann"), periodic=False)
    options = {"preemphasis": 0.97, "remove_dc_offset": True, "mel_floor": 2**-23, "log_mel": "log"}
    return utils.spectrogram(
        samples, taper, 400, 160, 512, 2.0, False, mel_filters=filters, **options
    )


@pytest.mark.parametrize("window", ["hanning", "povey"])
def test_fbank_agrees_with_kaldis_own_code(window, sound):
    path, samples = sound
    theirs = native_fbank(samples, window, 80)
    # The logarithm magnifies float32 rounding where a bin is nearly empty.
    for ours in (
        audio_of(path, KaldiFbank(mel_bins=80, window=window)),
        numpy_fbank(samples, window, 80),
    ):
        assert np.abs(ours - theirs)[theirs > -10].max() < 1e-3
        assert np.abs(ours - theirs).max() < 5e-3


def fitted(features, frames):
    return np.pad(features, ((0, 0), (0, frames)))[:, :frames]


def assert_close(ours, theirs):
    assert (ours.dtype, ours.shape) == (np.float32, theirs.shape)
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


def test_ast(sound):
    path, samples = sound
    centred = samples - samples.mean()
    recipe = (fitted(numpy_fbank(centred, "hanning"), 1024) + 4.2677393) / (2 * 4.5689974)
    assert_close(audio_of(path, "ast"), recipe)
    extractor = pytest.importorskip("transformers").ASTFeatureExtractor()
    assert_close(audio_of(path, "ast"), extractor(centred, sampling_rate=16_000).input_values[0].T)


def test_ast_agrees_with_torchaudio_on_real_sound(shared):
    for path in (shared / "media" / "real").iterdir():
        samples = torch.from_numpy(audio_of(path)).double()[None]
        theirs = kaldi.fbank(samples - samples.mean(), num_mel_bins=128, window_type="hanning").T
        recipe = (fitted(theirs.numpy(), 1024) + 4.2677393) / (2 * 4.5689974)
        assert_close(audio_of(path, "ast"), recipe)


def test_cavmae(sound):
    path, samples = sound
    features = fitted(numpy_fbank(samples - samples.mean(), "hanning"), 1024)
    assert_close(audio_of(path, "cavmae"), (features + 5.081) / 4.4849)


def test_beats(sound):
    path, samples = sound
    recipe = (numpy_fbank(samples * 32768, "povey") - 15.41663) / (2 * 6.55582)
    assert_close(audio_of(path, "beats"), recipe)


def test_imagebind(sound):
    path, samples = sound
    spare_seconds = max(len(samples) / 16_000 - 2, 0)
    clips = [samples[round(spare_seconds * at / 2 * 16_000) :][:32_000] for at in range(3)]
    features = [fitted(numpy_fbank(clip - clip.mean(), "hanning"), 204) for clip in clips]
    assert_close(audio_of(path, "imagebind"), (np.stack(features) + 4.268) / 9.138)


def test_whisper(sound):
    path, samples = sound
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor()
    padded = np.pad(samples, (0, 480_000 - len(samples)))
    # Its numpy path, which shares no code with ours.
    assert_close(
        audio_of(path, "whisper"), extractor._np_extract_fbank_features(padded[None], "cpu")[0]
    )


def test_vggish(sound):
    """VGGish needs TensorFlow, so its recipe is rebuilt from transformers' numpy parts."""
    utils = pytest.importorskip("transformers.audio_utils")
    path, samples = sound
    samples = np.pad(samples, (0, max(0, 15_600 - len(samples))))
    filters = utils.mel_filter_bank(257, 64, 125, 7500, 16_000, triangularize_in_mel_space=True)
    window = utils.window_function(400, "hann", periodic=True)
    mel = utils.spectrogram(samples, window, 400, 160, 512, 1.0, center=False, mel_filters=filters)
    patches = [np.log(mel[:, at : at + 96] + 0.01) for at in range(0, mel.shape[1] - 95, 96)]
    assert_close(audio_of(path, "vggish"), np.stack(patches))


def test_vggsound(sound):
    signal = pytest.importorskip("scipy.signal")
    path, samples = sound
    looped = np.tile(samples.astype(np.float64), 20)[:160_000]
    logs = np.log(signal.spectrogram(looped, 16_000, nperseg=512, noverlap=353)[2] + 1e-7)
    assert logs.shape == (257, 1004)
    assert_close(audio_of(path, "vggsound"), (logs - logs.mean()) / (logs.std() + 1e-9))


def test_configured_fbank(tmp_path):
    samples = write_wav(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 24_000), 8000)
    settings = KaldiFbank(
        sample_rate_hz=8000, mel_bins=40, window="hamming", frame_length_ms=32, frame_shift_ms=8,
        low_hz=60, high_hz=-200, preemphasis=0.9, snip_edges=False, frames=300, mean=1, std=2,
    )  # fmt: skip
    theirs = native_fbank(
        samples, "hamming", 40, 8000, {"low_freq": 60, "high_freq": -200},
        frame_length_ms=32, frame_shift_ms=8, preemph_coeff=0.9, snip_edges=False,
    )  # fmt: skip
    assert_close(audio_of(tmp_path / "a.wav", settings), (theirs[:, :300] - 1) / 2)


def test_configured_mel(sound):
    utils = pytest.importorskip("transformers.audio_utils")
    path, samples = sound
    settings = MelSpectrogram(
        mel_bins=64, fft_samples=1024, hop_samples=320, low_hz=50, high_hz=7000, log="db"
    )
    filters = utils.mel_filter_bank(513, 64, 50, 7000, 16_000)
    window = utils.window_function(1024, "hann")
    theirs = utils.spectrogram(
        samples, window, 1024, 320, power=2.0, mel_filters=filters, log_mel="dB"
    )
    assert_close(audio_of(path, settings), theirs)
    assert_close(audio_of(path, settings.model_copy(update={"frames": 20})), theirs[:, :20])


PRESETS = ["ast", "cavmae", "beats", "imagebind", "whisper", "vggish", "vggsound", "waveform"]


@pytest.mark.parametrize("preset", PRESETS)
def test_no_sound_gives_the_features_of_silence(preset, awkward, tmp_path):
    write_wav(tmp_path / "silence.wav", np.zeros(48_000))
    sample = ClipLoader(ClipSpec(size=32, audio=preset), "cpu")(awkward / "no_audio.mp4")
    assert not sample["has_audio"]
    assert np.array_equal(sample["audio"], audio_of(tmp_path / "silence.wav", preset))
    write_wav(tmp_path / "click.wav", np.ones(3))
    assert np.isfinite(audio_of(tmp_path / "click.wav", preset)).all()


def test_channels(tmp_path):
    samples = write_wav(tmp_path / "a.wav", np.random.default_rng(0).uniform(-1, 1, (8000, 2)))
    np.testing.assert_allclose(audio_of(tmp_path / "a.wav"), samples.mean(axis=1), atol=1e-6)
    assert np.array_equal(audio_of(tmp_path / "a.wav", Waveform(channels="first")), samples[:, 0])
    write_wav(tmp_path / "left.wav", samples[:, 0] * 32768 / 32767)
    assert np.array_equal(*(audio_of(tmp_path / name, "cavmae") for name in ("a.wav", "left.wav")))
    many = write_wav(tmp_path / "many.wav", np.random.default_rng(0).uniform(-1, 1, (8000, 11)))
    np.testing.assert_allclose(audio_of(tmp_path / "many.wav"), many.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize("rate_hz", [8000, 22_050, 44_100, 96_000])
def test_resampling_keeps_phase_and_level_however_long(rate_hz, tmp_path):
    write_wav(tmp_path / "a.wav", 0.5 * np.sin(2000 * np.arange(30 * rate_hz) / rate_hz), rate_hz)
    exact = 0.5 * np.sin(2000 * np.arange(480_000) / 16_000)
    np.testing.assert_allclose(audio_of(tmp_path / "a.wav")[99:-99], exact[99:-99], atol=2e-3)


TRACKS = {
    "mp4": [("aac", 44100), ("libmp3lame", 22050), ("libopus", 48000), ("ac3", 48000)],
    "mkv": [("aac", 22050), ("flac", 96000), ("pcm_s24le", 11025), ("libopus", 48000)],
    "ts": [("aac", 48000), ("mp2", 32000), ("ac3", 44100)],
    "flv": [("aac", 44100)],
    "mov": [("pcm_s16be", 48000)],
}


@pytest.mark.parametrize(
    ("container", "codec", "rate_hz"), [(name, *track) for name in TRACKS for track in TRACKS[name]]
)
@pytest.mark.parametrize("trouble", ["none", "late", "early", "hole"])
def test_audio_is_on_the_videos_clock(container, codec, rate_hz, trouble, make_clip):
    if trouble == "hole" and container == "mov":
        pytest.skip("MOV cannot store a hole in PCM")
    start = Fraction(3, 5) if trouble == "early" else Fraction(0)
    audio = Audio(
        codec,
        rate_hz,
        start=0.5 * (trouble == "late"),
        gap=(0.5, 0.9) if trouble == "hole" else None,
    )
    path = make_clip(Clip(f"a.{container}", video=Video(size=(64, 48), start=start), audio=audio))
    for frames in (0, 2):
        loader = ClipLoader(ClipSpec(frames=frames, size=16, audio="waveform"), "cpu")
        assert beep_seconds(loader(path)["audio"]) == pytest.approx(1.5 - start, abs=0.005)
        spanned = loader({"path": path, "start": 0.8, "end": 2})["audio"]
        assert beep_seconds(spanned) == pytest.approx(0.7 - start, abs=0.005)


@pytest.mark.parametrize("layout", ["mono", "2.1", "quad", "5.1(side)", "7.1"])
def test_any_layout_is_heard(layout, make_clip):
    audio = Audio("flac", 48000, layout, beep_channel=0 if layout in ("mono", "2.1") else -1)
    assert beep_seconds(audio_of(make_clip(Clip("a.mkv", video=SMALL, audio=audio)))) == (
        pytest.approx(1.5, abs=0.005)
    )


def test_jittery_timestamps_put_no_clicks_in_the_sound(tmp_path):
    draw = random.Random(0)
    samples = write_wav(tmp_path / "a.wav", 0.5 * np.sin(np.arange(160_000) / 5))

    def jitter(packet):
        packet.pts = packet.dts = packet.pts and packet.pts + draw.randint(-200, 200)
        return packet

    heard = audio_of(remux(tmp_path / "a.wav", tmp_path / "a.mka", jitter))
    assert np.array_equal(heard[:159_000], samples[:159_000])


def test_slow_drift_is_followed(make_clip, tmp_path):
    def stretch(packet):
        if packet.stream.type == "audio":
            packet.pts = packet.dts = round(packet.pts * 1.01)
        return packet

    steady = make_clip(Clip("a.mkv", video=SMALL, audio=Audio("flac", end=10, beep=9)))
    heard = audio_of(remux(steady, tmp_path / "drifts.mkv", stretch))
    assert beep_seconds(heard) == pytest.approx(9.09, abs=0.005)


def test_rate_and_layout_that_change_in_joined_streams(make_clip, tmp_path):
    parts = [Audio("mp2", 48000, end=2.6), Audio("mp2", 32000, "mono")]
    data = [make_clip(Clip("a.ts", video=SMALL, audio=part)).read_bytes() for part in parts]
    (tmp_path / "joined.ts").write_bytes(b"".join(data))
    heard = audio_of(tmp_path / "joined.ts")
    assert beep_seconds(heard[:48_000]) == pytest.approx(1.5, abs=0.005)
    assert beep_seconds(heard[48_000:]) == pytest.approx(1.5, abs=0.005)


def test_audio_too_large_to_hold_is_read_again(awkward, monkeypatch):
    row = {"path": awkward / "audio_gap.mkv", "start": 1.2}
    held = audio_of(row)
    monkeypatch.setattr(packets, "KEPT_BYTES", 100)
    assert np.array_equal(audio_of(row), held)


def test_damaged_audio_is_an_error(make_clip, tmp_path):
    def spoil(packet):
        if packet.stream.type == "audio" and 1.5 < packet.pts * packet.time_base < 1.6:
            packet.update(b"\x5a" * packet.size)
        return packet

    path = remux(make_clip(Clip("a.mp4", video=SMALL)), tmp_path / "spoilt.mp4", spoil)
    with pytest.raises(DecodeError, match=r"audio is damaged at 1\.5"):
        audio_of(path)
    assert ClipLoader(ClipSpec(audio=None), "cpu")(path)["has_audio"]


@pytest.mark.parametrize(
    "name", ["audio_only.mp4", "cover_art_only.mp4", "cut_copy.mp4", "mpeg4.avi"]
)
def test_audio_only_job_decodes_no_video(name, awkward, truth, monkeypatch):
    monkeypatch.delattr(VideoTrack, "decode")
    sample = ClipLoader(ClipSpec(frames=0, audio="waveform"))(awkward / name)
    assert "video" not in sample
    assert beep_seconds(sample["audio"]) == pytest.approx(truth[name]["beep_time"], abs=0.005)


def test_the_file_is_opened_once_for_video_and_audio(awkward, decoder, monkeypatch):
    modes, real_open = [], av.open
    monkeypatch.setattr(
        av, "open", lambda file, mode, *a, **k: modes.append(mode) or real_open(file, mode, *a, **k)
    )
    assert torch.is_tensor(ClipLoader(decoder=decoder)(awkward / "cut_copy.mp4")["audio"])
    assert modes.count("r") == 1


def test_several_video_streams(tmp_path, decoder):
    videos = [Video(size=(160, 120), holds=(1,) * 10), Video(holds=(1,) * 20)]
    with av.open(tmp_path / "two.mkv", "w") as container:
        streams = [container.add_stream("libx264", 25) for _ in videos]
        for stream, video in zip(streams, videos, strict=True):
            configure(stream.codec_context, video, video.size)
        streams[1].disposition = av.stream.Disposition.default
        container.start_encoding()
        for stream, video in zip(streams, videos, strict=True):
            container.mux(list(video_packets(stream, video)))
    path = tmp_path / "two.mkv"
    assert numbers_in(VideoReader(path, decoder)[:]) == list(range(20))
    assert VideoReader(path, decoder, video_stream=0)[:].shape == (10, 120, 160, 3)
    assert ClipLoader(ClipSpec(video_stream=0), decoder)(path)["frame_indices"].max() == 9
    with pytest.raises(DecodeError, match="it has 2") as caught:
        VideoReader(path, decoder, video_stream=2)
    assert caught.value.kind == "no-video"


@pytest.mark.parametrize("window", ["hanning", "povey"])
def test_the_numpy_filter_bank_is_torchaudios(window):
    from torchaudio.compliance import kaldi

    from raypipe.audio import features_for

    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 48_000).astype(np.float32)
    theirs = kaldi.fbank(torch.from_numpy(samples)[None], num_mel_bins=128, window_type=window)
    ours = features_for(KaldiFbank(window=window))(samples)
    # As energies too, since the logarithm magnifies float32 rounding in nearly empty bins.
    np.testing.assert_allclose(np.exp(ours), theirs.exp().T, rtol=1e-3, atol=1e-5)
    assert np.abs(ours - theirs.T.numpy()).mean() < 1e-4


@pytest.mark.parametrize(
    "audio", [*get_args(PresetName), KaldiFbank(snip_edges=False), MelSpectrogram()]
)
def test_preparing_works_with_any_features(audio):
    assert ClipLoader(ClipSpec(audio=audio), "cpu", arrays="numpy").prepare() == ""
