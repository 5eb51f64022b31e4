"""A job's report, as figures and in words. It is made from the receipts in the output folder."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from raypipe.errors import printable
from raypipe.shards.output import FAILURES_FILE, Output


@dataclass(frozen=True)
class Report:
    """A job's totals over all its runs, as `run` returns them and `raypipe status` shows them.

    Attributes:
        output: The output folder.
        rows: All rows, which is `ok + failed + dropped + pending`. Each chunk of a long video that
            was split is a row.
        ok: The rows that are stored as samples.
        failed: The rows that are listed in `_failures.jsonl`.
        pending: The rows whose shards are not finished.
        shards: The number of shards in the whole job.
        finished_shards: The number of shards that are finished and whole.
        size_bytes: The size of the finished shards.
        failures_by_kind: The number of failed rows of each kind, such as `missing`.
        clips_by_decoder: The number of samples from `cpu` and from `nvdec`.
        fallbacks: The number of clips that NVDEC left to the CPU, by reason.
        shards_by_actor: The number of shards that each actor wrote.
        seconds: The time in each stage, such as `decode` or `write`, summed over the actors.
        damaged: What is wrong with each damaged shard, by its name. Its rows count as pending.
        dropped: The rows for which your transform returned None.

    Example:
        ```python
        from raypipe import Job, run

        report = run(Job(manifest="videos", output="default-samples"))
        print(f"{report.ok} of {report.rows} rows", report.failures_by_kind)
        ```
    """

    output: str
    rows: int
    ok: int
    failed: int
    pending: int
    shards: int
    finished_shards: int
    size_bytes: int
    failures_by_kind: dict[str, int]
    clips_by_decoder: dict[str, int]
    fallbacks: dict[str, int]
    shards_by_actor: dict[str, int]
    seconds: dict[str, float]
    damaged: dict[str, str]
    dropped: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class PackReport(Report):
    """The `Report` that `pack` returns, which also says how much the pack saves and loses.

    Attributes:
        source_bytes: The size of what was packed: whole files, and the packets within spans.
        psnr_db: The mean PSNR of the clips, each measured on a few frames at the pack's own size.
            It is None if no frames were measured.
        min_psnr_db: The PSNR of the worst clip, or None.

    Example:
        ```python
        from raypipe import Job, pack

        report = pack(Job(manifest="videos", output="packed"))
        print(report.size_bytes / report.source_bytes, report.min_psnr_db)
        ```
    """

    source_bytes: int
    psnr_db: float | None
    min_psnr_db: float | None


def report_of(output: Output) -> Report:
    """Sum up an output's receipts. For a pack, the result is a `PackReport`."""
    layout = output.layout
    receipts = output.finished.values()
    kinds = Counter(failure["kind"] for failure in output.failures)
    seconds = _summed(receipt.seconds for receipt in receipts)
    report = Report(
        output=str(output.folder),
        rows=layout.total_rows,
        ok=sum(receipt.ok for receipt in receipts),
        failed=kinds.total(),
        dropped=sum(len(receipt.dropped or ()) for receipt in receipts),
        pending=output.pending_rows,
        shards=layout.shard_count,
        finished_shards=len(receipts),
        size_bytes=sum(receipt.size_bytes for receipt in receipts),
        failures_by_kind=dict(kinds.most_common()),
        clips_by_decoder=_summed(receipt.decoders for receipt in receipts),
        fallbacks=_summed(receipt.fallbacks for receipt in receipts),
        shards_by_actor=dict(Counter(receipt.actor for receipt in receipts)),
        seconds={stage: round(total, 3) for stage, total in seconds.items()},
        damaged={layout.shard_name(shard): cause for shard, cause in output.damaged.items()},
    )
    if not layout.is_pack:
        return report
    return _pack_report(report, [receipt.pack for receipt in receipts if receipt.pack])


def _summed(tallies: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up the values that have the same name. The largest sum comes first."""
    sums = Counter[str]()
    for tally in tallies:
        sums.update(tally)
    return dict(sums.most_common())


def _pack_report(report: Report, totals: list[dict[str, Any]]) -> PackReport:
    source_bytes = sum(each["source_bytes"] for each in totals)
    measured = [each for each in totals if each["measured"]]
    if not measured:
        return PackReport(**vars(report), source_bytes=source_bytes, psnr_db=None, min_psnr_db=None)
    clips = sum(each["measured"] for each in measured)
    return PackReport(
        **vars(report),
        source_bytes=source_bytes,
        psnr_db=round(sum(each["psnr_sum_db"] for each in measured) / clips, 2),
        min_psnr_db=min(each["psnr_min_db"] for each in measured),
    )


def describe_bytes(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:,.2f} TB"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def summarise(report: Report) -> str:
    pending = f", {report.pending:,} pending" if report.pending else ""
    dropped = f", {report.dropped:,} dropped" if report.dropped else ""
    finished = f"{report.finished_shards:,} of " if report.pending else ""
    size = describe_bytes(report.size_bytes)
    lines = [
        f"{report.rows:,} rows: {report.ok:,} ok, {report.failed:,} failed{dropped}{pending}",
        f"Shards:    {finished}{report.shards:,}, {size}, in {report.output}",
    ]
    if isinstance(report, PackReport) and report.source_bytes:
        share = report.size_bytes / report.source_bytes
        source = describe_bytes(report.source_bytes)
        lines.append(f"Pack:      {share:.2f} times the size of its sources, which take {source}")
        if report.psnr_db is not None:
            lines.append(
                f"Loss:      a PSNR of {report.psnr_db:.1f} dB on average, and "
                f"{report.min_psnr_db:.1f} dB in the worst clip, at the pack's own size"
            )
    if report.ok:
        lines.append(f"Decoders:  {_counts(report.clips_by_decoder)}")
    lines += [f"Fell back: {count:,}, as {reason}" for reason, count in report.fallbacks.items()]
    if total := sum(report.seconds.values()):
        stages: tuple[str, ...] = ("read", "decode", "audio", "augment", "write")
        if isinstance(report, PackReport):
            stages = ("read", "decode", "encode", "write")
        shares = (f"{stage} {report.seconds.get(stage, 0) / total:.0%}" for stage in stages)
        lines.append(f"Time:      {', '.join(shares)} of {total:,.1f} actor-seconds")
    if report.failed:
        lines.append(f"Failures:  {_counts(report.failures_by_kind)}, listed in {FAILURES_FILE}")
    if not report.ok and set(report.failures_by_kind) == {"missing"}:
        lines.append("No video was found. Is --root the folder that the manifest's paths start at?")
    if not report.ok and report.dropped:
        lines.append("Every sample was dropped. Does the transform return the sample?")
    lines += [f"Damaged:   {name}: {cause}" for name, cause in report.damaged.items()]
    return "\n".join(map(printable, lines))
