"""`ClipDataset`: a map-style torch Dataset over a manifest."""

import copy
import operator
import os
import pickle
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Dataset

from raypipe.clips.loader import ClipLoader
from raypipe.config import ClipSpec, ManifestOptions
from raypipe.config.base import DecoderChoice
from raypipe.errors import ConfigError, DecodeError, DroppedError
from raypipe.manifest import ManifestLike, ManifestReader
from raypipe.sample import Row, Sample
from raypipe.storage import blame
from raypipe.training.batches import blank_candidates, flag_failed, flag_loaded, flag_padding
from raypipe.training.failures import FailureLog
from raypipe.training.order import PADDING, Draw
from raypipe.worker.shared_disk import find_videos, witnesses_of


class ClipDataset(Dataset[Sample]):
    """A map-style torch Dataset that decodes one clip for each row of a manifest.

    A sample is the dict that `ClipLoader` gives, with `row`, `ok` and `error` added. By default
    `video` is uint8 (T, 3, H, W) and `audio` is float32 (bins, frames), both on `device`. Batch the
    samples with `collate`.

    Args:
        manifest: Anything that `read_manifest` takes, such as a folder, a CSV file or a list.
        spec: What a sample holds. The default is 16 frames at 224x224, and AST's audio features.
        decoder: "cpu", "nvdec" or "auto". NVDEC needs workers that are spawned, not forked. A
            `DecodingLoader` has no such limit.
        device: Where the frames and the audio go.
        root: The folder or the archives in which relative paths start.
        options: How to read the manifest.
        errors: With "flag", a clip that fails has zeros for its arrays and is not `ok`, and each
            process warns of its first ten. With "raise", it raises `DecodeError`.

    Raises:
        ConfigError: An argument or the manifest is invalid.
        JobError: With "flag" and four rows or more, a spot check finds none of the videos.

    Example:
        ```python
        from torch.utils.data import DataLoader
        from raypipe import ClipDataset, ClipSpec, collate

        dataset = ClipDataset("videos", ClipSpec(sampler="segments", frames=8))
        for epoch in range(2):
            dataset.set_epoch(epoch)
            for batch in DataLoader(dataset, 2, collate_fn=collate):
                video = batch["video"][batch["ok"]]
        ```
    """

    def __init__(
        self,
        manifest: ManifestLike,
        spec: ClipSpec | None = None,
        decoder: DecoderChoice = "cpu",
        device: str | torch.device = "cpu",
        *,
        root: str | os.PathLike[str] | None = None,
        options: ManifestOptions | dict[str, Any] | None = None,
        errors: Literal["flag", "raise"] = "flag",
    ) -> None:
        if errors not in ("flag", "raise"):
            raise ConfigError(f"errors should be 'flag' or 'raise', not {errors!r}")
        self._loader, self._errors = ClipLoader(spec, decoder, device), errors
        spec = self._loader.spec
        options = ManifestOptions(**dict(options or {}))
        reader = ManifestReader(root, options, audio_files=spec.frames == 0)
        rows = reader.read_rows(manifest)
        if errors == "flag" and rows:  # A wrong root would otherwise give nothing but zeros.
            find_videos([row["path"] for row in rows], max_failed=0, root_setting="root")
        self._witnesses = witnesses_of([row["path"] for row in rows])
        # The rows share one buffer, as forked workers would copy every Python object they touch.
        packed = [pickle.dumps(row) for row in rows]
        self._failures = FailureLog()
        self._rows, self._edges = b"".join(packed), np.cumsum([0, *map(len, packed)])
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._blank: Sample | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        blame.add_witnesses(self._witnesses)  # A spawned worker inherits none.
        self._epoch.share_memory_()  # A plain copy has a tensor of its own.

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[Sample]:
        """Yield the samples in the manifest's order."""
        # Without this method, Python would take any IndexError for the end of the dataset.
        for index in range(len(self)):
            yield self[index]

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` has chosen."""
        return int(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's random draws. Call it before iterating; it reaches running workers.

        Args:
            epoch: A number from 0. With the seed and a row's key, it decides frames and crops.
        """
        self._epoch.fill_(epoch)

    def row(self, index: int) -> Row:
        """Return the manifest's row, without loading its clip.

        Args:
            index: The row's number. A negative one counts from the end.

        Returns:
            A new dict with the row's `key`, `path` and other columns.

        Raises:
            IndexError: There is no such row.
        """
        index = range(len(self))[index]
        row: Row = pickle.loads(self._rows[self._edges[index] : self._edges[index + 1]])
        return row

    @property
    def spec(self) -> ClipSpec:
        """What a sample holds."""
        return self._loader.spec

    @property
    def raises(self) -> bool:
        """Whether a clip that fails raises its error instead of being flagged."""
        return self._errors == "raise"

    def draw_for(self, index: int | Draw) -> Draw:
        """Return the row and the epoch that a sampler's index stands for.

        Args:
            index: A row's number, or an entry of a `ClipSampler`'s batch.

        Returns:
            A named tuple of `row`, which is -1 for padding, and the `epoch` of its random draws.

        Raises:
            IndexError: There is no row with this number.
        """
        if isinstance(index, Draw):
            return index
        return Draw(range(len(self))[operator.index(index)], self.epoch)

    def __getitem__(self, index: int | Draw) -> Sample:
        """Load one clip.

        Args:
            index: A row's number, or an entry of a `ClipSampler`'s batch.

        Returns:
            The sample, as the class describes it.

        Raises:
            IndexError: There is no such row.
            DecodeError: The clip failed, and `errors` is "raise".
            GpuError: The GPU failed, or NVDEC is required and cannot be used.
        """
        index = self.draw_for(index)
        if index.row == PADDING:
            return flag_padding(self._new_blank(self.row(0)))
        row = self.row(index.row)
        try:
            return flag_loaded(self._loader(row, index.epoch), index.row)
        except DecodeError as error:
            if self.raises and not isinstance(error, DroppedError):
                raise
            sample = flag_failed(error, index.row, row, self._new_blank(row))
            self._failures.add(sample["error"])
            return sample

    def _new_blank(self, example: Row) -> Sample:
        if self._blank is None:
            real = self._loader.map(map(self.row, blank_candidates(len(self))))
            self._blank = self._loader.blank(example, real)
        return copy.deepcopy(self._blank)
