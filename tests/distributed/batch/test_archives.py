"""Jobs, surveys and streams over datasets as they are shipped."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from raypipe import ClipDataset, ClipSpec, read_shards
from tests.support.archives import pack
from tests.support.jobs import (
    SMALL,
    WITHOUT_RAY,
    failures_in,
    helper,
    raypipe,
    results_in,
    snapshot,
)
from tests.support.shards import unfinish

NAMES = ["plain.mp4", "b_frames.avi", "no_audio.mp4", "av1.mp4", "vfr.mp4", "web_page.mp4"]


@pytest.fixture
def files(awkward):
    return {name: (awkward / name).read_bytes() for name in NAMES}


def test_a_job_over_archives_on_s3_resumes_to_the_same_bytes(files, awkward, s3, tmp_path):
    kinds = ["tar", "tar.gz", "deflated.zip"]
    for number, kind in enumerate(kinds):
        members = {f"top/{number}/{name}": data for name, data in files.items()}
        s3.bucket.put_object(
            Key=f"in/a.{kind}", Body=pack(tmp_path / f"a.{kind}", members).read_bytes()
        )
    (manifest := tmp_path / "m.txt").write_text(
        "".join(f"{number}/{name}\n" for name in NAMES for number in range(len(kinds)))
    )
    out = tmp_path / "out"
    arguments = ("run", manifest, out, *SMALL, "--root", f"{s3.root}/in")
    raypipe(*arguments, program=WITHOUT_RAY)
    whole = results_in(out)
    for shard in range(4, 18):
        unfinish(out, shard)
    index = snapshot(out / "_index")
    raypipe(*arguments, program=WITHOUT_RAY)
    assert results_in(out) == whole
    assert snapshot(out / "_index") == index
    assert failures_in(out)[0]["path"] == f"{s3.root}/in/a.tar::top/0/web_page.mp4"

    loose = ClipDataset(NAMES[:-1], ClipSpec(frames=4, size=(48, 64)), root=awkward)
    for at, sample in enumerate(samples := list(read_shards(out))):
        for name in ("video", "audio"):
            assert np.array_equal(sample[name], loose[at // len(kinds)][name])
    assert len(samples) == 15


def test_a_survey_is_a_manifest(files, truth, tmp_path):
    archive, census = pack(tmp_path / "a.tar.gz", files), tmp_path / "census.parquet"
    counts = json.loads(raypipe("probe", archive, "--write", census, "--json").stdout)
    assert [counts[name] for name in ("files", "readable", "broken", "silent")] == [6, 5, 1, 2]
    assert counts["codecs"]["av1"] == 1
    assert "this GPU does not decode av1 as yuv420p" in counts["nvdec_fallbacks"]
    rows = pq.read_table(census).to_pylist()
    assert [row["source_frames"] for row in rows[:5]] == [
        len(truth[e]["frame_numbers"]) for e in NAMES[:5]
    ]
    assert "web page" in rows[5]["source_error"]
    dataset = ClipDataset(census, ClipSpec(frames=1, size=32))
    assert [sample["ok"] for sample in dataset] == [True] * 5 + [False]
    page = tmp_path / "page.html"
    raypipe("preview", archive, "--page", page)
    assert "6 rows, of which 1 failed" in page.read_text()


@pytest.mark.ray
@pytest.mark.slow
def test_a_survey_on_a_cluster(files, shared_head, tmp_path):
    archive = pack(tmp_path / "a.tar.gz", files)
    on_actors = raypipe("probe", archive, "--json", environment=shared_head.environment)
    assert json.loads(on_actors.stdout) == json.loads(raypipe("probe", archive, "--json").stdout)


@pytest.mark.ray
@pytest.mark.slow
def test_a_job_and_a_stream_over_parquet_and_tables(files, shared_head, tmp_path):
    parquet, archive = (pack(tmp_path / f"a.{kind}", files) for kind in ("parquet", "tar.gz"))
    options = {"program": helper("shipped"), "environment": shared_head.environment}
    printed = raypipe(parquet, archive, tmp_path / "out", **options).answers
    keys = [name.partition(".")[0] for name in NAMES[:5]]
    assert list(map(json.loads, printed)) == [keys] * 3
    columns = pq.read_schema(tmp_path / "out" / "shard-00000.parquet").names
    assert not [name for name in columns if name.startswith("manifest_")]
