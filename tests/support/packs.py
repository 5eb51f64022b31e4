"""Makes a pack in this process, with the job's own parts and no Ray."""

from raypipe import Job
from raypipe.manifest import ManifestReader
from raypipe.sample import ClipRequest
from raypipe.shards import resume
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import Output
from raypipe.shards.writer import ShardWriter
from raypipe.storage.folder import open_folder
from raypipe.worker.work import PackClips


def make_pack(manifest, out, decoder="cpu", clip=None, **settings):
    """Return the report. `settings` are the `pack` settings."""
    job = Job(manifest=manifest, clip=clip, pack=settings, shard_size=4)
    rows = ManifestReader(None, job.read, job.clip.frames == 0).read(job.manifest)
    folder, layout = open_folder(out), ShardLayout.of_pack(job, rows)
    resume.create(folder)
    resume.start_afresh(folder, layout)
    work = PackClips(job.clip, job.pack, None)
    work.prepare(decoder)
    for shard in range(layout.shard_count):
        requests = [ClipRequest(rows.row(at)) for at in layout.rows_of(shard)]
        with ShardWriter(folder, layout, layout.format.schema_for(rows, None), shard) as writer:
            for request, answer in zip(requests, work.answers(iter(requests)), strict=True):
                writer.add(request.row["key"], answer.outcome)
            writer.commit({})
    return Output.open(out).report()
