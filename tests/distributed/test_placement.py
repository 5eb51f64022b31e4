"""Which GPU each actor gets. These are pure functions, so nothing here starts Ray."""

import pytest

from raypipe.distributed.placement import Hardware, place_actors, share_of_rank


@pytest.mark.parametrize(
    ("hardware", "options", "expected"),
    [
        (Hardware([], 0, 3), {}, "---"),
        (Hardware("0", 3, 1), {}, "000"),
        (Hardware("25", 2, 16), {}, "2525"),
        (Hardware("01", 7, 16), {"decoders_per_actor": 4}, "0101"),
        (Hardware("01", 7, 16), {"decoders_per_actor": 64}, "01"),
        (Hardware("01", 2, 6), {"hybrid": True}, "0101--"),
        (Hardware("0", 3, 2), {"hybrid": True}, "000"),
    ],
)
def test_one_actor_for_each_engine_or_else_each_core(hardware, options, expected):
    assert "".join(gpu or "-" for gpu in place_actors(hardware, **options)) == expected


def test_a_rank_keeps_to_the_gpu_that_ray_gave_it():
    assert share_of_rank(Hardware(list("0123"), 7, 16), ["2"], 0, 4) == (["2"], 7, 4)


@pytest.mark.parametrize(
    ("gpus", "ranks", "expected"),
    [
        ("0123", 2, [("02", 7), ("13", 7)]),
        ("01", 2, [("0", 7), ("1", 7)]),
        ("01", 4, [("0", 3), ("1", 3), ("0", 3), ("1", 3)]),
        ("0", 9, [("0", 1)] * 9),
    ],
)
def test_ranks_without_a_gpu_of_their_own_divide_the_nodes(gpus, ranks, expected):
    shares = [share_of_rank(Hardware(gpus, 7, 8), [], rank, ranks) for rank in range(ranks)]
    assert [(share.gpus, share.engines_per_gpu) for share in shares] == expected
    assert {share.cores for share in shares} == {max(1, 8 // ranks)}


def test_a_gpu_without_nvdec_leaves_a_rank_its_cores():
    assert place_actors(share_of_rank(Hardware([], 0, 8), ["0"], 1, 2)) == [None] * 4
