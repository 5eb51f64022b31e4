"""A job's report, in words."""

from collections.abc import Mapping

from raypipe.errors import printable
from raypipe.shards.output import FAILURES_FILE, PackReport, Report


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
        share, source = report.size_bytes / report.source_bytes, describe_bytes(report.source_bytes)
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
