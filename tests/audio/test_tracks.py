"""Which audio is read, whole files that look broken, and audio that would be lost unnoticed."""

from fractions import Fraction

import av
import numpy as np
import pytest

from raypipe import ClipLoader, ClipSpec, DecodeError
from raypipe.cli.probe import describe, probe
from tests.support.media import Audio, Clip, Video, all_beep_seconds, write
from tests.support.media.encode import audio_packets, write_stereo


def beeps_in(path, **settings):
    spec = ClipSpec(**{"frames": 0, "audio": "waveform"} | settings)
    return all_beep_seconds(ClipLoader(spec, "cpu")(path)["audio"])


def write_tracks(path, tracks):
    """Write (layout, bit rate, is default) tracks. Track n has its beep at n + 0.5 s."""
    with av.open(str(path), "w") as container:
        packets = []
        for at, (layout, bit_rate, is_default) in enumerate(tracks):
            codec = "ac3" if path.suffix == ".ts" else "aac"
            stream = container.add_stream(codec, rate=48_000, layout=layout, bit_rate=bit_rate)
            stream.metadata["language"] = ["eng", "fra", "deu"][at]
            stream.disposition = av.stream.Disposition.default.value if is_default else 0
            packets.append(audio_packets(stream, Audio(rate=48_000, layout=layout, beep=at + 0.5)))
        container.start_encoding()
        container.mux(sorted((p for track in packets for p in track), key=lambda p: p.dts))
    return path


@pytest.mark.parametrize(
    ("name", "tracks", "chosen"),
    [
        ("first.ts", [("stereo", 96_000, False), ("stereo", 384_000, False)], 0),
        ("more_channels.ts", [("mono", 192_000, False), ("stereo", 96_000, False)], 1),
        ("default.mkv", [("stereo", 192_000, False), ("mono", 64_000, True)], 1),
    ],
)
def test_the_default_track_is_the_ffmpeg_commands(name, tracks, chosen, tmp_path):
    path = write_tracks(tmp_path / name, tracks)
    assert beeps_in(path) == pytest.approx([chosen + 0.5], abs=0.03)
    for number in (0, 1):
        assert beeps_in(path, audio_stream=number) == pytest.approx([number + 0.5], abs=0.03)
    with pytest.raises(DecodeError, match="audio stream 2 was asked for, and it has 2"):
        beeps_in(path, audio_stream=2)

    listed = [line for line in describe(probe(path)).splitlines() if "audio_stream" in line]
    assert [line.split(", ")[-2:] for line in listed] == [
        ["eng", "audio_stream=0"],
        ["fra", "audio_stream=1"],
    ]
    assert ["*" in line for line in listed] == [chosen == 0, chosen == 1]


@pytest.mark.parametrize("length", [0, 0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000, 0x7FFF0000])
def test_a_placeholder_length_is_no_truncation(length, tmp_path):
    path = write(Clip("piped.wav", video=None, audio=Audio("pcm_s16le", end=2)), tmp_path)
    data = bytearray(path.read_bytes())
    at = data.index(b"data") + 4
    data[4:8] = min(length and length + 36, 0xFFFFFFFF).to_bytes(4, "little")
    data[at : at + 4] = length.to_bytes(4, "little")
    path.write_bytes(data)
    assert beeps_in(path) == pytest.approx([1.5], abs=0.002)


def id3v2(body):
    size = bytes(len(body) >> shift & 0x7F for shift in (21, 14, 7, 0))
    return b"ID3\x03\0\0" + size + body


@pytest.mark.parametrize(
    "between",
    [b"", b"TAG".ljust(128, b" "), id3v2(np.random.default_rng(0).bytes(50_000))],
    ids=["its own tag", "a closing tag", "cover art"],
)
def test_tags_between_joined_mp3_files_are_skipped(between, tmp_path):
    first, second = (
        write(Clip(name, video=None, audio=Audio("libmp3lame", end=2, beep=beep)), tmp_path)
        for name, beep in [("a.mp3", 1), ("b.mp3", 1.5)]
    )
    (path := tmp_path / "joined.mp3").write_bytes(
        first.read_bytes() + between + second.read_bytes()
    )
    assert beeps_in(path) == pytest.approx([1, 3.55], abs=0.06)


def test_channels_that_cancel_are_warned_of_once_if_a_mix_is_asked_for(make_clip, tmp_path, caplog):
    tone = 0.5 * np.sin(np.arange(48_000, dtype=np.float32) / 8)
    path = write_stereo(tmp_path / "antiphase.m4a", tone, -tone)

    assert beeps_in(path, audio={"kind": "waveform", "channels": "first"})
    assert beeps_in(make_clip(Clip("one_side.m4a", video=None, audio=Audio(beep_channel=1))))
    assert not caplog.messages
    loader = ClipLoader(ClipSpec(frames=0, audio={"kind": "waveform", "channels": "mix"}), "cpu")
    assert max(loader(path)["audio"].abs().max() for _ in range(2)) < 0.02
    (warning,) = caplog.messages
    assert "antiphase.m4a" in warning
    assert "channels: auto" in warning


@pytest.mark.parametrize(("preset", "seconds"), [("whisper", 30), ("ast", 10), ("vggish", None)])
def test_a_preset_that_cuts_off_much_audio_warns_once(preset, seconds, make_clip, caplog):
    video = Video(size=(64, 48), tick=Fraction(1), holds=(1,) * 45)
    path = make_clip(Clip("long.mp4", video=video, audio=Audio(rate=16_000, end=45)))
    loader = ClipLoader(ClipSpec(frames=2, size=32, audio=preset), "cpu")
    loader({"path": path, "end": 10.5})
    assert not caplog.messages
    loader(path)
    loader(path)
    expected = [f"split_seconds to {seconds}"] if seconds else []
    assert [
        text[text.index("split_seconds") :].split(",")[0] for text in caplog.messages
    ] == expected
