"""Generated clips whose right answers are known without decoding them."""

from tests.support.media.encode import Audio, Clip, Video, decode_in_order, remux, write
from tests.support.media.pattern import all_beep_seconds, beep_seconds, colour_error, numbers_in

__all__ = [
    "Audio",
    "Clip",
    "Video",
    "all_beep_seconds",
    "beep_seconds",
    "colour_error",
    "decode_in_order",
    "numbers_in",
    "remux",
    "write",
]
