"""Several views of one clip."""

import numpy as np
import pytest
from pydantic import ValidationError

from raypipe import ClipDataset, ClipLoader, ClipSpec, ConfigError, collate
from raypipe.clips.chunks import chunk_seconds
from raypipe.decode.demux.video_track import VideoTrack
from tests.support.media import Clip, Video, beep_seconds, numbers_in

VIEWS = {
    "slow": {"fps": 2, "frames": 4, "size": (48, 64), "augment": {"normalize": True}},
    "fast": {"fps": 25, "frames": 40, "size": 40, "interpolation": "bicubic"},
    "test": {"sampler": "window", "frames": 2, "windows": 2, "position": "center", "crops": 3},
}


def test_each_view_is_what_its_own_spec_gives(awkward, decoder):
    sample = ClipLoader(ClipSpec(views=VIEWS, size=24), decoder)(awkward / "plain.mp4")
    assert sample["decoder"] == decoder
    assert "video" not in sample
    for name, settings in VIEWS.items():
        alone = ClipLoader(ClipSpec(**{"size": 24} | settings), decoder)(awkward / "plain.mp4")
        for key in ("video", "timestamps", "frame_indices", "frame_valid"):
            assert sample[f"{key}_{name}"].equal(alone[key]), (name, key)


def test_no_packet_is_decoded_twice(make_clip, monkeypatch):
    path = make_clip(Clip("a.mp4", video=Video(b_frames=2), audio=None))
    fed, decode = [], VideoTrack.decode
    monkeypatch.setattr(
        VideoTrack,
        "decode",
        lambda self, run, damaged: fed.extend(run) or decode(self, run, damaged),
    )
    ClipLoader(ClipSpec(views=VIEWS, size=24, audio=None), "cpu")(path)
    assert len(fed) == len(set(fed)) > 40


def test_views_draw_apart_unless_they_share(awkward):
    views = {
        "a": {},
        "b": {},
        "frames": {"same_frames_as": "a", "size": 16},
        "slow": {"same_frames_as": "a", "every_nth_frame": 4, "same_crop_as": "a"},
    }
    augment = {"random_resized_crop": True, "flip": 0.5}
    spec = ClipSpec(sampler="segments", frames=8, size=32, augment=augment, views=views)
    alone = ClipSpec(sampler="segments", frames=8, size=32, augment=augment, views={"b": {}})
    for epoch in range(4):
        sample = ClipLoader(spec, "cpu")(awkward / "plain.mp4", epoch)
        assert not sample["frame_indices_a"].equal(sample["frame_indices_b"])
        assert sample["frame_indices_a"].equal(sample["frame_indices_frames"])
        assert not sample["crop_box_a"].equal(sample["crop_box_frames"])
        assert sample["video_slow"].equal(sample["video_a"][::4])
        assert sample["video_b"].equal(
            ClipLoader(alone, "cpu")(awkward / "plain.mp4", epoch)["video_b"]
        )


def test_the_audio_follows_the_windows_of_one_view(make_clip):
    path = make_clip(Clip("a.mp4"))
    views = {"all": {}, "middle": {"sampler": "window", "frames": 25, "position": "center"}}
    for audio_view, beep in [(None, 1.5), ("middle", 0.5)]:
        spec = ClipSpec(views=views, size=(48, 64), audio="waveform", audio_view=audio_view)
        sample = ClipLoader(spec, "cpu")(path)
        assert beep_seconds(sample["audio"]) == pytest.approx(beep, abs=0.005)
        assert numbers_in(sample["video_middle"]) == list(range(25, 50))


def test_one_view_may_have_motion(make_clip):
    path = make_clip(Clip("a.mp4"))
    motion = {"frames": 3, "size": 64, "motion_vectors": True, "flow": "dis"}
    sample = ClipLoader(ClipSpec(views={"rgb": {"size": 32}, "moving": motion}), "cpu")(path)
    alone = ClipLoader(ClipSpec(**motion), "cpu")(path)
    assert "flow_rgb" not in sample
    for key in ("motion_vectors", "motion_valid", "flow", "flow_confidence"):
        assert sample[f"{key}_moving"].equal(alone[key])


def test_a_failed_clip_has_every_view(awkward):
    spec = ClipSpec(views=VIEWS, size=24, pad="error", metadata=True)
    good, bad = ClipDataset([awkward / "plain.mp4", awkward / "empty.mp4"], spec)
    assert {k: np.shape(v) for k, v in good.items()} == {k: np.shape(v) for k, v in bad.items()}
    assert not collate([good, bad])["video_test"][1].any()


def test_a_spec_survives_being_written_out():
    views = VIEWS | {"copy": {"same_frames_as": "test"}}
    spec = ClipSpec(views=views, size=24, augment={"time_mask": 4, "layout": "CTHW"})
    assert (
        ClipSpec(**spec.model_dump())
        == ClipSpec.model_validate_json(spec.model_dump_json())
        == spec
    )


def test_a_column_is_never_replaced_by_a_view(awkward):
    loader = ClipLoader(ClipSpec(views={"id": {"size": 8}}), "cpu")
    with pytest.raises(ConfigError, match="'video_id'"):
        loader({"path": awkward / "plain.mp4", "video_id": "abc"})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"views": {}}, "views"),
        ({"views": ["a"]}, "views"),
        ({"views": {"a.b": {}}}, "'a.b'"),
        ({"views": {"a": {"audio": "ast"}}}, "'audio'"),
        ({"views": {"a": {"frames": 0}}}, "frames"),
        ({"views": {"a": {"stride": 2}}}, "stride"),
        ({"views": {"a": {"augment": {"time_mask": 3}}}}, "mask"),
        ({"views": {"a": {"same_frames_as": "b"}, "b": {}}}, "same_frames_as"),
        ({"views": {"a": {}, "b": {"same_frames_as": "a", "frames": 3}}}, "frames"),
        ({"views": {"a": {}, "b": {"same_crop_as": "a"}}}, "same_crop_as"),
        ({"views": {"a": {"every_nth_frame": 2}}}, "every_nth_frame"),
        ({"views": {"a": {}}, "audio_view": "b"}, "audio_view"),
        ({"views": {"a": {"frames": 2}}, "frames": 0}, "views"),
    ],
)
def test_views_that_make_no_sense_are_refused_by_name(settings, named):
    with pytest.raises(ValidationError) as refusal:
        ClipSpec(**settings)
    (error,) = refusal.value.errors()
    assert named in f"{error['loc']} {error['msg']}"


def test_a_view_takes_what_does_not_contradict_its_own_settings():
    views = {"a": {}, "b": {"sampler": "segments", "buckets": ["8x8"]}, "c": {"fps": 2}}
    spec = ClipSpec(sampler="window", stride=2, frames=4, position="center", size=32, views=views)
    found = [(e.frames, e.position, e.stride, e.size) for e in spec.views.values()]
    assert found == [(4, "center", 2, 32), (4, "center", None, None), (4, "center", None, 32)]
    for unused in ({"size": 64}, {"frames": 8}, {"fps": 1}):
        with pytest.raises(ValidationError, match=f"{next(iter(unused))} has no effect"):
            ClipSpec(views={"a": {"fps": 8, "frames": 64, "size": 384}}, **unused)


def test_chunks_keep_every_views_rate():
    spec = ClipSpec(views={"a": {"fps": 1}, "b": {"fps": 1.5}}, audio=None)
    assert [chunk_seconds(spec, each, rows=1) for each in (3.0, 5.0, "auto")] == [2, 4, 60]
    with pytest.raises(ConfigError, match="only every 2 s"):
        chunk_seconds(spec, 1.0, rows=1)
    assert chunk_seconds(ClipSpec(fps=2, frame_count="4k+1"), "auto", rows=1) is None


def test_frame_size_follows_a_video_transform(awkward):
    view = {"short_side": 24, "size": None, "video_transform": lambda video: video[..., :20]}
    spec = ClipSpec(views={"a": view}, augment={"layout": "THWC"})
    assert ClipLoader(spec, "cpu")(awkward / "plain.mp4")["frame_size_a"].tolist() == [24, 20]
