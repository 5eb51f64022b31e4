"""Generated clips whose right answers are known without decoding them."""

from tests.clips.encode import Audio, Clip, Video, decode_in_order, remux, write
from tests.clips.pattern import beep_seconds, colour_error, numbers_in

__all__ = [
    "Audio",
    "Clip",
    "Video",
    "beep_seconds",
    "colour_error",
    "decode_in_order",
    "numbers_in",
    "remux",
    "write",
]
