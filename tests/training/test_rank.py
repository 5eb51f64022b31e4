"""One rank's batches, over a pool that loads in this process and so needs no Ray."""

import pytest

from raypipe import ClipSpec, ConfigError
from raypipe.errors import FailureBudgetError
from tests.support.ranks import local_rank

SPEC = ClipSpec(sampler="random_frame", size=16, audio=None)


@pytest.fixture
def batches_of(awkward):
    def make(good, bad=0, max_failed=0.25, drop_last=False, identity="this stream"):
        paths = [awkward / "plain.mp4"] * good + [awkward / "empty.mp4"] * bad
        settings = {"max_failed": max_failed, "drop_last": drop_last, "identity": identity}
        return local_rank(paths, SPEC, shuffle=True, **settings)[0]

    return make


def contents(batches):
    return [(b["epoch"], b["row"].tolist(), b["frame_indices"].tolist()) for b in batches]


def test_the_failure_budget_is_a_share_of_the_rows(batches_of, caplog):
    seen = []
    with pytest.raises(FailureBudgetError, match=r"151 of 300 clips failed, over max_failed.* 50%"):
        seen.extend(batches_of(good=4, bad=296, max_failed=0.5))
    assert 150 - 4 < sum(int((~batch["ok"]).sum()) for batch in seen) <= 150
    assert len(caplog.messages) == 10
    assert len(list(batches_of(good=4, bad=296, max_failed=0.999))) == 300 // 4


def test_set_epoch_selects_the_order_and_the_draws(batches_of):
    batches = batches_of(10)
    epochs = [contents(batches) for _ in range(3)]
    assert [each[0][0] for each in epochs] == [0, 1, 2]
    assert epochs[0][0][1:] != epochs[1][0][1:]
    for epoch in (1, 1, 0, 2):
        batches.set_epoch(epoch)
        assert contents(batches) == epochs[epoch]
    for wrong in (-1, 1.5, "2", None):
        with pytest.raises(ConfigError, match="the epoch cannot be"):
            batches.set_epoch(wrong)


def test_set_epoch_keeps_a_position_that_was_just_loaded(batches_of):
    first, resumed = batches_of(10), batches_of(10)
    next(rest := iter(first))
    resumed.load_state_dict(first.state_dict())
    resumed.set_epoch(0)
    assert contents(resumed) == contents(rest)


def test_drop_last_drops_what_would_be_padded(batches_of):
    assert [batch["ok"].sum() for batch in batches_of(10)] == [4, 4, 2]
    dropping = batches_of(10, drop_last=True)
    assert [batch["ok"].sum() for batch in dropping] == [4] * len(dropping) == [4, 4]
    with pytest.raises(ConfigError, match="3 clips fill no step"):
        list(batches_of(3, drop_last=True))


def test_a_state_that_is_not_this_streams_is_refused(batches_of):
    batches = batches_of(10)
    own = batches.state_dict()
    wrong_values = [{"clips": 11}, {"clips": -1}, {"epoch": "1"}, {"epoch": 0.5}, {"version": 2}]
    others = [None, {}, {"model": 1}, {"data": own}, batches_of(10, identity="other").state_dict()]
    for state in [*others, *(own | each for each in wrong_values)]:
        with pytest.raises(ConfigError, match="state"):
            batches.load_state_dict(state)
    assert batches.state_dict() == own
