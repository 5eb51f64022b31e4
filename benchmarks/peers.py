"""The same work in other libraries, each in the ways that an expert would try.

They are handed the frame numbers and the picture's size, and are not charged for finding them.
"""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch

SIDE = 224


class Ask(NamedTuple):
    path: str
    numbers: list[int]
    """Rising."""
    scaled: tuple[int, int]
    """The height and width at which the short side is 224."""


Way = Callable[[Ask], torch.Tensor]
"""Gives uint8 (T, 3, 224, 224)."""


def scaled_size(height: int, width: int) -> tuple[int, int]:
    return SIDE * height // min(height, width), SIDE * width // min(height, width)


def crop(frames: torch.Tensor) -> torch.Tensor:
    top, left = (round((side - SIDE) / 2) for side in frames.shape[-2:])
    return frames[..., top : top + SIDE, left : left + SIDE].contiguous()


def scale_and_crop(frames: torch.Tensor, ask: Ask) -> torch.Tensor:
    source = frames.float() if frames.is_cuda else frames
    scaled = torch.nn.functional.interpolate(source, ask.scaled, mode="bilinear", antialias=True)
    return crop(scaled.round().byte() if frames.is_cuda else scaled)


def with_torchcodec(seek_mode: str, scales: bool, ask: Ask) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import CenterCrop, Resize

    transforms = [Resize(ask.scaled), CenterCrop((SIDE, SIDE))] if scales else None
    decoder = VideoDecoder(
        ask.path, seek_mode=seek_mode, num_ffmpeg_threads=1, transforms=transforms
    )
    frames = decoder.get_frames_at(ask.numbers).data
    return frames if scales else scale_and_crop(frames, ask)


def with_decord(ask: Ask) -> torch.Tensor:
    import decord

    reader = decord.VideoReader(ask.path, height=ask.scaled[0], width=ask.scaled[1], num_threads=1)
    with decord.bridge.use_torch():
        return crop(reader.get_batch(ask.numbers).permute(0, 3, 1, 2))


def with_opencv(ask: Ask) -> torch.Tensor:
    import cv2

    cv2.setNumThreads(1)
    capture = cv2.VideoCapture(ask.path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    frames, following = [], 0
    for number in ask.numbers:
        if number - following > 60:  # it seeks to well before the frame, so only far jumps pay
            capture.set(cv2.CAP_PROP_POS_FRAMES, following := number)
        while following <= number:
            capture.grab()
            following += 1
        frames.append(capture.retrieve()[1])
    # Its own antialiased resize is slower than torch's.
    return scale_and_crop(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2), ask).flip(1)


def with_spdl(ask: Ask) -> torch.Tensor:
    from spdl import io

    height, width = ask.scaled
    graph = f"scale=w={width}:h={height}:flags=bilinear,format=pix_fmts=rgb24"
    one_thread = io.decode_config(decoder_options={"threads": "1"})
    frames = io.sample_decode_video(
        io.demux_video(ask.path), ask.numbers, decode_config=one_thread, filter_desc=graph
    )
    return crop(io.to_torch(io.convert_frames(frames)).permute(0, 3, 1, 2))


def ast_features(path: str) -> torch.Tensor:
    """float32 (128, 1024). Every peer gets its audio from torchcodec and torchaudio."""
    from torchaudio.compliance import kaldi
    from torchcodec.decoders import AudioDecoder

    sound = AudioDecoder(path, sample_rate=16_000).get_all_samples().data.mean(0, keepdim=True)
    features = kaldi.fbank(sound, num_mel_bins=128, window_type="hanning", htk_compat=True).T
    features = torch.nn.functional.pad(features, (0, 1024 - features.shape[1]))
    return (features + 4.2677393) / (2 * 4.5689974)


@functools.cache
def is_installed(module: str) -> bool:
    try:
        import_module(module)
    except (ImportError, RuntimeError, OSError) as error:
        print(f"Without {module} ({str(error).splitlines()[0]})", file=sys.stderr)
        return False
    return True


def installed_peers() -> dict[str, list[Way]]:
    """The fastest of a peer's ways counts."""
    if not is_installed("torchcodec.decoders"):
        return {}
    peers: dict[str, list[Way]] = {
        f"torchcodec {mode}": [
            functools.partial(with_torchcodec, mode, each) for each in (False, True)
        ]
        for mode in ("exact", "approximate")
    }
    # decord last, as its libraries' symbols displace those of whatever loads after it.
    for name, module, way in [
        ("OpenCV", "cv2", with_opencv),
        ("SPDL", "spdl.io", with_spdl),
        ("decord2", "decord", with_decord),
    ]:
        if is_installed(module):
            peers[name] = [way]
    return peers


def agrees(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Frame by frame, so that one wrong frame is not averaged away."""
    if ours.shape != theirs.shape:
        return False
    return bool((ours.cpu().float() - theirs.cpu()).abs().mean(dim=(1, 2, 3)).max() < 4)
