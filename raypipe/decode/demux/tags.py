"""Removes the tags that `cat a.mp3 b.mp3` leaves in the middle of a file."""

import re

from raypipe.decode.demux.source import Source

_ID3V2 = re.compile(rb"ID3[\x02-\x04]\0([\0-\xf0])([\0-\x7f]{4})")
_HAS_FOOTER = 0x10


def without_inner_tags(source: Source) -> bytes | None:
    """Return an MP3 file's bytes without its ID3v2 tags, or None if it has none past its start.

    FFmpeg would look for audio frames in such a tag, and find false ones in its cover art.
    """
    data = source.read_at(0, source.size_bytes)
    kept, offset, has_inner_tag = [], 0, False
    while tag := _ID3V2.search(data, offset):
        has_inner_tag = has_inner_tag or tag.start() > offset
        kept.append(data[offset : tag.start()])
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[2])))
        offset = tag.end() + size + (10 if tag[1][0] & _HAS_FOOTER else 0)
    return b"".join([*kept, data[offset:]]) if has_inner_tag else None
