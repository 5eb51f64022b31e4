"""Small generated clips, for the demo and for checking that a machine can decode at all."""

import colorsys
import io
import os
from typing import IO, Any

import av
import numpy as np

_FPS = 25
_RATE_HZ = 44_100
_OPTIONS = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=error"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0"},
    "libvpx": {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "1M"},
    "mpeg2video": {"qmax": "4"},
    "mpeg4": {"qmax": "4"},
    "libsvtav1": {"preset": "11"},
}


def clip_bytes(seconds: float, height: int, width: int, **options: Any) -> bytes:
    """Return what `write_clip` would write."""
    write_clip(file := io.BytesIO(), seconds=seconds, height=height, width=width, **options)
    return file.getvalue()


def write_clip(
    file: str | os.PathLike[str] | IO[bytes],
    hue: float = 0.0,
    tone_hz: float = 440.0,
    seconds: float = 4.0,
    height: int = 360,
    width: int = 640,
    codec: str = "libx264",
    pixel_format: str = "yuv420p",
) -> None:
    """Write an MP4 of a circling coloured disc, with a rising tone. VP8 goes into Matroska."""
    os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder prints a banner otherwise
    with av.open(file, "w", format="matroska" if codec == "libvpx" else "mp4") as container:
        video = container.add_stream(codec, _FPS, {"g": str(2 * _FPS), **_OPTIONS[codec]})
        assert isinstance(video, av.VideoStream)
        video.height, video.width, video.pix_fmt = height, width, pixel_format
        audio = container.add_stream("aac", _RATE_HZ, layout="mono")

        rows, columns = np.ogrid[:height, :width]
        backdrop = np.dstack([(40 + 60 * rows // height + 0 * columns).astype(np.uint8)] * 3)
        colour = [round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.8, 1)]
        for number in range(round(seconds * _FPS)):
            y, x = np.sin(number / 8), np.cos(number / 8)
            distance = np.hypot(rows - height * (2 + y) / 4, columns - width / 2 - height * x / 4)
            picture = backdrop.copy()
            picture[distance < height / 8] = colour
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture)))

        time = np.arange(round(seconds * _RATE_HZ)) / _RATE_HZ
        samples = 0.3 * np.sin(2 * np.pi * tone_hz * time * (1 + time / 8))
        sound = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "fltp", "mono")
        sound.sample_rate, sound.pts = _RATE_HZ, 0
        container.mux([*audio.encode(sound), *audio.encode(None), *video.encode(None)])
