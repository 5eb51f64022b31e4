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


def colour_in(frame, box):
    """The mean colour of the middle of a box, in a frame of shape (H, W, 3)."""
    frame = np.asarray(frame)
    left, top, right, bottom = box
    height, width = frame.shape[:2]
    rows = slice(int((0.7 * top + 0.3 * bottom) * height), int((0.3 * top + 0.7 * bottom) * height))
    columns = slice(
        int((0.7 * left + 0.3 * right) * width), int((0.3 * left + 0.7 * right) * width)
    )
    return frame[rows, columns].mean(axis=(0, 1))


def number_in(frame):
    """The number that an upright, uncropped frame (H, W, 3) shows."""
    bits = [colour_in(frame, box).mean() > 128 for box in BIT_BOXES]
    assert bits == [colour_in(frame, box).mean() < 128 for box in INVERTED_BOXES], "damaged"
    assert colour_in(frame, WHITE_CORNER).min() > 200, "not upright"
    assert all(colour_in(frame, box).max() < 60 for box in BLACK_CORNERS), "not upright"
    return int("".join(str(int(bit)) for bit in bits), 2)


def numbers_in(frames):
    """For a reader's (T, H, W, 3) or a sample's (T, 3, H, W)."""
    frames = np.asarray(frames.cpu() if hasattr(frames, "cpu") else frames)
    return [
        number_in(frame if frame.shape[2] == 3 else frame.transpose(1, 2, 0)) for frame in frames
    ]


def colour_error(frame):
    """The largest error, in levels, over the colour patches."""
    pairs = zip(PATCH_BOXES, PATCH_COLOURS, strict=True)
    return max(np.abs(colour_in(frame, box) - colour).max() for box, colour in pairs)


def beep_seconds(waveform, rate_hz=16_000):
    """When the beep begins."""
    loudness = np.abs(np.asarray(waveform))
    assert loudness.max() > 0.05, "no beep"
    return np.argmax(loudness > 0.5 * loudness.max()) / rate_hz
