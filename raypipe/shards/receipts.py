"""Receipts: what a shard holds. A shard counts as finished once its receipt is published."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import IO, Any, Self

from raypipe.errors import DecodeError
from raypipe.storage.checksums import DamagedError, from_checked_json, to_checked_json


@dataclass
class Receipt:
    shard: int
    plan: str
    """The digest of the `ShardLayout` under which it was written."""
    size_bytes: int = 0
    sha256: str = ""
    failures: list[dict[str, str]] = field(default_factory=list)
    decoders: dict[str, int] = field(default_factory=dict)
    """Samples, by the decoder that made them."""
    fallbacks: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    actor: str = ""
    """Where it was made, as "HOST process PID gpu ID"."""
    pack: dict[str, Any] | None = None
    """In a pack: the checksum of the shard's index, the size of its sources, and its loss."""
    dropped: list[dict[str, str]] | None = None
    """The `key` and `path` of each row that the user's transform dropped, if there are any."""
    seal: str | None = None
    """The checksum that the shard holds of itself. It is None in format versions 1 to 3."""

    @property
    def ok(self) -> int:
        return sum(self.decoders.values())

    @property
    def rows(self) -> int:
        return self.ok + len(self.failures) + len(self.dropped or ())

    def to_json(self) -> bytes:
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        if self.seal is None:
            return json.dumps(fields).encode() + b"\n"
        return to_checked_json(fields)

    @classmethod
    def from_json(cls, data: bytes) -> Self | None:
        """Parse a receipt, or return None if it is damaged."""
        try:
            fields = json.loads(data)
            return cls(**(from_checked_json(data) if "seal" in fields else fields))
        except (ValueError, TypeError, DamagedError):
            return None


def describe_failure(key: str, error: DecodeError) -> dict[str, str]:
    return {"key": key, "path": error.path, "kind": error.kind, "message": str(error)}


def checksum(file: IO[bytes]) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload, no-any-return]
