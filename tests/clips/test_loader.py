"""The loader's own mechanics: the ordered map, plans as values, and blanks."""

import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from raypipe import ClipDataset, ClipLoader, ClipSpec, ConfigError, collate
from raypipe.arrays import as_numpy
from raypipe.clips.ordered_map import ordered_map
from raypipe.clips.row_files import RowFile
from raypipe.clips.sampling import select_frames
from raypipe.clips.spans import IndexedFile
from raypipe.clips.video import plan_video
from raypipe.decode.decoder import Decoder, Frames
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.forwarder import Forwarder
from raypipe.decode.nvdec import backend
from raypipe.decode.nvdec.plan import NvdecPlan
from raypipe.decode.nvdec.support import capability_table
from raypipe.sample import ClipRequest
from tests.support.media import Clip, Video, numbers_in

SMALL = {"frames": 2, "size": 32, "audio": None}


def test_map_refuses_no_threads():
    with pytest.raises(ConfigError, match="threads should be at least 1"):
        ClipLoader().map(["a.mp4"], threads=0)


def test_ordered_map_keeps_the_order_and_its_bound():
    started, third_is_done = [], threading.Event()

    def work(number):
        started.append(number)
        if number == 0:
            assert third_is_done.wait(60)
        if number == 2:
            third_is_done.set()
        return -number

    for number, future in ordered_map(work, range(20), max_in_flight=3):
        assert future.result() == -number
        assert len(started) <= number + 3
    assert sorted(started) == list(range(20))


def test_ordered_map_takes_up_items_that_come_after_a_gap():
    queue = [0, 1]

    class Refilling:
        def __iter__(self):
            return self

        def __next__(self):
            if not queue:
                raise StopIteration
            return queue.pop(0)

    results = ordered_map(str, Refilling(), max_in_flight=4)
    assert next(results)[0] == 0
    queue += [2, 3]
    assert [number for number, _ in results] == [1, 2, 3]


def sent_to_a_trainer(path, spec):
    """Return the pickle of what a process that only plans gives for a file's video."""
    request = ClipRequest({"key": "a", "path": str(path)})
    forwarder = Forwarder(Decoder(0, table=capability_table(0)))
    with MediaFile(path, audio=False) as media:
        video = IndexedFile(RowFile(spec, request.row), media.video.index)
        selection = select_frames(spec, request, {"": video})
        plan = plan_video(spec, request, media.video, selection).decode
        return pickle.dumps(forwarder.decode(plan))


def test_a_pickled_plan_gives_the_same_frames_without_its_file(awkward, truth, nvdec):
    spec = ClipSpec(sampler="segments", frames=3, size=48, audio=None, augment={"flip": 0.5})
    for path in (awkward / name for name in truth if not truth[name]["error"]):
        frames = pickle.loads(sent_to_a_trainer(path, spec))
        if isinstance(frames, NvdecPlan):
            frames = Frames.of_nvdec(backend.decode_frames(frames))
        expected = ClipLoader(spec, nvdec)({"key": "a", "path": path})
        assert frames.decoder == expected["decoder"], path.name
        assert np.array_equal(as_numpy(frames.pixels()), expected["video"]), path.name


def test_a_pickled_plan_holds_only_the_packets_that_it_needs(make_clip, nvdec):
    path = make_clip(Clip("a.mp4", video=Video("mpeg4", gop=5), audio=None))
    data = sent_to_a_trainer(path, ClipSpec(frames=1, size=None, audio=None))
    assert len(data) < path.stat().st_size / 5
    (pixels,) = backend.decode_frames(pickle.loads(data))
    assert numbers_in(pixels.hand_over()) == [37]


class Lookup:
    """Returns views of its own table, needs the row's span, and changes the video's shape."""

    def __init__(self):
        self.table, self.seen = torch.arange(1.0, 7.0).reshape(3, 2), []

    def __call__(self, sample):
        self.seen.append(sample["video"].shape)
        added = {"target": self.table[sample["label"]], "seconds": sample["end"] - sample["start"]}
        added["tokens"] = {"ids": self.table[0], "text": "a dog"}
        return sample | added | {"video": sample["video"][:, 0]}


@pytest.fixture
def rows(awkward):
    names = ["empty.mp4", "plain.mp4", "vfr.mp4"]
    return [
        {"path": awkward / name, "label": at, "start": 1, "end": 2} for at, name in enumerate(names)
    ]


def test_a_failed_clip_leaves_a_transforms_table_alone(rows):
    lookup = Lookup()
    dataset = ClipDataset(rows, ClipSpec(**SMALL | {"size": None}, transform=lookup))
    failed, *good = dataset
    assert [each["target"].tolist() for each in good] == [[3, 4], [5, 6]]
    assert lookup.table.flatten().tolist() == [1, 2, 3, 4, 5, 6]
    assert set(lookup.seen) == {(2, 3, 240, 320)}  # It never saw a generated clip.
    assert (failed.keys(), failed["ok"], failed["seconds"]) == (good[0].keys(), False, 0)
    assert (failed["tokens"]["ids"].tolist(), failed["tokens"]["text"]) == ([0, 0], "")
    assert collate([failed])["video"].shape == (1, 2, 240, 320)
    assert default_collate([failed, *good])["target"].tolist() == [[0, 0], [3, 4], [5, 6]]


@pytest.mark.parametrize("setting", ["sampler", "video_transform", "transform", "flow"])
@pytest.mark.parametrize("error", [KeyError("mine"), OSError("mine"), SystemExit(3)])
def test_an_error_in_user_code_names_it_and_the_clip(setting, error, awkward):
    def user_code(*arguments):
        raise error

    error.__notes__ = []
    loader = ClipLoader(ClipSpec(**SMALL, **{setting: user_code}), "cpu")
    expected = RuntimeError if isinstance(error, SystemExit) else type(error)
    with pytest.raises(expected, match=rf"the {setting}.*user_code.* on clip plain \(/"):
        next(loader.map([awkward / "plain.mp4"]))


@pytest.mark.parametrize("setting", ["sampler", "video_transform", "transform", "flow"])
def test_no_user_code_runs_when_no_clip_loads(setting, rows):
    def user_code(*arguments):
        pytest.fail("it was run on a fake clip")

    blank = ClipLoader(ClipSpec(**SMALL, **{setting: user_code}), "cpu").blank(rows[0])
    assert (blank["video"].shape, blank["video"].any(), blank["label"]) == (
        (2, 3, 32, 32),
        False,
        0,
    )
