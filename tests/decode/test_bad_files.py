"""A file that is cut, damaged or not a video gets the right error, never other frames."""

import os
import random

import av
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, DecodeError, VideoReader, limits
from tests.support.media import Audio, Clip, Video, numbers_in, remux

B = Video(b_frames=3)
OPUS = Audio("libopus", 48000)
CUTTABLE = [
    Clip("a.mp4", video=B, muxer_options={"movflags": "faststart"}),
    Clip("fragments.mp4", video=B, muxer_options={"movflags": "frag_keyframe+empty_moov"}),
    Clip("dash.mp4", video=B, audio=None, muxer_options={"movflags": "dash+global_sidx"}),
    Clip("a.mkv", video=B),
    Clip("a.webm", video=Video("libvpx-vp9"), audio=OPUS),
    Clip("live.webm", video=Video("libvpx-vp9"), audio=OPUS, muxer_options={"live": "1"}),
    Clip("a.avi", video=Video("mpeg4"), audio=None),
    Clip("a.flv", video=B),
    Clip("a.ts", video=B),
    Clip("a.m2ts", video=B, audio=None),
    Clip("a.mpg", video=Video("mpeg2video", b_frames=2), audio=None),
    Clip("a.wmv", video=Video("wmv2"), audio=None),
]


def kind_of(source, spec=None):
    with pytest.raises(DecodeError) as caught:
        ClipLoader(spec, "cpu")(source)
    assert str(source).replace("\0", r"\x00") in str(caught.value)
    return caught.value.kind


@pytest.mark.parametrize("clip", CUTTABLE, ids=lambda clip: clip.name)
@pytest.mark.parametrize("share", [0.55, 0.8])
def test_cut_file_is_truncated_unless_kept(clip, share, make_clip, tmp_path, decoder):
    data = make_clip(clip).read_bytes()
    path = tmp_path / clip.name
    path.write_bytes(data[: int(len(data) * share) | 1])
    assert kind_of(path) == "truncated"

    reader = VideoReader(path, decoder, keep_truncated=True)
    assert reader.truncated
    assert 10 < len(reader) < 75
    assert numbers_in(reader[:]) == [round(seconds * 25) for seconds in reader.timestamps]
    spec = ClipSpec(keep_truncated=True)
    assert ClipLoader(spec, decoder)(path)["truncated"]
    assert not ClipLoader(spec, decoder)(make_clip(clip))["truncated"]


@pytest.mark.parametrize("name", ["a.mp4", "dash.mp4", "a.mkv", "a.avi", "a.flv"])
def test_cut_between_packets_is_still_truncated(name, make_clip, tmp_path):
    whole = make_clip(next(clip for clip in CUTTABLE if clip.name == name))
    with av.open(whole) as container:
        offset = list(container.demux(video=0))[50].pos
    if name == "dash.mp4":
        offset = whole.read_bytes().rindex(b"moof") - 4
    (tmp_path / name).write_bytes(whole.read_bytes()[:offset])
    assert kind_of(tmp_path / name) == "truncated"


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.avi", "a.flv"])
def test_download_that_left_zeros_is_an_error(name, make_clip, tmp_path):
    data = make_clip(next(clip for clip in CUTTABLE if clip.name == name)).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) * 6 // 10].ljust(len(data), b"\0"))
    assert kind_of(tmp_path / name) == ("unreadable" if name == "a.mp4" else "truncated")


@pytest.mark.parametrize("clip", CUTTABLE, ids=lambda clip: clip.name)
@pytest.mark.parametrize("junk", [b"\0" * 100, b"some trailing text from a downloader\n"])
def test_junk_after_the_end_is_not_truncation(clip, junk, make_clip):
    assert len(VideoReader(make_clip(clip).read_bytes() + junk, "cpu")) == 75


@pytest.mark.parametrize(
    ("name", "audio"), [("a.wav", "pcm_s16le"), ("a.ogg", "libopus"), ("a.mka", "flac")]
)
def test_cut_sound_file_is_truncated(name, audio, make_clip, tmp_path):
    whole = make_clip(Clip(name, video=None, audio=Audio(audio, 48000)))
    spec = ClipSpec(frames=0)
    assert ClipLoader(spec)(whole)["has_audio"]
    (tmp_path / name).write_bytes(whole.read_bytes()[: whole.stat().st_size * 9 // 10])
    assert kind_of(tmp_path / name, spec) == "truncated"


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4", "mpeg2video", "libvpx-vp9"])
def test_damage_fails_the_frames_that_depend_on_it_and_no_others(codec, make_clip, tmp_path):
    def spoil(packet):
        if packet.pts * packet.time_base == 1:
            packet.update(
                bytes(packet)[: 7 if codec == "libx265" else 12].ljust(packet.size, b"\xff")
            )
        return packet

    whole = make_clip(Clip("whole.mkv", video=Video(codec), audio=None))
    reader = VideoReader(remux(whole, tmp_path / "spoilt.mkv", spoil), "cpu")
    assert numbers_in(reader.get_batch([3, 24, 50, 74])) == [3, 24, 50, 74]
    for number in (25, 26, 49):
        with pytest.raises(DecodeError) as caught:
            reader[number]
        assert caught.value.kind == "unreadable"


def test_lost_transport_packets_are_noticed(make_clip, decoder):
    data = make_clip(Clip("a.ts", video=Video("mpeg2video"), audio=None)).read_bytes()
    at = len(data) // 188 * 4 // 10 * 188
    with pytest.raises(DecodeError, match="damaged"):
        VideoReader(data[:at] + data[at + 188 :], decoder)[:]


def test_joined_transport_streams_play_on(make_clip, decoder):
    reader = VideoReader(make_clip(Clip("a.ts", video=B)).read_bytes() * 2, decoder)
    assert numbers_in(reader.get_batch([74, 75, 149, 30])) == [74, 0, 74, 30]
    assert reader.timestamps == pytest.approx([number / 25 for number in range(150)])


def test_what_is_not_a_video(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "notes.txt").write_text("a line of text\n" * 500)
    (tmp_path / "noise.mp4").write_bytes(random.Random(0).randbytes(50_000))
    for name in ("pipe.mp4", "notes.txt", "noise.mp4", ""):
        assert kind_of(tmp_path / name) == "unreadable"
    for name in ("gone.mp4", "notes.txt/a.mp4", "x" * 300, "nul\0.mp4"):
        assert kind_of(tmp_path / name) == "missing"


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8", "list.ffconcat"])
@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}/other.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(name, script, make_clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(make_clip(Clip("a.ts", video=B)).read_bytes())
    (tmp_path / name).write_text(script.format(tmp_path))
    assert kind_of(tmp_path / name) == "unreadable"


@pytest.mark.parametrize("name", ["concat:a.mp4", "50%d off.mp4", "caf\xe9 [1]?.mp4", "-a.MP4"])
def test_a_name_is_only_a_name(name, awkward, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes((awkward / "plain.mp4").read_bytes())
    assert len(VideoReader(name, "cpu")) == 75


def test_limits(make_clip, awkward, monkeypatch):
    plain = awkward / "plain.mp4"
    assert kind_of(plain, ClipSpec(fps=1e9)) == "too-large"
    assert kind_of(plain, ClipSpec(frames=20_000)) == "too-large"
    assert kind_of(plain, ClipSpec(frames=1, size=16_000)) == "too-large"
    distant = Audio(start=40_000, end=40_001)
    path = make_clip(Clip("far.mkv", audio=distant))
    assert kind_of(path, ClipSpec(audio="waveform")) == "too-large"
    monkeypatch.setattr(limits, "MAX_FRAME_PIXELS", 320 * 240 - 1)
    assert kind_of(plain, ClipSpec(size=32)) == "too-large"


@pytest.mark.parametrize("clip", CUTTABLE, ids=lambda clip: clip.name)
def test_random_damage_raises_nothing_but_decode_errors(clip, make_clip, tmp_path):
    data, draw = make_clip(clip).read_bytes(), random.Random(clip.name)
    loader = ClipLoader(ClipSpec(frames=4, size=32, keep_truncated=True), "cpu")
    for _ in range(int(os.getenv("RAYPIPE_FUZZ_ROUNDS", "15"))):
        spoilt = bytearray(data)
        for _ in range(draw.choice([1, 5, 40])):
            spoilt[draw.randrange(draw.choice([1500, len(data)]))] = draw.randrange(256)
        (tmp_path / clip.name).write_bytes(spoilt)
        (result,) = loader.map([tmp_path / clip.name])
        if not isinstance(result, DecodeError):
            assert result["video"].shape == (4, 3, 32, 32)
            assert torch.isfinite(result["audio"]).all()
