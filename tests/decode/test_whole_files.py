"""No part of a file is lost: neither what `cat` has joined to it, nor its leading pictures."""

import av
import numpy as np
import pytest

from raypipe import ClipLoader, ClipSpec, DecodeError, VideoReader
from raypipe.decode.demux import bitstream
from tests.support.media import Audio, Clip, Video, decode_in_order, numbers_in, remux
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


def test_joined_wav_files_are_refused(make_clip, tmp_path):
    part = make_clip(Clip("a.wav", video=None, audio=Audio("pcm_s16le")))
    with pytest.raises(DecodeError, match="WAV files joined end to end"):
        ClipLoader(ClipSpec(frames=0), "cpu")(cat(tmp_path / "joined.wav", [part, part]))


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
