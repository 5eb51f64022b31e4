"""Frames as other libraries make them: a plain decode in order, and torchvision."""

import av
import numpy as np
import torch

MEAN_LEVELS = 2.0
"""How far raypipe's frames may be from torchvision's, on average. docs/shapes.md states it."""


def write_textured(path, height, width, frames=50, fps=25):
    """A clip of moving waves, on which a shift of one pixel is far more than `MEAN_LEVELS`."""
    rows, columns = np.ogrid[:height, :width]
    side = min(height, width)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"preset": "ultrafast", "crf": "16"})
        stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
        for number in range(frames):
            waves = np.sin(columns * 70 / side + number / 2) + np.sin(rows * 55 / side - number / 3)
            tint = 25 * np.sin(columns * 5 / side + rows * 3 / side)
            rgb = np.dstack([128 + 45 * waves + sign * tint for sign in (1, 0, -1)])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb.astype(np.uint8))))
        container.mux(stream.encode(None))
    return path


def plain_frames(path):
    """Every frame, as uint8 (T, 3, H, W)."""
    with av.open(path) as container:
        planar = [frame.to_ndarray(format="gbrp") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(planar)).permute(0, 3, 1, 2)


def assert_close(ours, theirs, levels=MEAN_LEVELS):
    """Compare frame by frame, so that one wrong frame is not averaged away."""
    assert tuple(ours.shape) == tuple(theirs.shape)
    difference = (torch.as_tensor(ours).cpu().float() - theirs.float()).abs()
    assert difference.mean(dim=(-3, -2, -1)).max() < levels
