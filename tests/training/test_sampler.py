"""Buckets, weights and resuming, in the order that `stream` and `ClipSampler` share."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

from raypipe import ClipDataset, ClipSampler, ClipSpec, ConfigError, collate
from raypipe.training.order import PADDING, Order, Position
from raypipe.worker.executor import LocalExecutor
from tests.support.media import Clip, Video

SPEC = ClipSpec(sampler="random_frame", buckets=[(16, 24), (24, 16)], audio=None)


@pytest.fixture
def rows(make_clip, awkward):
    wide, tall = (
        make_clip(Clip("a.mp4", video=Video(clockwise=turn), audio=None)) for turn in (0, 90)
    )
    paths = [wide] * 7 + [tall] * 4 + [awkward / "empty.mp4"]
    return [{"key": f"k{at}", "path": path, "label": at // 10} for at, path in enumerate(paths)]


def steps(start, ranks, rows, **settings):
    orders = [Order(rows, 0, rank=at, world_size=ranks, **settings) for at in range(ranks)]
    found = list(zip(*(order.rest_of_epoch(start) for order in orders), strict=True))
    assert {order.count_steps(start) for order in orders} == {len(found)}
    return found


def draws_in(found):
    return [draw for step in found for batch in step for draw in batch.draws if draw.row != PADDING]


@pytest.mark.parametrize("seed", range(30))
def test_every_step_has_one_bucket_and_resumes_exactly(seed):
    draw = random.Random(seed)
    rows, ranks, size = draw.randint(1, 80), draw.randint(1, 3), draw.randint(1, 5)
    of_row = np.array([draw.choice([0, 0, 0, 1, 2]) for _ in range(rows)])
    weights = np.full(rows, 1 / rows) if seed % 2 else None
    fixed = {"shuffle": True, "drop_last": False, "buckets": of_row, "weights": weights}
    whole = steps(Position(3), ranks, rows, batch_size=size, **fixed)
    assert all(len({of_row[row] for row, _ in draws_in([step])}) == 1 for step in whole)
    assert all(len(batch.draws) == size for step in whole for batch in step)
    assert len(set(draws_in(whole))) == rows
    assert seed % 2 or sorted(row for row, _ in draws_in(whole)) == list(range(rows))

    cut = draw.randrange(len(whole))
    after = whole[cut][0].after
    assert steps(after, ranks, rows, batch_size=size, **fixed) == whole[cut + 1 :]
    others = steps(after, ranks + 1, rows, batch_size=size + 2, **fixed)
    assert sorted(draws_in(others)) == sorted(draws_in(whole[cut + 1 :]))


def contents(dataset, sampler, workers=0):
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, num_workers=workers)
    return [(each["row"].tolist(), each["frame_indices"].tolist()) for each in loader]


def test_a_data_loader_gets_batches_of_one_bucket(rows):
    dataset, seen = ClipDataset(rows, SPEC), []
    samplers = [ClipSampler(dataset, 2, rank=rank, world_size=2) for rank in range(2)]
    loaders = [DataLoader(dataset, batch_sampler=each, collate_fn=collate) for each in samplers]
    for batch in (batch for step in zip(*loaders, strict=True) for batch in step):
        good = batch["row"][batch["ok"]].tolist()
        assert len(batch["ok"]) == 2
        assert all(batch["video"].shape[-2:] == SPEC.buckets[row >= 7] for row in good)
        seen += good
    assert sorted(seen) == list(range(11))


def test_a_sampler_resumes_with_the_same_draws(rows):
    dataset = ClipDataset(rows, SPEC)
    first, resumed = (ClipSampler(dataset, 3, weights="balanced") for _ in range(2))
    earlier = contents(dataset, first)
    dataset.set_epoch(1)
    whole = contents(dataset, first, workers=1)
    assert whole != earlier
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict(2))))
    resumed.set_epoch(1)
    assert contents(dataset, resumed, workers=1) == whole[2:]
    assert contents(dataset, resumed) == whole
    with pytest.raises(ConfigError, match="another manifest's, seed's or order's"):
        ClipSampler(dataset, 3).load_state_dict(first.state_dict(2))


def test_sizes_that_are_known_open_no_video(rows, monkeypatch):
    monkeypatch.delattr(LocalExecutor, "start_worker")
    sizes = [{"source_height": 9 + at % 2 * 9, "source_width": 12} for at in range(12)]
    dataset = ClipDataset([row | size for row, size in zip(rows, sizes, strict=True)], SPEC)
    batches = [[draw.row for draw in batch] for batch in ClipSampler(dataset, 6, shuffle=False)]
    assert batches == [list(range(0, 12, 2)), list(range(1, 12, 2))]


@pytest.mark.parametrize(
    ("weights", "shares"), [("balanced", [1 / 3] * 3), ("w", [0, 90 / 120, 30 / 120])]
)
def test_rows_are_drawn_by_weight(awkward, weights, shares):
    kinds = [("a", 0)] * 900 + [("b", 1)] * 90 + [("c", "3")] * 10
    path = str(awkward / "plain.mp4")
    rows = [{"key": str(at), "path": path, "label": k, "w": w} for at, (k, w) in enumerate(kinds)]
    sampler, counts = ClipSampler(ClipDataset(rows), 100, weights=weights), Counter()
    for epoch in range(10):
        sampler.set_epoch(epoch)
        counts.update(kinds[row][0] for batch in sampler for row, _ in batch)
    assert [counts[label] / 10_000 for label in "abc"] == pytest.approx(shares, abs=0.02)


@pytest.mark.parametrize(
    ("cell", "settings", "message"),
    [
        (1, {"weights": "ww"}, "no column 'ww'"),
        (-1, {"weights": "w"}, "row a has -1"),
        ("x", {"weights": "w"}, "row a has 'x'"),
        (0, {"weights": "w"}, "all 0"),
        (1, {"weights": "balanced"}, "no column 'label'"),
        (1, {"weights": "w", "shuffle": False}, "shuffle"),
        (1, {"rank": 2, "world_size": 2}, "rank"),
    ],
)
def test_bad_arguments_are_refused(awkward, cell, settings, message):
    dataset = ClipDataset([{"key": "a", "path": awkward / "plain.mp4", "w": cell}])
    with pytest.raises(ConfigError, match=message):
        ClipSampler(dataset, **settings)


def test_a_state_resumes_after_videos_with_clashing_keys_have_moved(tmp_path):
    def sampler_in(folder):
        rows = [{"key": "clip.1", "path": f"{folder}/{name}.mp4"} for name in "abcd"]
        return ClipSampler(ClipDataset(rows, errors="raise"), 2)

    first, moved = sampler_in(tmp_path / "here"), sampler_in(tmp_path / "there")
    moved.load_state_dict(first.state_dict(1))
    assert list(moved) == list(first)[1:]
