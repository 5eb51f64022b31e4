"""Takes a manifest's witnesses into a child process, where `storage.blame` needs them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from raypipe.config.base import DecoderChoice
from raypipe.sample import ClipRequest
from raypipe.storage import blame
from raypipe.worker.messages import Answer
from raypipe.worker.work import Work


@dataclass
class _Witnessed:
    work: Work
    witnesses: blame.Witnesses

    def prepare(self, decoder: DecoderChoice) -> None:
        blame.add_witnesses(self.witnesses)
        self.work.prepare(decoder)

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        return self.work.answers(requests)


def with_witnesses(work: Work, witnesses: blame.Witnesses) -> Work:
    """Return the same work, for a child that can judge even its first remote video."""
    return cast(Work, _Witnessed(work, witnesses)) if witnesses else work
