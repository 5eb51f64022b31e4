"""Which rows an append takes for new, and which runs it refuses."""

import json

import pytest

from raypipe import ClipSpec, ConfigError, Job
from raypipe.config import ManifestOptions
from raypipe.job import append
from raypipe.job.layout import layout_of_run
from raypipe.job.report import report_of
from raypipe.job.schema import schema_after
from raypipe.manifest import ManifestReader
from raypipe.shards.output import Output
from raypipe.shards.records import RecordFormat
from raypipe.storage.folder import open_folder
from tests.support.shards import manifest_of, unfinish, write_shards

SPEC = ClipSpec(frames=1, size=16, audio=None, transform=lambda e: None if e["n"] == 2 else e)
JOB = Job(manifest="m", clip=SPEC, append=True)


@pytest.fixture(params=["parquet", "webdataset"])
def old(request, tmp_path, awkward):
    """The rows of a finished job: a sample, a failure, a dropped one and another sample."""
    rows = [
        {"key": key, "path": str(awkward / "plain.mp4"), "n": n} for n, key in enumerate("abcd")
    ]
    rows[1]["path"] = "/gone.mp4"
    write_shards(tmp_path, awkward, rows, SPEC, format=request.param, shard_size=2)
    return rows


def new(key):
    return {"key": key, "path": f"/{key}.mp4", "n": 9}


def match(out, rows, job=JOB):
    unfinished, added = append.KnownRows(job, Output.open(out), manifest_of(rows)).match()
    return [(part.first_shard, own.columns["key"]) for part, own in unfinished], added.columns[
        "key"
    ]


def test_only_unknown_keys_are_new_in_any_order(old, tmp_path, caplog):
    assert match(tmp_path, [new("x"), *reversed(old), new("y")]) == ([], ["x", "y"])
    assert match(tmp_path, [new("z")]) == ([], ["z"])
    assert not caplog.text


def test_a_part_that_was_cut_short_is_found_in_a_manifest_that_has_grown(old, tmp_path):
    added = manifest_of([new("x"), new("y")])
    match(tmp_path, old)
    append.add_part(Output.open(tmp_path), layout_of_run(JOB, added), added)
    report = report_of(Output.open(tmp_path))
    assert (report.rows, report.pending, report.damaged) == (6, 2, {})
    grown = [new("w") | {"extra": 1}, new("x"), *old, new("y")]
    assert match(tmp_path, grown) == ([(2, ["x", "y"])], ["w"])
    assert match(tmp_path, [new("y") | {"n": 0}, new("x")]) == ([(2, ["x", "y"])], [])
    with pytest.raises(ConfigError, match=r"began at shard-00002.* is unfinished"):
        match(tmp_path, [new("x")])
    with pytest.raises(ConfigError, match="use --append"):
        match(tmp_path, grown, JOB.model_copy(update={"append": False}))
    assert json.loads((tmp_path / "_job.json").read_text())["format_version"] == 4


def test_an_unfinished_first_run_needs_its_rows(old, tmp_path):
    (tmp_path / "_receipts" / "shard-00001.json").unlink()
    with pytest.raises(ConfigError, match="finish it first"):
        match(tmp_path, [new("x")])
    assert match(tmp_path, [*old, new("x")]) == ([(0, list("abcd"))], ["x"])


def test_retrying_needs_the_parts_rows(old, tmp_path, caplog):
    job = JOB.model_copy(update={"retry_failed": True})
    assert match(tmp_path, [new("x"), *old], job) == ([(0, list("abcd"))], ["x"])
    assert match(tmp_path, [new("x")], job) == ([], ["x"])
    assert "not retried" in caplog.text


def test_a_namesake_does_not_double_a_row(old, tmp_path):
    rows = [old[0] | {"key": "a-0123abcd"}, new("a-4567abcd")]
    assert match(tmp_path, rows) == ([], ["a-4567abcd"])


def test_a_known_video_under_a_new_key_is_warned_of(old, tmp_path, caplog):
    assert match(tmp_path, [new("a"), old[1] | {"key": "again"}]) == ([], ["again"])
    assert "/gone.mp4 was b and is now again" in caplog.text


def test_new_rows_must_fit_the_columns(tmp_path, awkward, caplog):
    write_shards(tmp_path, awkward, [{"n": 1}], SPEC)
    output, stored_as = Output.open(tmp_path), RecordFormat.of(JOB)
    schema = schema_after(output, 1, manifest_of([new("x") | {"n": 3.0, "tag": "t"}]), stored_as)
    assert (str(schema.field("n").type), schema.names[-1]) == ("int64", "tag")
    assert "lack the columns tag" in caplog.text
    with pytest.raises(ConfigError, match="'n' holds int64, and a new row has 'seven'"):
        schema_after(output, 1, manifest_of([new("x") | {"n": "seven"}]), stored_as)


def test_a_column_that_is_none_throughout_does_not_hide_a_parts_rows(tmp_path, awkward):
    rows = [{"key": key, "path": str(awkward / "plain.mp4"), "n": 0, "end": None} for key in "ab"]
    write_shards(tmp_path, awkward, rows, SPEC)
    unfinish(tmp_path, 1)
    assert match(tmp_path, rows) == ([(0, ["a", "b"])], [])
    assert match(tmp_path, [*rows, new("x") | {"end": 1.0}]) == ([(0, ["a", "b"])], ["x"])


def test_class_numbers_keep_their_meaning(tmp_path):
    def record(labels, classes):
        rows = [{"path": f"/{at}.mp4", "label": label} for at, label in enumerate(labels)]
        manifest = ManifestReader(None, ManifestOptions(classes=classes)).read(rows)
        append.record_classes(open_folder(tmp_path), manifest)

    record(["cat", "dog"], ["cat", "dog"])
    with pytest.raises(ConfigError, match="number 1 was 'dog' and is now 'cow'"):
        record(["cow"], ["cat", "cow", "dog"])
    record([["cow", "cat"]], ["cat", "dog", "cow"])
    with pytest.raises(ConfigError, match="'cow' was number 2 and is now 3"):
        record(["cow"], ["cat", "dog", "ant", "cow"])
