"""Writes an output folder as a job would, with no Ray."""

import torch

from raypipe import ClipLoader, DecodeError, Job
from raypipe.manifest import Manifest
from raypipe.manifest.table import Table
from raypipe.shards.dataset_card import write_card
from raypipe.shards.formats import typed_columns
from raypipe.shards.layout import JOB_FILE, ShardLayout
from raypipe.shards.output import Output
from raypipe.shards.records import RecordFormat, encode_sample
from raypipe.shards.writer import ShardWriter
from raypipe.storage.folder import open_folder


def manifest_of(rows):
    return Manifest(Table.from_records(enumerate(rows)).columns)


def write_shards(out, awkward, rows, clip, shards=None, examples=16, **settings):
    """Return the samples as they were loaded. A row with no path is the plain clip."""
    rows = [
        {"key": f"k{at}", "path": str(awkward / "plain.mp4"), **row} for at, row in enumerate(rows)
    ]
    job = Job(manifest="m", output=out, clip=clip, **settings)
    out.mkdir(exist_ok=True)
    folder, layout = open_folder(out), ShardLayout.of(job, manifest_of(rows))
    folder.write(JOB_FILE, layout.to_json())
    loaded, stored_as = list(ClipLoader(clip, "cpu").map(rows)), RecordFormat.of(job)
    records = [
        each if isinstance(each, DecodeError) else encode_sample(each, row, stored_as)
        for each, row in zip(loaded, rows, strict=True)
    ]
    schema = layout.format.schema_for(manifest_of(rows), stored_as)
    if layout.has_typed_columns:
        good = [typed_columns.example_of(each) for each in records if isinstance(each, dict)]
        schema = typed_columns.schema_from(schema, good[:examples], stored_as.array_names)
    for shard in shards or layout.shards:
        with ShardWriter(folder, layout, schema, shard) as writer:
            for at in layout.rows_of(shard):
                writer.add(rows[at]["key"], records[at])
            writer.commit({})
    write_card(Output(folder, layout))
    return loaded


def assert_same(stored, loaded):
    assert stored.keys() == loaded.keys()
    for name, value in loaded.items():
        if torch.is_tensor(value):
            torch.testing.assert_close(stored[name], value, atol=0, rtol=0)
        else:
            assert stored[name] == value
