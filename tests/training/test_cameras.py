"""Three cameras and a separate WAV file. These need no pyarrow, so `make gpu-check` runs them."""

from raypipe import ClipDataset, DecodingLoader
from tests.support.cameras import assert_in_step, camera_row, camera_spec, samples_in


def test_a_dataset_keeps_cameras_and_sound_in_step(make_clip, decoder):
    row = camera_row(make_clip)
    rows = [row | {"key": str(at)} for at in range(3)]
    samples = list(ClipDataset(rows, camera_spec(), decoder=decoder, errors="raise"))
    for sample in samples:
        assert_in_step(sample)
        assert sample["decoder"] == decoder
    assert len({int(each["frame_indices_front"][0]) for each in samples}) > 1


def test_a_trainer_decodes_every_camera(make_clip, nvdec):
    row = camera_row(make_clip)
    dataset = ClipDataset([row, row | {"key": "b"}], camera_spec(), decoder="nvdec")
    (batch,) = DecodingLoader(dataset, batch_size=2)
    assert batch["decoder"] == ["nvdec"] * 2
    for sample in samples_in(batch):
        assert_in_step(sample)
