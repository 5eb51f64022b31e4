"""`ClipDataset`: a map-style torch Dataset over a manifest."""

import copy
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed
from torch.utils.data import Dataset

from raypipe.clips.columns import check_boxes, check_has_columns, reader_for
from raypipe.clips.loader import ClipLoader
from raypipe.config import ClipSpec, Job, ManifestOptions
from raypipe.config.base import DecoderChoice
from raypipe.errors import ConfigError, DecodeError, warn
from raypipe.failures import BatchEntry, FailureCounter, RowSource, is_failure
from raypipe.limits import DEFAULT_MAX_FAILED
from raypipe.manifest import ManifestLike
from raypipe.manifest.column_types import TypedSample
from raypipe.manifest.columns import FrozenManifest
from raypipe.sample import PADDING, ClipRequest, Row, Sample
from raypipe.storage.health import StoreHealth
from raypipe.training import frameworks
from raypipe.training.accelerate_epochs import FollowsAccelerator
from raypipe.training.batches import column_types_in_batches
from raypipe.training.epochs import Epochs
from raypipe.training.order import Draw
from raypipe.training.trainers_mixture import TrainersMixture
from raypipe.training.weights import UNUSED_WEIGHTS, is_weighted_mixture
from raypipe.worker.shared_disk import LocalVideos, find_videos


def distributed_rank() -> tuple[int, int]:
    """Return this process's rank and the world size, which outside a process group are 0 and 1."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


class ClipDataset(FollowsAccelerator, Dataset[Sample]):
    """A map-style torch Dataset that decodes one clip for each row of a manifest.

    A sample is the dict that `ClipLoader` gives, with `row`, `ok` and `error` added. By default
    `video` is uint8 (T, 3, H, W) and `audio` is float32 (bins, frames), both on `device`. Batch the
    samples with `collate`. Until `set_epoch` is called, each pass of a DataLoader gets new random
    draws. See docs/training.md#epochs.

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
        max_failed: The share of this rank's rows that may be flagged before loading one more raises
            `FailureBudgetError`. The default is 0.25, and 1 means no limit. See
            docs/failures.md#the-failure-budget.

    Raises:
        ConfigError: An argument or the manifest is invalid.
        JobError: With "flag" and four rows or more, a spot check finds none of the videos. With
            `max_failed=1` there is no such check.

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
        max_failed: float = DEFAULT_MAX_FAILED,
    ) -> None:
        if errors not in ("flag", "raise"):
            raise ConfigError(f"errors should be 'flag' or 'raise', not {errors!r}")
        max_failed = Job(manifest="any", max_failed=max_failed).max_failed  # This validates it.
        self._errors = errors
        self._loader = ClipLoader(spec, decoder, device)
        options = ManifestOptions(**dict(options or {}))
        reader = reader_for(self.spec, root, options)
        rows = reader.read(manifest, may_be_empty=True)
        check_has_columns(self.spec, rows, "the manifest")
        check_boxes(self.spec, rows, "the manifest")  # A bad one would end training hours later.
        self.local_videos: LocalVideos | None = None
        if errors == "flag" and rows:
            self.local_videos = find_videos(rows.columns["path"], max_failed, root_setting="root")
        self.frozen_rows = FrozenManifest(rows)
        self._loader.store_health = StoreHealth.of(rows.columns["path"])
        self._blank: Sample | None = None
        self.column_types = column_types_in_batches(rows, self.spec)
        self.epoch_of_draws = Epochs(len(rows))
        self._warns_of_weights = is_weighted_mixture(rows)
        self._mixture = TrainersMixture() if self._warns_of_weights else None
        # This is in shared memory, so a DataLoader's workers all count together.
        self._row_states = torch.zeros(len(rows), dtype=torch.uint8).share_memory_()
        self.failure_counter = FailureCounter(max_failed, self._row_states)

    def __getstate__(self) -> dict[str, Any]:
        self.update_world_size()  # A spawned worker has no process group to ask.
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A plain copy has a tensor of its own, which its own workers have to share.
        self._row_states.share_memory_()

    def __len__(self) -> int:
        """Return the number of rows."""
        self.epoch_of_draws.note_length_was_asked()
        if self._warns_of_weights and frameworks.is_start_of_a_pass():
            self._warns_of_weights = False
            if frameworks.dataset_that_the_trainer_shuffles() is None:
                warn(UNUSED_WEIGHTS)
        return len(self.frozen_rows)

    def __iter__(self) -> Iterator[Sample]:
        """Yield the samples in the manifest's order."""
        # Without this method, Python would take any IndexError for the end of the dataset.
        for index in range(len(self.frozen_rows)):
            yield self[index]

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` has chosen."""
        return self.epoch_of_draws.number

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's random draws. Call it before iterating; it reaches running workers.

        Args:
            epoch: A number from 0. With the seed and a row's key, it decides frames and crops.

        Raises:
            ConfigError: The epoch is not a whole number from 0.
        """
        self.epoch_of_draws.set(epoch)

    def row(self, index: int) -> Row:
        """Return the manifest's row, without loading its clip.

        Args:
            index: The row's number. A negative one counts from the end.

        Returns:
            A new dict with the row's `key`, `path` and other columns.

        Raises:
            IndexError: There is no such row.
        """
        return self.request(range(len(self.frozen_rows))[index]).row

    def request(self, number: int, epoch: int = 0) -> ClipRequest:
        """Return what names a row's sample in an epoch.

        Args:
            number: The row's number, from 0.
            epoch: Selects the random draws.

        Returns:
            The row with its key as it was given, and the safe key that seeds its draws.
        """
        return self.frozen_rows.request_as_given(number, epoch)

    @property
    def spec(self) -> ClipSpec:
        """What a sample holds."""
        return self._loader.spec

    @property
    def store_health(self) -> StoreHealth:
        """Tells one of the manifest's URLs that always fails from a store that is down."""
        return self._loader.store_health

    @property
    def raises(self) -> bool:
        """Whether a clip that fails raises its error instead of being flagged."""
        return self._errors == "raise"

    def draw_for(self, index: int | Draw, epoch: int | None = None) -> Draw:
        """Return the row and the epoch that a sampler's index stands for.

        Args:
            index: A row's number, or an entry of a `ClipSampler`'s batch.
            epoch: The epoch for a row's number. The default is the dataset's.

        Returns:
            A named tuple of `row`, which is -1 for padding, and the `epoch` of its random draws.

        Raises:
            IndexError: There is no row with this number.
        """
        if isinstance(index, Draw):
            return index
        row = range(len(self.frozen_rows))[operator.index(index)]
        return Draw(row, self.epoch_of_draws.of_row(row) if epoch is None else epoch)

    @property
    def __getitems__(self) -> Callable[[Sequence[int | Draw]], list[Sample]] | None:
        """The function by which a DataLoader loads a batch, with that pass's draws."""
        redraw = self._mixture.redraw if self._mixture else None
        return self.epoch_of_draws.batch_loader(self, redraw)

    def __getitem__(self, index: int | Draw) -> Sample:
        """Load one clip.

        Args:
            index: A row's number, or an entry of a `ClipSampler`'s batch.

        Returns:
            The sample, as the class describes it.

        Raises:
            IndexError: There is no such row.
            ConfigError: The Hugging Face Trainer is training on a mixture behind a wrapper.
            DecodeError: The clip failed, and `errors` is "raise".
            FailureBudgetError: With this clip, more rows have failed than `max_failed` allows.
            JobError: The folder that held all the videos is gone or empty, as after a lost mount.
            GpuError: The GPU failed, or NVDEC is required and cannot be used.
            StorageError: A server still fails after retries, or a pack's shard is gone.
        """
        if self._mixture:
            self._mixture.pool(self)  # This refuses a wrapper, which skips `__getitems__`.
        draw = self.draw_for(index)
        if draw.row == PADDING:
            padding = BatchEntry().flagged(lambda: self._new_blank(self.row(0)))
            return TypedSample.of(padding, self.column_types)
        request = self.request(draw.row, draw.epoch)
        (outcome,) = self._load([request])
        if self.raises and is_failure(outcome):
            raise outcome
        entry = BatchEntry(draw.row, request, outcome)
        sample = entry.flagged(lambda: self._new_blank(request.row))
        self.update_world_size()
        self.failure_counter.add(draw.row, sample["error"], self._row_source())
        return TypedSample.of(sample, self.column_types)

    def update_world_size(self, world_size: int = 1) -> None:
        """Tell the failure budget among how many ranks the rows are divided.

        A dataset is often made before the process group, so that is looked at on every call.

        Args:
            world_size: The number of ranks, if the caller knows it without a process group.
        """
        _, group_size = distributed_rank()
        counter = self.failure_counter
        counter.world_size = max(counter.world_size, world_size, group_size)

    def _load(self, requests: list[ClipRequest]) -> list[Sample | DecodeError]:
        outcomes: list[Sample | DecodeError] = []
        for request in requests:
            try:
                outcomes.append(self._loader.load(request))
            except DecodeError as error:
                if self.local_videos:
                    self.local_videos.check_outcome(error)
                outcomes.append(error)
        return outcomes

    def _row_source(self) -> RowSource:
        return RowSource(len(self.frozen_rows), self.request, self._load)

    def _new_blank(self, example: Row) -> Sample:
        if self._blank is None:
            self._blank = self._loader.blank(example, self._row_source().outcomes())
        return copy.deepcopy(self._blank)  # The caller may write to its arrays.
