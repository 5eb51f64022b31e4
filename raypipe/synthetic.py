"""Small generated clips, for the demo and for checking that a machine can decode at all."""

import colorsys
import os
from typing import IO

import av
import numpy as np

_FPS = 25
_RATE_HZ = 44_100


def write_clip(
    file: str | os.PathLike[str] | IO[bytes],
    hue: float = 0.0,
    tone_hz: float = 440.0,
    seconds: float = 4.0,
    height: int = 360,
    width: int = 640,
) -> None:
    """An H.264 and AAC MP4 of a coloured disc that circles, over a rising tone."""
    with av.open(file, "w", format="mp4") as container:
        video = container.add_stream("libx264", _FPS, {"preset": "veryfast", "g": str(2 * _FPS)})
        video.height, video.width, video.pix_fmt = height, width, "yuv420p"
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
