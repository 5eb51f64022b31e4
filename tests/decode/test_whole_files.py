"""No part of a file is lost: neither what `cat` has joined to it, nor its leading pictures."""

import av
import numpy as np
import pytest

from raypipe import ClipLoader, ClipSpec, DecodeError, VideoReader
from raypipe.decode.demux import bitstream, joins
from tests.support.media import Clip, Video, decode_in_order, numbers_in, remux
from tests.support.media.joins import Part, cat

FRAGMENTED = {"movflags": "frag_keyframe+empty_moov+default_base_moof"}


@pytest.mark.parametrize(
    ("extension", "options"),
    [
        ("mp4", {}),
        ("mp4", {"movflags": "faststart"}),
        ("mp4", FRAGMENTED),
        ("mov", {}),
        ("flv", {}),
        ("flv", {"flvflags": "no_duration_filesize"}),
        ("asf", {}),
    ],
)
def test_joined_files_are_refused_with_the_place_of_the_join(extension, options, tmp_path):
    parts = [Part(first, 12, 1).write(tmp_path, extension, **options) for first in (0, 12)]
    with pytest.raises(DecodeError, match=f"begins at byte {parts[0].stat().st_size:,}") as caught:
        VideoReader(cat(tmp_path / f"joined.{extension}", parts), "cpu")
    assert caught.value.kind == "unsupported"

    (tmp_path / "junk").write_bytes(b"\0\0\0\x10ftypjunk" + bytes(40))
    padded = cat(tmp_path / f"padded.{extension}", [parts[0], tmp_path / "junk"])
    assert numbers_in(VideoReader(padded, "cpu")[:]) == list(range(12))


def write_noise(path, codec, options, rate_hz=16_000):
    """Write a second of sound, and return its samples as floats."""
    samples = np.random.default_rng(0).integers(-9000, 9000, (1, rate_hz), np.int16)
    frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
    frame.sample_rate = rate_hz
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, rate_hz, layout="mono")
        if codec == "tta":  # PyAV would choose 8 bits.
            stream.format = "s16"
        container.mux(stream.encode(frame) + stream.encode(None))
    return samples[0] / 32_768


@pytest.mark.parametrize(
    ("extension", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("wav", "pcm_s16le", {"rf64": "always"}),
        ("w64", "pcm_s16le", {}),
        ("flac", "flac", {}),
        ("aiff", "pcm_s16be", {}),
        ("aiff", "pcm_s16le", {}),
        ("caf", "pcm_s16le", {}),
        ("au", "pcm_s16be", {}),
        ("tta", "tta", {}),
        ("voc", "pcm_s16le", {}),
    ],
)
def test_joined_sound_files_are_refused(extension, codec, options, tmp_path):
    part = tmp_path / f"part.{extension}"
    samples = write_noise(part, codec, options)
    load = ClipLoader(ClipSpec(frames=0, audio="waveform"), "cpu")
    assert np.array_equal(load(part)["audio"], samples)
    with pytest.raises(DecodeError, match=f"begins at byte {part.stat().st_size:,}") as caught:
        load(cat(tmp_path / f"joined.{extension}", [part, part]))
    assert caught.value.kind == "unsupported"


@pytest.mark.parametrize("past_the_join", [-3, 0, 3])
def test_a_join_is_found_at_the_edge_of_a_searched_block(past_the_join, tmp_path, monkeypatch):
    part = tmp_path / "part.flac"
    write_noise(part, "flac", {})
    size_bytes = part.stat().st_size
    monkeypatch.setattr(joins, "_SEARCHED_BYTES", size_bytes + past_the_join)
    with pytest.raises(DecodeError, match=f"FLAC files joined .* at byte {size_bytes:,}"):
        ClipLoader(ClipSpec(frames=0), "cpu")(cat(tmp_path / "joined.flac", [part, part]))


def test_joined_aac_streams_are_refused_only_if_their_rates_differ(tmp_path):
    low = tmp_path / "low.aac"
    high = tmp_path / "high.aac"
    write_noise(low, "aac", {"write_id3v2": "1"})
    write_noise(high, "aac", {}, rate_hz=32_000)
    load = ClipLoader(ClipSpec(frames=0, audio="waveform"), "cpu")
    assert len(load(cat(tmp_path / "same.aac", [low, low]))["audio"]) == 2 * len(load(low)["audio"])
    with pytest.raises(DecodeError, match=f"AAC files joined .* at byte {low.stat().st_size:,}"):
        load(cat(tmp_path / "mixed.aac", [low, high]))


def test_fragments_that_only_repeat_their_header_are_read_whole(tmp_path):
    data = Part(0, 30, 1).write(tmp_path, "mp4", **FRAGMENTED).read_bytes()
    header = data[: data.index(b"moof") - 4]
    last = data.rindex(b"moof", 0, data.rindex(b"moof")) - 4
    repeated = data[:last] + header + data[last : data.rindex(b"mfra") - 4]
    assert numbers_in(VideoReader(repeated, "cpu")[:]) == list(range(30))


def assert_equal_to_a_plain_decode(path):
    expected = decode_in_order(path)
    with VideoReader(path, "cpu") as reader:
        assert reader.key_frames[0] > 0
        for number in (len(expected) - 1, 1, reader.key_frames[1] - 1, 0):
            assert np.array_equal(reader[number], expected[number])
        assert np.array_equal(reader[:], expected)


def test_leading_pictures_of_a_codec_that_is_not_parsed(make_clip, tmp_path, monkeypatch):
    monkeypatch.delitem(bitstream._READERS, "hevc")
    video = Video("libx265", gop=12, b_frames=3, params="radl=2:min-keyint=12")
    source = make_clip(Clip("radl.mp4", video=video, audio=None))
    with av.open(source) as container:
        second_key = [each.dts for each in container.demux() if each.is_keyframe][1]
    cut = remux(source, tmp_path / "cut.mkv", lambda each: each if each.dts >= second_key else None)
    assert_equal_to_a_plain_decode(cut)


def test_leading_pictures_of_vvc(shared):
    assert_equal_to_a_plain_decode(shared / "media" / "field" / "sample_vvc.mp4")
