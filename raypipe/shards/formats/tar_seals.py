"""The checksums within a WebDataset shard, and how a sample's bytes are found and checked.

Each sample begins with a pax header whose `comment` is its label. Tar programs pass over that, so
they see an ordinary archive. A label tells where its sample ends, how many samples the shard has,
and which shard that is. So a reader notices bytes that are changed, missing or out of place.
"""

import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple, Self

from raypipe.storage.checksums import DIGITS, UNSET, DamagedError, Seekable, crc32, read_at, size_of

_TEXT = "raypipe sample={:08x} of={:08x} bytes={:012x} crc32={} shard={} label="
_PATTERN = re.compile(
    rb"raypipe sample=(\w{8}) of=(\w{8}) bytes=(\w{12}) crc32=(\w{8}) shard=(\w{8}) label=(\w{8})"
)
_LABEL_START = tarfile.BLOCKSIZE + len("NNN comment=")
_LABEL_STOP = _LABEL_START + len(_TEXT.format(0, 0, 0, UNSET, UNSET)) + DIGITS


class Label(NamedTuple):
    number: int = 0
    samples: int = 0
    """The number of samples in the shard."""
    size_bytes: int = 0
    """The size of all the sample's members, with their headers."""
    checksum: str = UNSET
    """That of those bytes, without the label."""
    seal: str = UNSET
    """The checksum of all the samples' checksums."""

    def to_text(self) -> str:
        text = _TEXT.format(*self)
        return text + crc32(text.encode())

    @classmethod
    def find(cls, start_of_sample: bytes) -> Self | None:
        """Return a sample's label, or None if it has none that is intact."""
        found = _PATTERN.fullmatch(start_of_sample[_LABEL_START:_LABEL_STOP])
        if found is None or crc32(found[0][:-DIGITS]) != found[6].decode():
            return None
        number, samples, size_bytes = (int(each, 16) for each in found.group(1, 2, 3))
        return cls(number, samples, size_bytes, found[4].decode(), found[5].decode())


def checksum_of(pieces: Sequence[bytes]) -> str:
    """Return the checksum of a sample's bytes. The first piece holds its label."""
    first = memoryview(pieces[0])
    return crc32(first[:_LABEL_START], first[_LABEL_STOP:], *pieces[1:])


def write_labels(file: IO[bytes], samples: list[tuple[int, str]]) -> str:
    """Fill in the labels, given each sample's size and checksum. Return the shard's seal."""
    seal = crc32(*(checksum.encode() for _, checksum in samples))
    start = 0
    for number, (size_bytes, checksum) in enumerate(samples):
        file.seek(start + _LABEL_START)
        file.write(Label(number, len(samples), size_bytes, checksum, seal).to_text().encode())
        start += size_bytes
    return seal


def seal_of(file: Seekable) -> str:
    """A shard without samples has the seal "" too, as it has no label."""
    label = Label.find(read_at(file, 0, _LABEL_STOP))
    return label.seal if label else ""


def ranges_of_samples(file: Seekable, seal: str) -> Iterator[tuple[int, int]]:
    """Yield where each sample starts and stops, reading only the labels."""
    size_bytes = size_of(file)
    start = number = 0
    samples = 1
    while number < samples:
        label = Label.find(read_at(file, start, _LABEL_STOP))
        if start + (label.size_bytes if label else _LABEL_STOP) > size_bytes:
            raise DamagedError(f"it is cut short at its sample {number}")
        if label is None or (label.number, label.seal) != (number, seal):
            raise DamagedError(f"the header of its sample {number} is damaged")
        yield start, start + label.size_bytes
        start += label.size_bytes
        number += 1
        samples = label.samples
    check_end(file, start)


def check_sample(data: bytes, seal: str) -> None:
    label = Label.find(data)
    if label is None or label.seal != seal:
        raise DamagedError("it has been replaced, or the header of a sample is damaged")
    if (label.size_bytes, label.checksum) != (len(data), checksum_of([data])):
        raise DamagedError(f"its sample {label.number} does not match its checksum")


def end_of_tar(members_bytes: int) -> bytes:
    """Return what follows the members: two empty blocks, and padding to a whole record."""
    two_blocks = 2 * tarfile.BLOCKSIZE
    return bytes(two_blocks + -(members_bytes + two_blocks) % tarfile.RECORDSIZE)


def check_end(file: Seekable, members_bytes: int) -> None:
    """`tarfile` takes a damaged header, or a cut between two members, for the end."""
    expected = end_of_tar(members_bytes)
    if read_at(file, members_bytes, len(expected) + 1) != expected:
        raise DamagedError(f"it is cut short or damaged after byte {members_bytes:,}")
