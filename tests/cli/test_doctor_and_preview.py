"""`raypipe doctor`, `raypipe preview`, and the check that `auto` makes."""

import base64
import io
import itertools
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from raypipe import ClipLoader
from raypipe.cli import doctor
from raypipe.decode.nvdec import backend, check
from tests.support.jobs import raypipe, write_manifest
from tests.support.media import numbers_in


def findings(expect=0, **environment):
    return json.loads(raypipe("doctor", "--json", expect=expect, environment=environment).stdout)


def test_doctor_compares_the_decoders(nvdec, request):
    over_standin = "standin" in request.node.name
    found = findings(
        **request.getfixturevalue("standin").environment(ENGINES=3, AV1=0) if over_standin else {}
    )
    gpu = "\n".join(each["detail"] for each in found if each["subject"] == "GPU 0")
    assert all(f"{name}: the CPU's frames" in gpu for name in ("H.264", "HEVC 10-bit", "VP9"))
    assert not over_standin or ("3 NVDEC engines" in gpu and "AV1" in gpu.splitlines()[-1])


def test_doctor_does_not_fail_for_lack_of_ray(monkeypatch):
    monkeypatch.setattr(doctor, "_version", lambda package: "" if package == "ray" else "1")
    findings = {each.subject: each.level for each in itertools.islice(doctor.examine(), 3)}
    assert findings == {"machine": "ok", "av": "ok", "ray": "note"}


def test_doctor_outlives_a_driver_that_crashes(standin, monkeypatch):
    for name, value in standin.environment(CRASH_WIDTH=-1).items():
        monkeypatch.setenv(name, value)
    last = list(doctor._gpus())[-1]
    assert (last.level, last.subject) == ("FAIL", "GPU 0")
    assert "--decoder cpu" in last.remedy


@pytest.mark.parametrize(
    ("torch", "torchaudio", "error", "level"),
    [
        ("2.14.1", "2.11.1", "", "ok"),
        ("2.9.1+cu128", "2.9.0", "", "ok"),
        ("2.10.0", "2.9.1", "", "FAIL"),
        ("2.13.0+cpu", "2.11.1", "OSError: undefined symbol", "FAIL"),
    ],
)
def test_doctor_on_torch_and_torchaudio(torch, torchaudio, error, level, monkeypatch):
    monkeypatch.setattr(doctor, "_version", {"torch": torch, "torchaudio": torchaudio}.get)
    monkeypatch.setattr(doctor.driver, "run_isolated", lambda *_: ([], error))
    (finding,) = doctor._torch()
    assert (finding.level, "pip install" in finding.remedy) == (level, level == "FAIL")


@pytest.mark.parametrize("spoil", [lambda rgb: rgb.flip(1), lambda rgb: rgb.roll(1, 0)])
def test_auto_does_not_trust_an_nvdec_that_gives_other_pictures(
    spoil, standin, awkward, monkeypatch
):
    decode = backend.decode_frames
    check.quick_check.cache_clear()
    with monkeypatch.context() as patch:
        spoilt = lambda *given: [backend.GpuPixels(spoil(decode(*given)[0].tensor), None)]  # noqa: E731
        patch.setattr(backend, "decode_frames", spoilt)
        assert "failed its check" in ClipLoader().prepare()
        assert ClipLoader()(awkward / "plain.mp4")["decoder"] == "cpu"
    check.quick_check.cache_clear()
    assert ClipLoader()(awkward / "plain.mp4")["decoder"] == "nvdec"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.pictures = set(), "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            data = base64.b64decode(source.removeprefix("data:image/jpeg;base64,"), validate=True)
            self.pictures.append(np.asarray(Image.open(io.BytesIO(data))))

    def handle_data(self, data):
        self.text += data


def test_preview_of_a_manifest(awkward, tmp_path):
    label = '<script>alert("a")</script>&'
    rows = [{"path": awkward / "plain.mp4", "label": label}, {"path": "<b>gone.mp4"}]
    raypipe(
        *("preview", write_manifest(tmp_path / "m.jsonl", rows), "--frames=4", "--size=120x160"),
        *("--set=clip.augment={normalize: true, layout: CTHW}", "--page", tmp_path / "a.html"),
        *("--set=clip.motion_vectors=true", "--set=clip.flow=dis"),
    )
    page = Page(tmp_path / "a.html")
    assert numbers_in(np.stack(page.pictures[:4])) == [9, 28, 46, 65]
    assert len(page.pictures) == 4 + 4 + 3 + 3 + 1
    assert all(text in page.text for text in (label, "<b>gone.mp4", "missing", "1.12 s #28"))
    assert not page.tags & {"script", "b", "link"}


def test_preview_shows_every_view_and_crop(awkward, tmp_path):
    views = "{a: {frames: 2, crops: 3}, b: {frames: 1, max_pixels: 900, augment: {layout: CTHW}}}"
    settings = [
        f"clip.views={views}",
        "clip.metadata=true",
        "clip.audio={kind: waveform, channels: stereo}",
    ]
    page = tmp_path / "page.html"
    raypipe(
        "preview", awkward / "plain.mp4", "--page", page, *(f"--set={each}" for each in settings)
    )
    text = page.read_text()
    assert (text.count("<h3>video_a: uint8 (2, 3, 224, 224)"), text.count("<h3>video_b:")) == (3, 1)
    assert text.count("<h3>audio: float32 (2, ") == 3
    assert "frame_size_b: [25, 34]" in text
    assert "source_fps: 25.0" in text
