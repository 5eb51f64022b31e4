"""Small generated clips, for the demo and for checking that a machine can decode at all."""

import colorsys
import io
import os
from concurrent.futures import ThreadPoolExecutor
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
    """Write a generated video, for trying raypipe without a dataset.

    It shows a coloured disc that circles over a grey backdrop, at 25 frames a second. Its audio is
    a rising tone, as mono AAC at 44.1 kHz. The container is MP4, or Matroska for VP8, whatever the
    file is called.

    Args:
        file: A path in a folder that exists, or a binary file object. A file is overwritten.
        hue: The disc's colour from 0 to 1, where 0 is red, 1/3 is green and 2/3 is blue.
        tone_hz: The pitch at which the tone starts.
        seconds: The video's length, which must be enough for one frame.
        height: The frames' height in pixels. H.264 and HEVC need an even number.
        width: Their width, which those codecs also need to be even.
        codec: FFmpeg's name for the encoder: "libx264", "libx265", "libvpx" (VP8), "libvpx-vp9",
            "libsvtav1", "mpeg2video" or "mpeg4".
        pixel_format: FFmpeg's name for a pixel format that the encoder takes.

    Raises:
        KeyError: `codec` is none of those names.
        av.FFmpegError: The file cannot be written, or the encoder refuses the size or the format.

    Example:
        ```python
        from raypipe.synthetic import write_clip

        write_clip("green.mp4", hue=1 / 3, seconds=1, height=144, width=256)
        ```
    """
    os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder prints a banner otherwise
    with av.open(file, "w", format="matroska" if codec == "libvpx" else "mp4") as container:
        video = container.add_stream(codec, _FPS, {"g": str(2 * _FPS), **_OPTIONS[codec]})
        assert isinstance(video, av.VideoStream)
        video.height, video.width, video.pix_fmt = height, width, pixel_format
        audio = container.add_stream("aac", _RATE_HZ, layout="mono")
        # Under root, the AV1 encoder gives real-time priority to the thread that opens it. The
        # caller, and every process that it starts, would then starve the rest of the machine.
        with ThreadPoolExecutor(1) as own_thread:
            own_thread.submit(container.start_encoding).result()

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
