"""Clips of a textured scene that pans at a known speed."""

import av
import numpy as np
import pytest

from tests.support.media.encode import Video, configure


def texture(seed, height, width):
    gaussian_filter = pytest.importorskip("scipy.ndimage").gaussian_filter  # gpu-check lacks it.
    draw = np.random.default_rng(seed)
    layers = [s * gaussian_filter(draw.normal(size=(height, width, 3)), (s, s, 0)) for s in (2, 5)]
    return (128 + 110 * sum(layers)).clip(0, 255).astype(np.uint8)


def write_pan(path, velocity=(3, -2), frames=30, video=None, occluder=None):
    """The stored picture's content moves by `velocity`, (dx, dy) pixels, in each frame.

    `occluder` is a function from the frame's number to the (top, left) of a 64-pixel square.
    """
    video = video or Video(size=(320, 240))
    (width, height), (dx, dy) = video.size, velocity
    reach = frames * max(abs(dx), abs(dy))
    scene, square = texture(0, height + 2 * reach, width + 2 * reach), 255 - texture(1, 64, 64) // 3
    with av.open(str(path), "w") as container:
        stream = container.add_stream(video.codec, rate=25)
        configure(stream.codec_context, video, video.size)
        if video.clockwise or video.mirrored:
            stream.set_display_matrix(video.display_matrix)
        for number in range(frames):
            top, left = reach - dy * number, reach - dx * number
            picture = scene[top : top + height, left : left + width].copy()
            if occluder:
                top, left = occluder(number)
                picture[top : top + 64, left : left + 64] = square
            frame = av.VideoFrame.from_ndarray(picture).reformat(format="yuv420p")
            frame.pts, frame.time_base = number, video.tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
