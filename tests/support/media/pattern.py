"""The picture and sound of every test clip, and how to read them back.

Seen the right way up, every frame shows:

* its own number as eight black or white blocks, most significant bit on the left, with the same
  row inverted underneath so that a damaged picture cannot pass for a number;
* a white top-left corner and three black corners;
* six colour patches along the top, and moving stripes along the bottom.

The sound is silence with one beep.
"""

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the picture
Rgb = tuple[int, int, int]

BLACK: Rgb = (0, 0, 0)
WHITE: Rgb = (255, 255, 255)
GREY: Rgb = (128, 128, 128)
PATCH_COLOURS: list[Rgb] = [
    (200, 40, 40),  # the first three expose a wrong matrix or channel order
    (40, 200, 40),
    (40, 40, 200),
    (224, 172, 140),
    (24, 24, 24),  # the last two expose a wrong range
    (232, 232, 232),
]
PALETTE = [BLACK, WHITE, GREY, *PATCH_COLOURS]

BITS = 8
BIT_BOXES: list[Box] = [(i / BITS, 0.25, (i + 1) / BITS, 0.5) for i in range(BITS)]
INVERTED_BOXES: list[Box] = [(i / BITS, 0.5, (i + 1) / BITS, 0.75) for i in range(BITS)]
PATCH_BOXES: list[Box] = [(i / 8, 0.0, (i + 1) / 8, 0.25) for i in range(1, 7)]
WHITE_CORNER: Box = (0.0, 0.0, 0.125, 0.25)
BLACK_CORNERS: list[Box] = [
    (0.875, 0.0, 1.0, 0.25),
    (0.0, 0.75, 0.125, 1.0),
    (0.875, 0.75, 1.0, 1.0),
]
COVER_NUMBER = 255

BEEP_HZ = 1000
BEEP_SECONDS = 0.1


def draw(number: int, width: int, height: int) -> NDArray[np.uint8]:
    """Return the upright picture as indices into PALETTE."""
    picture = np.empty((height, width), np.uint8)
    stripes = (np.arange(width) + 2 * number) // 12 % 2
    picture[:] = np.where(stripes, PALETTE.index(GREY), PALETTE.index(BLACK))

    fills = [(WHITE_CORNER, WHITE), *((box, BLACK) for box in BLACK_CORNERS)]
    fills += zip(PATCH_BOXES, PATCH_COLOURS, strict=True)
    for digit, box, inverted in zip(f"{number:0{BITS}b}", BIT_BOXES, INVERTED_BOXES, strict=True):
        fills += (
            [(box, WHITE), (inverted, BLACK)] if digit == "1" else [(box, BLACK), (inverted, WHITE)]
        )
    for (left, top, right, bottom), colour in fills:
        rows = slice(round(top * height), round(bottom * height))
        columns = slice(round(left * width), round(right * width))
        picture[rows, columns] = PALETTE.index(colour)
    return picture


def colour_in(frames, box):
    """The mean colour of the middle of a box, (..., 3), in frames of shape (..., H, W, 3)."""
    frames = np.asarray(frames)
    left, top, right, bottom = box
    height, width = frames.shape[-3:-1]
    shares = np.array([0.35, 0.5, 0.65])
    rows = ((top + shares * (bottom - top)) * height).astype(int)
    columns = ((left + shares * (right - left)) * width).astype(int)
    return frames[..., rows[:, None], columns, :].mean(axis=(-3, -2))


def numbers_in(frames):
    """The numbers that upright, uncropped frames show: (T, H, W, 3) or (T, 3, H, W)."""
    frames = np.asarray(frames.cpu() if hasattr(frames, "cpu") else frames)
    frames = frames if frames.shape[3] == 3 else frames.transpose(0, 2, 3, 1)
    bits, inverted = (
        np.stack([colour_in(frames, box).mean(axis=1) > 128 for box in boxes], axis=1)
        for boxes in (BIT_BOXES, INVERTED_BOXES)
    )
    assert (bits != inverted).all(), "damaged"
    assert (colour_in(frames, WHITE_CORNER) > 200).all(), "not upright"
    assert all((colour_in(frames, box) < 60).all() for box in BLACK_CORNERS), "not upright"
    return np.packbits(bits, axis=1)[:, 0].tolist()


def colour_error(frame):
    """The largest error, in levels, over the colour patches."""
    pairs = zip(PATCH_BOXES, PATCH_COLOURS, strict=True)
    return max(np.abs(colour_in(frame, box) - colour).max() for box, colour in pairs)


def all_beep_seconds(waveform, rate_hz=16_000):
    """When each of several beeps begins."""
    loud = np.flatnonzero(np.abs(np.asarray(waveform)) > 0.2) / rate_hz
    return loud[np.diff(loud, prepend=-np.inf) > BEEP_SECONDS].tolist()


def beep_seconds(waveform, rate_hz=16_000):
    """When the beep begins."""
    loudness = np.abs(np.asarray(waveform))
    assert loudness.max() > 0.05, "no beep"
    return np.argmax(loudness > 0.5 * loudness.max()) / rate_hz
