"""Colour jitter, normalising, layouts and audio masks, on the device that holds the tensor."""

from collections.abc import Sequence

import numpy as np
import torch

from raypipe.config.augment import Augment, ColorJitter, Normalize

_AXES = {"CTHW": (1, 0, 2, 3), "THWC": (0, 2, 3, 1)}
_FRAMES_IN_CACHE = 2


def jitter_colours(augment: Augment, clip: torch.Tensor, generator: np.random.Generator) -> None:
    """Apply the colour jitter, if any, to uint8 (T, 3, H, W) in place."""
    if augment.color_jitter and generator.random() < augment.color_jitter.probability:
        steps = draw_jitter(augment.color_jitter, generator)
        for frames in clip.split(len(clip) if clip.is_cuda else _FRAMES_IN_CACHE):
            frames.copy_(jitter(frames, steps))


def to_model_input(augment: Augment, clip: torch.Tensor) -> torch.Tensor:
    """Convert uint8 (T, 3, H, W) to the augment's type and layout, in contiguous memory."""
    if augment.normalize:
        clip = _normalize(augment.normalize, clip)
    return _lay_out(augment, clip, leading_axes=0)


def batch_to_model_input(
    augment: Augment, batch: torch.Tensor, shapes: Sequence[Sequence[int] | None], windows: bool
) -> torch.Tensor:
    """Do `to_model_input` for a whole batch, in which zeros stand for what is not there.

    Args:
        augment: Gives the type and the layout.
        batch: uint8 (N, T, 3, H, W), on any device.
        shapes: Each clip's shape before the batch padded it, or None if it is all zeros.
        windows: Whether there is an axis of windows and crops after the first.
    """
    if augment.normalize:
        batch = _normalize(augment.normalize, batch)
        for at, shape in enumerate(shapes):
            if shape is None:
                batch[at].zero_()
            elif shape != batch.shape[1:]:
                for axis, (size, padded) in enumerate(zip(shape, batch.shape[1:], strict=True)):
                    batch[at].narrow(axis, size, padded - size).zero_()
    return _lay_out(augment, batch, leading_axes=2 if windows else 1)


def _lay_out(augment: Augment, video: torch.Tensor, leading_axes: int) -> torch.Tensor:
    if augment.layout != "TCHW":  # a user's transform may have left any shape
        axes = (leading_axes + axis for axis in _AXES[augment.layout])
        video = video.permute(*range(leading_axes), *axes)
    return video.contiguous()


def _normalize(settings: Normalize, clip: torch.Tensor) -> torch.Tensor:
    if clip.dtype != torch.uint8:
        raise TypeError(f"normalize takes uint8, and the video_transform gave {clip.dtype}")
    if clip.ndim < 3 or clip.shape[-3] != 3:
        raise ValueError(f"normalize takes (..., 3, H, W), not the shape {tuple(clip.shape)}")
    mean, std = np.array([settings.mean, settings.std], np.float32)
    scaled = clip.float()
    # These go as plain numbers, since uploading a tensor would wait for all of the stream's work.
    for channel, gain, offset in zip(scaled.unbind(-3), 1 / (255 * std), mean / std, strict=True):
        channel.mul_(float(gain)).sub_(float(offset))
    return scaled.half() if settings.dtype == "float16" else scaled


def draw_jitter(settings: ColorJitter, generator: np.random.Generator) -> list[tuple[str, float]]:
    """Draw (adjustment, amount) pairs, in the random order in which they apply."""
    steps = [
        (name, generator.uniform(max(0, 1 - reach), 1 + reach))
        for name in ("brightness", "contrast", "saturation")
        if (reach := getattr(settings, name))
    ]
    if settings.hue:
        steps.append(("hue", generator.uniform(-settings.hue, settings.hue)))
    return [steps[at] for at in generator.permutation(len(steps))]


def jitter(frames: torch.Tensor, steps: list[tuple[str, float]]) -> torch.Tensor:
    """Return uint8 (T, 3, H, W) frames with the adjustments applied."""
    rgb = frames.float()
    for name, amount in steps:
        if name == "hue":
            rgb = _turn_hue(rgb, amount)
        elif name == "brightness":
            rgb.mul_(amount)
        else:
            red, green, blue = rgb.split(1, dim=1)
            grey = (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
            target = grey.mean(dim=(2, 3), keepdim=True) if name == "contrast" else grey
            rgb.mul_(amount).add_(target, alpha=1 - amount)
        rgb.clamp_(0, 255)
    return rgb.round_().to(torch.uint8)


def _turn_hue(rgb: torch.Tensor, turns: float) -> torch.Tensor:
    red, green, blue = rgb.split(1, dim=1)
    top = red.maximum(green).maximum(blue)
    chroma = top - red.minimum(green).minimum(blue)
    others = torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(top == red, green - blue, others) / chroma.clamp(min=1e-6) + 6 * turns
    phase = (sixths + torch.arange(5, 0, -2, device=rgb.device)[:, None, None]) % 6
    turned: torch.Tensor = top - chroma * phase.minimum(4 - phase).clamp_(0, 1)
    return turned


def mask_audio(
    augment: Augment, audio: torch.Tensor, generator: np.random.Generator, value: float = 0
) -> None:
    """Set random bands of float32 (..., bins, frames), or of a waveform, to `value` in place."""
    for masks, axis in ((augment.time_mask, -1), (augment.frequency_mask, -2)):
        if masks is None:
            continue
        for _ in range(masks.count):
            width = int(generator.integers(min(masks.width, audio.shape[axis]) + 1))
            start = int(generator.integers(audio.shape[axis] - width + 1))
            audio.narrow(axis, start, width).fill_(value)
