"""Turns HDR and BT.2020 colours into those of ordinary video."""

from typing import NamedTuple

# The codes are those of ITU-T H.273.
TRANSFER_NAMES = {
    1: "bt709",
    4: "gamma22",
    5: "gamma28",
    6: "bt601",
    7: "smpte240m",
    8: "linear",
    13: "srgb",
    14: "bt2020",
    15: "bt2020",
    16: "pq",
    18: "hlg",
}
UNTAGGED = 2
_BT2020_PRIMARIES = 9


class ToneMapping(NamedTuple):
    """What a video's colours are converted from."""

    transfer: str
    """One of "hlg", "pq" and "sdr"."""
    is_bt2020: bool


def tone_mapping_for(transfer: int, primaries: int) -> ToneMapping | None:
    """Return None for ordinary video, given a stream's tags."""
    name = TRANSFER_NAMES.get(transfer)
    if name in ("hlg", "pq"):
        # BT.2100 allows only BT.2020's primaries, so they hold where a file states none.
        return ToneMapping(name, is_bt2020=primaries in (_BT2020_PRIMARIES, UNTAGGED))
    if primaries == _BT2020_PRIMARIES:
        return ToneMapping("sdr", is_bt2020=True)
    return None
