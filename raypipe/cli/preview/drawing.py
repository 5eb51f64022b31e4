"""A sample's arrays as pictures."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from raypipe.config.augment import Augment

Values = NDArray[Any]
_MAX_SIDE = 224
_HEAT = np.array([(0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)])


def data_url(picture: Image.Image) -> str:
    picture.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _stretched(values: Values) -> Values:
    values = np.nan_to_num(values.astype(np.float32))
    return np.asarray((values - values.min()) / max(float(np.ptp(values)), 1e-9))


def frames_of(video: Values, augment: Augment) -> list[Image.Image]:
    """One clip's frames, with the layout and the normalising undone. Empty for other arrays."""
    if video.ndim != 4 or video.shape[augment.layout.index("C")] not in (1, 3):
        return []
    frames = video.transpose([augment.layout.index(axis) for axis in "THWC"])
    if augment.normalize:
        frames = 255 * (frames * augment.normalize.std + augment.normalize.mean)
    elif frames.dtype != np.uint8:  # The scale of a depth map or a user's transform is unknown.
        frames = 255 * _stretched(frames)
    frames = np.broadcast_to(frames, (*frames.shape[:3], 3))
    return [Image.fromarray(each.clip(0, 255).astype(np.uint8)) for each in frames]


def thumbnail(picture: Image.Image) -> Image.Image:
    scale = _MAX_SIDE / max(picture.size)
    return picture.resize([max(1, round(side * scale)) for side in picture.size])


def heat_map(values: Values) -> Image.Image:
    """From (rows, columns) in 0..1."""
    stops = np.linspace(0, 1, len(_HEAT))
    rgb = np.dstack([np.interp(values, stops, each) for each in _HEAT.T])
    return Image.fromarray(rgb.astype(np.uint8))


def sound_picture(audio: Values) -> Image.Image:
    """Features with the low bins at the bottom, or a waveform's envelope."""
    if audio.ndim == 2 and len(audio) == 2:  # A stereo waveform shows its louder side.
        audio = np.abs(audio).max(axis=0)
    if audio.ndim > 1:
        features = np.concatenate(list(audio.reshape(-1, *audio.shape[-2:])), axis=1)
        picture = heat_map(_stretched(features[::-1]))
        return picture.resize((min(picture.width, 2048), 128))
    peaks = np.array([np.abs(part).max(initial=0) for part in np.array_split(audio, 1024)])
    heights = np.abs(np.linspace(-1, 1, 127))[:, None] * max(1.0, float(peaks.max()))
    return heat_map(0.75 * (heights <= peaks))


def with_arrows(
    frame: Image.Image, vectors: Values, valid: Values, block_pixels: int
) -> Image.Image:
    """Motion vectors (2, h, w) over their frame, at three times their length."""
    picture = thumbnail(frame).point(lambda level: level // 2)
    scale, draw = picture.width / frame.width, ImageDraw.Draw(picture)
    for row, column in np.argwhere(valid):
        start = (np.array([column, row]) + 0.5) * block_pixels * scale
        draw.line([*start, *(start + 3 * scale * vectors[:, row, column])], "#ffe14d")
        draw.point(list(start), "white")
    return picture


def flow_picture(flow: Values) -> Image.Image:
    """Direction as hue and speed as saturation, from (2, H, W)."""
    dx, dy = np.nan_to_num(flow)
    speed = np.hypot(dx, dy)
    hue = np.arctan2(dy, dx) / (2 * np.pi) % 1
    saturation = (speed / max(1.0, float(np.percentile(speed, 99)))).clip(max=1)
    hsv = (255 * np.stack([hue, saturation, np.ones_like(hue)])).astype(np.uint8)
    planes = [Image.fromarray(plane) for plane in hsv]
    return thumbnail(Image.merge("HSV", planes).convert("RGB"))
