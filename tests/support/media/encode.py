"""Writes test clips from recipes, with PyAV alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from tests.support.media.pattern import BEEP_HZ, BEEP_SECONDS, PALETTE, draw

# Red and blue luma weights, and FFmpeg's code for the matrix.
MATRICES = {"bt601": (0.299, 0.114, 6), "bt709": (0.2126, 0.0722, 1), "bt2020": (0.2627, 0.0593, 9)}
ENCODER_OPTIONS = {
    "libx264": {"preset": "veryfast", "crf": "20"},
    "libx265": {"preset": "ultrafast", "crf": "20"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "20", "b": "0"},
    "libsvtav1": {"preset": "11", "crf": "25", "svtav1-params": "lp=1"},
    "libvpx": {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "2M"},
}


@dataclass(frozen=True)
class Video:
    """Recipe for a video stream. Sizes are the stored ones, before rotation or stretching."""

    codec: str = "libx264"
    size: tuple[int, int] = (320, 240)
    tick: Fraction = Fraction(1, 25)
    holds: tuple[int, ...] = (1,) * 75  # how many ticks each frame stays on screen
    start: Fraction = Fraction(0)
    first_number: int = 0  # what the first frame shows
    gop: int = 25
    b_frames: int = 0
    open_gop: bool = False
    pix_fmt: str = "yuv420p"
    matrix: str = "bt601"
    full_range: bool = False
    pixel_aspect: Fraction = Fraction(1)
    clockwise: int = 0  # degrees a player must turn the stored picture
    mirrored: bool = False  # and then flip it, left to right
    tagged: bool = True
    params: str = ""  # more x264 or x265 parameters
    options: tuple[tuple[str, str], ...] = ()  # more FFmpeg options
    resize: tuple[int, tuple[int, int]] | None = None  # from this frame on, this size

    @property
    def edges(self) -> list[Fraction]:
        """When each frame appears, followed by when the last one ends."""
        return [ticks * self.tick for ticks in accumulate(self.holds, initial=0)]

    @property
    def display_matrix(self) -> list[int]:
        cos, sin = {0: (1, 0), 90: (0, 1), 180: (-1, 0), 270: (0, -1)}[self.clockwise]
        flip = -1 if self.mirrored else 1
        return [n << 16 for n in (cos * flip, sin, 0, -sin * flip, cos, 0, 0, 0, 1 << 14)]

    def displayed(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = round(size[0] * self.pixel_aspect), size[1]
        return (height, width) if self.clockwise % 180 else (width, height)


@dataclass(frozen=True)
class Audio:
    """Recipe for an audio stream. All times are on the container's clock."""

    codec: str = "aac"
    rate: int = 44100
    layout: str = "stereo"
    start: float = 0.0
    end: float = 3.0
    beep: float = 1.5
    beep_channel: int | None = None  # None: every channel
    gap: tuple[float, float] | None = None  # packets in this span are left out


@dataclass(frozen=True)
class Clip:
    name: str
    note: str = ""
    video: Video | None = Video()
    audio: Audio | None = Audio()
    muxer_options: dict[str, str] = field(default_factory=dict)
    title: str | None = None


@functools.cache
def yuv_palette(video: Video) -> NDArray[Any]:
    """Convert PALETTE by the textbook formula, so that no library's conversion is trusted."""
    red_weight, blue_weight, _ = MATRICES[video.matrix]
    red, green, blue = np.array(PALETTE).T / 255
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    chroma = np.stack([(blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)])
    floor, luma_span, chroma_span = (0, 255, 255) if video.full_range else (16, 219, 224)
    levels = np.vstack([floor + luma_span * luma, 128 + chroma_span * chroma])
    if video.pix_fmt.endswith("le"):
        return np.asarray(np.round(levels * 2 ** (int(video.pix_fmt[-4:-2]) - 8)), "<u2")
    return np.asarray(np.round(levels), np.uint8)


def make_frame(video: Video, number: int, size: tuple[int, int]) -> av.VideoFrame:
    upright = size[::-1] if video.clockwise % 180 else size
    shown = draw((video.first_number + number) % 256, *upright)
    stored = np.rot90(shown[:, ::-1] if video.mirrored else shown, video.clockwise // 90)
    frame = av.VideoFrame(*size, video.pix_fmt)
    for plane, levels in zip(frame.planes, yuv_palette(video), strict=True):
        across, down = 1 + (plane.width < frame.width), 1 + (plane.height < frame.height)
        padded = np.zeros((plane.height, plane.line_size // levels.itemsize), levels.dtype)
        padded[:, : plane.width] = levels.take(stored[::down, ::across])
        plane.update(padded.tobytes())
    return frame


def configure(encoder: av.VideoCodecContext, video: Video, size: tuple[int, int]) -> None:
    encoder.width, encoder.height = size
    encoder.pix_fmt = video.pix_fmt
    encoder.time_base = video.tick
    encoder.gop_size = video.gop
    encoder.max_b_frames = video.b_frames
    encoder.thread_count = 1
    encoder.sample_aspect_ratio = video.pixel_aspect
    if video.tagged:
        encoder.color_range = 2 if video.full_range else 1
        encoder.colorspace = MATRICES[video.matrix][2]
    options = ENCODER_OPTIONS.get(video.codec, {"qmin": "2", "qmax": "3"}) | dict(video.options)
    fixed_gop = f"scenecut=0:b-adapt=0:bframes={video.b_frames}:open-gop={video.open_gop:d}"
    fixed_gop += f":{video.params}" if video.params else ""
    if video.codec == "libx264":
        options["x264-params"] = fixed_gop + (":repeat-headers=1" if video.resize else "")
    elif video.codec == "libx265":
        options["x265-params"] = f"{fixed_gop}:pools=none:frame-threads=1:log-level=error"
    encoder.options = options


def video_packets(stream: av.VideoStream, video: Video) -> Iterator[av.Packet[Any]]:
    encoder, size = stream.codec_context, video.size
    stamps = [int((video.start + edge) / video.tick) for edge in video.edges[:-1]]
    packets: list[av.Packet[Any]] = []
    for number, stamp in enumerate(stamps):
        if video.resize and number == video.resize[0]:
            packets += encoder.encode(None)
            encoder, size = av.Codec(video.codec, "w").create("video"), video.resize[1]
            configure(encoder, video, size)
        frame = make_frame(video, number, size)
        frame.pts, frame.time_base = stamp, video.tick
        packets += encoder.encode(frame)
    packets += encoder.encode(None)

    late = max(packet.dts - packet.pts for packet in packets)  # x265's, with temporal layers
    for packet in packets:
        packet.dts -= max(late, 0)
    holds = dict(zip(stamps, video.holds, strict=True))
    for packet in packets:
        assert packet.pts is not None
        packet.stream, packet.time_base, packet.duration = stream, video.tick, holds[packet.pts]
        yield packet


def audio_packets(stream: av.AudioStream, audio: Audio) -> Iterator[av.Packet[Any]]:
    first = round(audio.start * audio.rate)
    since_beep = np.arange(first, round(audio.end * audio.rate)) / audio.rate - audio.beep
    sounding = (since_beep >= 0) & (since_beep < BEEP_SECONDS)
    samples = np.zeros((len(stream.layout.channels), since_beep.size), np.float32)
    channels = slice(None) if audio.beep_channel is None else audio.beep_channel
    samples[channels] = 0.5 * np.sin(2 * np.pi * BEEP_HZ * since_beep) * sounding

    packets: list[av.Packet[Any]] = []
    for offset in range(0, since_beep.size, 1024):
        block = np.ascontiguousarray(samples[:, offset : offset + 1024])
        frame = av.AudioFrame.from_ndarray(block, format="fltp", layout=audio.layout)
        frame.sample_rate, frame.time_base = audio.rate, Fraction(1, audio.rate)
        frame.pts = first + offset
        packets += stream.encode(frame)
    for packet in [*packets, *stream.encode(None)]:
        assert packet.pts is not None
        if not (audio.gap and audio.gap[0] <= packet.pts / audio.rate < audio.gap[1]):
            yield packet


def write(clip: Clip, folder: Path) -> Path:
    os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder prints a banner otherwise
    path = folder / clip.name
    with av.open(str(path), "w", container_options=clip.muxer_options) as container:
        if clip.title:
            container.metadata["title"] = clip.title
        sources: list[Iterator[av.Packet[Any]]] = []
        if video := clip.video:
            pictures = container.add_stream(video.codec, rate=1 / (video.tick * video.holds[0]))
            assert isinstance(pictures, av.VideoStream)
            configure(pictures.codec_context, video, video.size)
            if video.clockwise or video.mirrored:
                pictures.set_display_matrix(video.display_matrix)
            sources.append(video_packets(pictures, video))
        if audio := clip.audio:
            sound = container.add_stream(audio.codec, rate=audio.rate, layout=audio.layout)
            assert isinstance(sound, av.AudioStream)
            sources.append(audio_packets(sound, audio))
        # Under root, the AV1 encoder gives real-time priority to the thread that opens it.
        with ThreadPoolExecutor(1) as own_thread:
            own_thread.submit(container.start_encoding).result()
        packets = [packet for source in sources for packet in source]
        container.mux(sorted(packets, key=lambda each: each.dts * each.time_base))
    return path


def remux(source, target, edit=lambda packet: packet, options=None, also=None):
    """Copy the streams. `edit` changes or drops each packet, and `also` adds to the new file."""
    with av.open(str(source)) as old, av.open(str(target), "w", container_options=options) as new:
        streams = [new.add_stream_from_template(stream, opaque=True) for stream in old.streams]
        extra = also(new) if also else []
        for packet in old.demux():
            if packet.size and edit(packet) is not None:
                packet.stream = streams[packet.stream_index]
                new.mux(packet)
        new.mux(extra)
    return target


def decode_in_order(path):
    """Every frame as a plain PyAV loop gives it: uint8 (T, H, W, 3)."""
    with av.open(str(path), metadata_errors="ignore") as container:
        frames = container.decode(container.streams.best("video"))
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


def write_stereo(path, left, right, rate=48_000):
    """Write two channels of floats, as PCM in a .wav file and otherwise as AAC."""
    with av.open(str(path), "w") as container:
        codec = "pcm_s16le" if path.suffix == ".wav" else "aac"
        stream = container.add_stream(codec, rate=rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.array([left, right], np.float32), "fltp", "stereo")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
