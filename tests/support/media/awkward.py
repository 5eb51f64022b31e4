"""44 ordinary but awkward files, and what a player shows for each.

The truth is computed from the recipes, never by decoding. Time 0 is the first frame shown.
"""

import struct
import tempfile
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from tests.support.media.encode import Audio, Clip, Video, remux, write
from tests.support.media.pattern import COVER_NUMBER, PALETTE, draw

Truth = dict[str, Any]


def blank_truth(note: str, error: str | None = None) -> Truth:
    return {
        "note": note,
        "outcome": "error" if error else "ok",
        "error": error,
        "frame_numbers": [],
        "frame_times": [],
        "duration": None,
        "width": None,
        "height": None,
        "beep_time": None,
    }


def truth_of(clip: Clip, first_shown: int = 0) -> Truth:
    """Describe the clip as played from frame `first_shown` on."""
    video, audio = clip.video, clip.audio
    truth = blank_truth(clip.note, None if video else "no-video")
    origin = Fraction(0)
    if video:
        edges = video.edges[first_shown:]
        origin = video.start + edges[0]
        *times, duration = (round(float(edge - edges[0]), 6) for edge in edges)
        numbers = list(range(first_shown, len(video.holds)))
        width, height = video.displayed(video.size)
        truth.update(
            frame_numbers=numbers, frame_times=times, duration=duration, width=width, height=height
        )
        if video.resize:
            width, height = video.displayed(video.resize[1])
            truth["size_change"] = {
                "frame_number": video.resize[0],
                "width": width,
                "height": height,
            }
    if audio:
        truth["beep_time"] = round(audio.beep - float(origin), 6)
    else:
        truth["outcome"] = "ok-without-audio"
    return truth


def direct_clips() -> list[Clip]:
    """Clips that come straight out of an encoder and a muxer."""
    opus = Audio("libopus", 48000)
    pcm = Audio("pcm_s16le", 16000, "mono")  # AVI cannot declare an audio encoder's delay
    vp9 = Video("libvpx-vp9")
    reordered = Video(b_frames=3)
    return [
        Clip("plain.mp4", "H.264 without B-frames, 25 fps, stereo AAC"),
        Clip(
            "b_frames.mp4",
            "B-frames at 29.97 fps",
            Video(tick=Fraction(1001, 30000), holds=(1,) * 90, b_frames=3),
        ),
        Clip(
            "open_gop.mp4",
            "frames that depend on the previous GOP",
            Video(b_frames=3, gop=12, open_gop=True),
        ),
        Clip(
            "vfr.mp4",
            "25 fps, then 5 fps, then 50 fps",
            Video(tick=Fraction(1, 50), holds=(2,) * 20 + (10,) * 8 + (1,) * 30),
        ),
        Clip(
            "start_5s.mp4",
            "both streams start at 5 s",
            Video(start=Fraction(5)),
            Audio(start=5, end=8, beep=6.5),
        ),
        Clip("audio_late.mp4", "audio starts 0.5 s after video", audio=Audio(start=0.5)),
        Clip(
            "audio_early.mp4",
            "audio starts 0.6 s before video",
            Video(start=Fraction(3, 5)),
            Audio(end=3.6),
        ),
        Clip(
            "audio_gap.mkv",
            "0.4 s of audio packets missing before the beep",
            audio=Audio(gap=(0.5, 0.9)),
        ),
        Clip(
            "no_count.mkv",
            "no frame count, and audio outlasts video by 1 s",
            reordered,
            Audio(end=4),
        ),
        Clip(
            "no_duration.webm",
            "live recording: no count, duration or index",
            vp9,
            opus,
            {"live": "1"},
        ),
        Clip("mpeg4.avi", "MPEG-4 part 2 in AVI", Video("mpeg4"), pcm),
        Clip(
            "b_frames.avi", "H.264 B-frames in AVI, which stores no display times", reordered, None
        ),
        Clip(
            "dropped_frames.avi",
            "empty frame slots: the header counts 75, there are 60 pictures",
            Video("mpeg4", holds=(1, 1, 1, 2) * 14 + (1, 2, 1, 1)),
            pcm,
        ),
        Clip(
            "broadcast.ts",
            "MPEG-TS starting at 1.4 s",
            replace(reordered, start=Fraction(7, 5)),
            Audio(rate=48000, start=1.4, end=4.4, beep=2.9),
        ),
        Clip(
            "fragmented.mp4",
            "fragmented MP4",
            reordered,
            muxer_options={"movflags": "frag_keyframe+empty_moov"},
        ),
        *(
            Clip(f"rotate_{d}.mp4", f"shown turned {d} degrees clockwise", Video(clockwise=d))
            for d in (90, 180, 270)
        ),
        Clip(
            "anamorphic.mp4",
            "stored 240x240, 4:3 pixels",
            Video(size=(240, 240), pixel_aspect=Fraction(4, 3)),
        ),
        Clip("odd_size.webm", "4:2:0 at 321x241", replace(vp9, size=(321, 241)), opus),
        Clip("ten_bit.mp4", "HEVC Main 10", Video("libx265", pix_fmt="yuv420p10le")),
        Clip("chroma_444.mp4", "H.264 4:4:4", Video(pix_fmt="yuv444p")),
        Clip("full_range.mp4", "full-range BT.601", Video(full_range=True)),
        Clip("bt709.mp4", "BT.709 at a small size", Video(matrix="bt709")),
        Clip("bt601_hd.mp4", "BT.601 at 720p", Video(size=(1280, 720), holds=(5,) * 15)),
        Clip("size_change.mp4", "320x240, then 480x360", Video(resize=(38, (480, 360)))),
        Clip(
            "hevc.mp4",
            "HEVC with B-frames and open GOPs",
            Video("libx265", b_frames=3, gop=12, open_gop=True),
        ),
        Clip("vp9.webm", "VP9 and Opus", vp9, opus),
        Clip("av1.mp4", "AV1", Video("libsvtav1")),
        Clip("one_frame.mp4", "one frame, 3 s of audio", Video(holds=(1,))),
        Clip("no_audio.mp4", "no audio stream", audio=None),
        Clip("audio_only.mp4", "no video stream", None),
        Clip(
            "surround.mp4",
            "5.1, beep in the centre channel only",
            audio=Audio("aac", 48000, "5.1", beep_channel=2),
        ),
        Clip("mono_8k.mp4", "8 kHz mono", audio=Audio(rate=8000, layout="mono")),
    ]


def stream_copy_cut(out: Path, scratch: Path) -> dict[str, Truth]:
    """Cut between keyframes without re-encoding, as dataset download scripts do."""
    clip = Clip(
        "cut_copy.mp4",
        "-ss -c copy: the header counts 115 frames, an edit list hides the first 40",
        Video(holds=(1,) * 115, gop=60, b_frames=3),
        Audio(end=4.6, beep=3.1),
    )

    def move_back(packet):
        ticks = round(Fraction(8, 5) / packet.time_base)
        packet.pts, packet.dts = packet.pts - ticks, packet.dts - ticks
        return packet

    remux(write(clip, scratch), out / clip.name, move_back)
    return {clip.name: truth_of(clip, first_shown=40)}


def cover_art(out: Path, scratch: Path) -> dict[str, Truth]:
    def add_cover(container):
        stream = container.add_stream("mjpeg", width=640, height=480, pix_fmt="yuvj444p")
        stream.disposition = av.stream.Disposition.attached_pic
        picture = np.array(PALETTE, np.uint8)[draw(COVER_NUMBER, 640, 480)]
        return [*stream.encode(av.VideoFrame.from_ndarray(picture)), *stream.encode(None)]

    clips = [
        Clip("cover_art.mp4", "a video plus a larger cover picture"),
        Clip("cover_art_only.mp4", "audio plus a cover picture, which is not a video", None),
    ]
    for clip in clips:
        remux(write(clip, scratch), out / clip.name, also=add_cover)
    return {clip.name: truth_of(clip) for clip in clips}


def untidy_headers(out: Path) -> dict[str, Truth]:
    count = Clip(
        "wrong_count.avi", "the header counts 100 frames, there are 75", Video("mpeg4"), None
    )
    path = write(count, out)
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, 100)
    struct.pack_into("<I", data, data.index(b"strh") + 40, 100)
    path.write_bytes(data)

    title = Clip(
        "latin1_title.avi", "the title tag is not UTF-8", Video("mpeg4"), None, title="cafe clip"
    )
    path = write(title, out)
    path.write_bytes(path.read_bytes().replace(b"cafe clip", "caf\xe9 clip".encode("latin-1")))
    return {clip.name: truth_of(clip) for clip in (count, title)}


def truncated(out: Path, name: str, note: str, extra_bytes: int) -> dict[str, Truth]:
    """Keep the header and 45 whole frames. The truth lists those frames as well as the error."""
    kept = 45
    clip = Clip(name, note, muxer_options={"movflags": "faststart"})
    path = write(clip, out)
    with av.open(str(path)) as container:
        cut_at = list(container.demux(video=0))[kept].pos
    assert cut_at is not None
    path.write_bytes(path.read_bytes()[: cut_at + extra_bytes])
    truth = truth_of(clip)
    numbers, times = truth["frame_numbers"], truth["frame_times"]
    truth.update(outcome="error", error="truncated")
    truth.update(frame_numbers=numbers[:kept], frame_times=times[:kept], duration=times[kept])
    return {name: truth}


def failed_downloads(out: Path) -> dict[str, Truth]:
    headless = Clip("truncated_no_header.mp4", "cut off before the header at the end of the file")
    path = write(headless, out)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (out / "empty.mp4").write_bytes(b"")
    (out / "web_page.mp4").write_text(
        "<!DOCTYPE html>\n<html><body><p>This video is gone.</p></body></html>\n"
    )
    return {
        **truncated(out, "truncated.mp4", "the data stops inside a frame", 10),
        **truncated(
            out,
            "truncated_cleanly.mp4",
            "the data stops between frames, so no decoder complains",
            0,
        ),
        headless.name: blank_truth(headless.note, "unreadable"),
        "empty.mp4": blank_truth("zero bytes", "empty"),
        "web_page.mp4": blank_truth("an HTML error page", "unreadable"),
    }


NAMES = [
    *(clip.name for clip in direct_clips()),
    *("cut_copy.mp4", "cover_art.mp4", "cover_art_only.mp4", "wrong_count.avi", "latin1_title.avi"),
    *("truncated.mp4", "truncated_cleanly.mp4", "truncated_no_header.mp4"),
    *("empty.mp4", "web_page.mp4"),
]


def make_all(out: Path) -> dict[str, Truth]:
    """Write every file into `out`, and return each one's truth."""
    files = {write(clip, out).name: truth_of(clip) for clip in direct_clips()}
    with tempfile.TemporaryDirectory() as scratch:
        files |= stream_copy_cut(out, Path(scratch)) | cover_art(out, Path(scratch))
    files |= untidy_headers(out) | failed_downloads(out)
    assert sorted(files) == sorted(NAMES)
    return files
