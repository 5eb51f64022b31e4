"""Damaged files on NVDEC: none passes that the CPU refuses, and no good file pays for one."""

import io
import random

import av
import numpy as np
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, DecodeError, VideoReader

SPEC = ClipSpec(frames=3, size=(48, 64), audio=None)


def noisy_clip(codec):
    """Moving noise gives large packets, in which damage has room to show."""
    noise = np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8)
    noise = noise.repeat(4, axis=0).repeat(4, axis=1)
    options = {"g": "20", "bf": "2", "preset": "fast", "x265-params": "log-level=error"}
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream(codec, 25, options, height=144, width=192)
        for number in range(40):
            picture = noise[number : number + 144, 3 * number : 3 * number + 192].copy()
            picture[:48] = noise[100:148, :192] * (number + 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode(None))
    return file.getvalue()


def damaged_copies(data, count, seed):
    """Yield the file's bytes, with some overwritten at a random place in one video packet."""
    with av.open(io.BytesIO(data)) as container:
        packets = [(each.pos, each.size) for each in container.demux(video=0) if each.size > 60]
    draw = random.Random(seed)
    for _ in range(count):
        start, size = draw.choice(packets)
        length = min(draw.choice([1, 8, 200]), size // 2)
        at = start + draw.randrange(12, size - length)
        yield data[:at] + draw.randbytes(length) + data[at + length :]


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_nvdec_passes_no_other_pixels_for_a_file_that_the_cpu_refuses(codec, nvdec):
    whole = noisy_clip(codec)
    on_cpu, on_nvdec = (ClipLoader(SPEC, each, arrays="numpy") for each in ("cpu", nvdec))
    intact = on_nvdec(whole)["video"]
    refused = 0
    passed_wrongly = []
    for number, data in enumerate(damaged_copies(whole, 160 if codec == "libx265" else 60, seed=0)):
        (verdict,) = on_cpu.map([data])
        if isinstance(verdict, DecodeError):
            refused += 1
            (outcome,) = on_nvdec.map([data])
            if not isinstance(outcome, DecodeError) and (outcome["video"] != intact).any():
                passed_wrongly.append(number)
    assert refused >= 5
    assert passed_wrongly == []


def test_damage_in_a_frame_that_was_not_asked_for_is_found(nvdec, bad_reference):
    reader = VideoReader(bad_reference, nvdec)
    for number in (26, 40):
        with pytest.raises(DecodeError, match=f"frame {number} is damaged, or depends"):
            reader.get_batch([60, number])


def test_reading_in_order_stops_before_the_first_frame_that_damage_reaches(nvdec, bad_reference):
    frames = []
    with pytest.raises(DecodeError, match="frame 26 is damaged, or depends"):
        frames.extend(VideoReader(bad_reference, nvdec))
    assert len(frames) == 26


def test_a_pack_refuses_such_a_file(nvdec, bad_reference, awkward, tmp_path):
    pytest.importorskip("pyarrow")  # `make gpu-check` runs without it.
    from tests.support.executors import make_pack

    rows = [{"key": "good", "path": awkward / "plain.mp4", "end": 1.06}]
    # The span ends with frame 26, so the damaged frame itself is not packed.
    rows.append({"key": "bad", "path": bad_reference, "end": 1.02})
    report = make_pack(rows, tmp_path / "pack", nvdec)
    assert (report.clips_by_decoder, report.failures_by_kind) == ({"nvdec": 1}, {"unreadable": 1})


def test_a_good_clips_bytes_do_not_depend_on_its_neighbours(nvdec, bad_reference, awkward):
    loader = ClipLoader(SPEC, nvdec)
    good = [awkward / name for name in ("plain.mp4", "b_frames.mp4", "hevc.mp4")]
    alone = [loader(path)["video"] for path in good]
    outcomes = list(loader.map([*good, bad_reference] * 6, threads=4))
    assert [each.kind for each in outcomes[3::4]] == ["unreadable"] * 6
    del outcomes[3::4]
    assert np.unique([each["decoder"] for each in outcomes]).tolist() == ["nvdec"]
    assert all(map(torch.equal, alone * 6, (each["video"] for each in outcomes)))
