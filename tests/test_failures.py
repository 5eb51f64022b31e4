"""The failure budget of training, as docs/failures.md states it. Jobs' is in tests/job."""

import pickle
import random
import shutil

import numpy as np
import pytest
from torch.utils.data import DataLoader

from raypipe import (
    ClipDataset,
    ClipSampler,
    ClipSpec,
    ConfigError,
    DecodingLoader,
    JobError,
    StorageError,
    collate,
    read_manifest,
)
from raypipe.errors import DecodeError, FailureBudgetError
from raypipe.failures import FailureCounter, RowSource
from tests.support.archives import pack
from tests.support.executors import make_pack
from tests.support.ranks import local_rank

SPEC = ClipSpec(frames=1, size=16, audio=None)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.fixture
def paths(awkward, tmp_path):
    """Turns text such as "..x" into paths: a dot is a good video, and an x a missing one."""

    def paths(pattern):
        good = str(awkward / "mpeg4.avi")
        return [good if mark == "." else f"{tmp_path}/{at}.mp4" for at, mark in enumerate(pattern)]

    return paths


def from_dataset(paths, max_failed):
    return [sample["ok"] for sample in ClipDataset(paths, SPEC, max_failed=max_failed)]


def from_decoding_loader(paths, max_failed):
    loader = DecodingLoader(ClipDataset(paths, SPEC, max_failed=max_failed), 4, decoder="nvdec")
    return [ok for batch in loader for ok in batch["ok"].tolist()]


def from_stream(paths, max_failed):
    batches, _ = local_rank(paths, SPEC, max_failed=max_failed)
    return [ok for batch in batches for ok in batch["ok"][batch["row"] >= 0].tolist()]


@pytest.fixture(params=[from_dataset, from_decoding_loader, from_stream])
def epoch(request):
    """Gives the `ok` flags of one unshuffled epoch, from each entry point that trains."""
    if request.param is from_decoding_loader:
        request.getfixturevalue("standin")  # Without NVDEC, it would only pass on its dataset's.
    return lambda paths, max_failed=0.25: request.param(paths, max_failed)


def test_999_missing_files_of_1000_stop_the_epoch(epoch, paths):
    with pytest.raises(FailureBudgetError, match=r"251 of 1,000 clips failed.*25%.*no such file"):
        epoch(paths("." + "x" * 999))


@pytest.mark.parametrize("count", [1, 3, 120])
def test_git_lfs_pointers_stop_the_epoch_however_few_they_are(count, epoch, tmp_path):
    for at in range(count):
        (tmp_path / f"{at}.mp4").write_text(LFS_POINTER)
    with pytest.raises(FailureBudgetError, match=rf"all {count} clips .* failed.*unreadable"):
        epoch(sorted(map(str, tmp_path.iterdir())))


@pytest.mark.parametrize("pattern", ["xxx.", "x" * 50 + ".", "x" * 60 + "." * 180])
def test_gaps_within_the_budget_are_only_flagged_even_at_the_start(pattern, epoch, paths):
    assert epoch(paths(pattern)) == [mark == "." for mark in pattern]


def test_a_limit_of_one_is_no_limit(epoch, paths):
    assert epoch(paths("x" * 60), max_failed=1) == [False] * 60


def test_a_limit_of_zero_allows_no_failure(epoch, paths):
    with pytest.raises(FailureBudgetError, match="1 of 4 clips failed"):
        epoch(paths("..x."), max_failed=0)


def test_a_row_that_fails_in_every_epoch_counts_once(paths):
    dataset = ClipDataset(paths("." + "x" * 50), SPEC)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert sum(not sample["ok"] for sample in dataset) == 50


def test_dropped_samples_are_not_failures(paths):
    spec = ClipSpec(frames=1, size=16, audio=None, transform=lambda sample: None)
    dataset = ClipDataset(paths("..."), spec, max_failed=0)
    assert [sample["error"][:7] for sample in dataset] == ["dropped"] * 3


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_data_loaders_workers_count_together(start, paths):
    """Each worker meets 40 failures, which alone would be within the budget of 50."""
    dataset = ClipDataset(paths(".." + "x" * 80), SPEC)
    loader = DataLoader(dataset, num_workers=2, multiprocessing_context=start, collate_fn=collate)
    with pytest.raises(FailureBudgetError, match=r"5[12] of 82 clips failed"):
        list(loader)


def test_a_copy_of_a_dataset_has_its_own_count(paths):
    dataset = ClipDataset(paths("." + "x" * 80), SPEC)
    copy = pickle.loads(pickle.dumps(dataset))
    assert not any(dataset[at]["ok"] for at in range(1, 41))
    assert not any(copy[at]["ok"] for at in range(41, 81))


def test_the_budget_is_a_share_of_the_ranks_rows(paths):
    dataset = ClipDataset(paths("." * 4 + "x" * 1196), SPEC)
    sampler = ClipSampler(dataset, 4, shuffle=False, rank=0, world_size=4)
    with pytest.raises(FailureBudgetError, match="76 of 300 clips failed"):
        list(DataLoader(dataset, batch_sampler=sampler, collate_fn=collate))


def test_a_rank_that_meets_every_failure_over_many_shuffled_epochs_goes_on():
    """The bad rows are four fifths of one rank's share, and still only a tenth of all."""
    rows, ranks = 8000, 8
    counter = FailureCounter(0.25, np.zeros(rows, np.uint8), ranks)
    source = RowSource(rows, request=int, load=lambda requests: [{}])
    draw = random.Random(0)
    met = set()
    for _ in range(40):
        for number in draw.sample(range(rows), rows // ranks):
            error = "missing: no such file" if number % 10 == 0 else ""
            counter.add(number, error, source)
            met.add(number)
    assert sum(number % 10 == 0 for number in met) > 0.25 * rows / ranks


def count_one_rank(is_bad, rows, ranks, rank=0):
    """Count one unshuffled epoch of a rank. Return how many rows were loaded out of turn."""
    loaded = []

    def load(numbers):
        loaded.extend(numbers)
        return [DecodeError("missing", "a.mp4", "gone") if is_bad(each) else {} for each in numbers]

    counter = FailureCounter(0.25, np.zeros(rows, np.uint8), ranks)
    for number in range(rank, rows, ranks):
        error = "missing: gone" if is_bad(number) else ""
        counter.add(number, error, RowSource(rows, request=int, load=load))
    return len(loaded)


@pytest.mark.parametrize(("rows", "ranks"), [(1000, 32), (400, 8), (120, 8)])
def test_many_ranks_do_not_hide_a_bad_dataset(rows, ranks):
    with pytest.raises(FailureBudgetError):
        count_one_rank(lambda number: number > 0, rows, ranks, rank=3)
    with pytest.raises(FailureBudgetError):
        count_one_rank(lambda number: number // ranks % 3 > 0, rows, ranks, rank=3)


def test_a_small_share_with_bad_luck_goes_on_after_one_look_at_the_dataset():
    """Half of the first rank's rows fail, and no others."""
    assert 0 < count_one_rank(lambda number: number % 64 == 0, rows=1000, ranks=32) <= 200


@pytest.mark.parametrize("period", [5, 10, 20])
def test_the_search_for_a_good_row_falls_in_with_no_period(period):
    assert count_one_rank(lambda number: number < 50 or number % period == 0, 40_000, 1) < 10


@pytest.mark.parametrize("max_failed", [-0.1, 25, "many"])
def test_a_budget_that_is_no_share_is_refused(max_failed, paths):
    with pytest.raises(ConfigError, match="max_failed"):
        ClipDataset(paths("."), SPEC, max_failed=max_failed)


@pytest.mark.parametrize("rows_are_text", [False, True])
def test_a_packs_shard_that_has_vanished_is_no_bad_clip(rows_are_text, epoch, paths, tmp_path):
    make_pack(paths("." * 5), tmp_path / "pack", short_side=64)
    videos = [row["path"] for row in read_manifest(tmp_path / "pack")]
    if rows_are_text:  # as they are after a trip through JSON
        videos = [each.encode().decode() for each in videos]
    (tmp_path / "pack" / "shard-00001.tar").unlink()
    with pytest.raises(StorageError, match=r"shard-00001\.tar"):
        epoch(videos, max_failed=1)


def test_a_packs_shard_that_has_vanished_from_s3_is_no_bad_clip(s3, paths):
    make_pack(paths("." * 5), f"{s3.root}/pack", short_side=64)
    dataset = ClipDataset(f"{s3.root}/pack", SPEC)
    s3.bucket.Object("pack/shard-00001.tar").delete()
    assert dataset[0]["ok"]
    with pytest.raises(StorageError, match=r"shard-00001\.tar"):
        dataset[4]


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "deflated.zip", "parquet"])
def test_an_archive_that_has_vanished_is_no_bad_clip(kind, awkward, tmp_path):
    archive = pack(tmp_path / f"a.{kind}", {"a.mp4": (awkward / "plain.mp4").read_bytes()})
    dataset = ClipDataset(archive, SPEC)
    archive.unlink()
    with pytest.raises(StorageError, match=archive.name):
        dataset[0]


@pytest.mark.parametrize("on_nvdec", [False, True])
def test_a_lost_mount_is_no_bad_clip(on_nvdec, awkward, tmp_path, request):
    videos = [shutil.copy(awkward / "plain.mp4", tmp_path / f"{at}.mp4") for at in range(3)]
    samples = ClipDataset(videos, SPEC)
    if on_nvdec:
        request.getfixturevalue("standin")
        samples = DecodingLoader(samples, decoder="nvdec")
    videos.pop().unlink()
    assert [bool(sample["ok"]) for sample in samples] == [True, True, False]
    for video in videos:
        video.unlink()
    with pytest.raises(JobError, match="cannot see the videos"):
        list(samples)


def test_a_video_of_its_own_that_has_vanished_is_a_bad_clip(awkward, tmp_path):
    video = shutil.copy(awkward / "plain.mp4", tmp_path / "a.mp4")
    dataset = ClipDataset([video], SPEC, errors="raise")
    video.unlink()
    with pytest.raises(DecodeError, match="no such file"):
        dataset[0]
