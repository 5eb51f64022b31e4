"""`run` and `pack`: a job, with Ray Data as its executor."""

from raypipe.config import Job
from raypipe.distributed.batch.executor import RayExecutor
from raypipe.job.report import PackReport, Report
from raypipe.job.run import pack_job, run_job


def run(job: Job) -> Report:
    """Decode a manifest's clips into shards, or finish a job that was cut short.

    The job uses the Ray that this process is connected to, or else the cluster at its `address`.
    With neither, it starts a Ray on this machine and stops it at the end.

    Args:
        job: The manifest, what each sample holds, and the `output` folder for the shards. With
            `append`, rows whose keys the folder lacks go into new shards.

    Returns:
        The job's totals over all its runs.

    Raises:
        ConfigError: A setting, the manifest or the output folder cannot be used.
        FailureBudgetError: More than `max_failed` of the rows failed. Its `report` has the totals.
        JobError: A machine, the cluster or your own transform failed.
        GpuError: NVDEC was required, and cannot be used.
        OSError: A disk or a server failed.

    Example:
        ```python
        from raypipe import ClipSpec, Job, run

        report = run(Job(manifest="videos", output="eight-frames", clip=ClipSpec(frames=8)))
        print(report.ok, "samples and", report.failed, "failures")
        ```
    """
    return run_job(job, RayExecutor(job))


def pack(job: Job) -> PackReport:
    """Encode each row once as a small video, or finish a pack that was cut short.

    The output folder is then a manifest, which is many times as fast to read. A pack is lossy.

    Args:
        job: The manifest, the `pack` settings, and the `output` folder.

    Returns:
        The job's totals over all its runs, with the pack's size and its loss.

    Raises:
        ConfigError: A setting, the manifest or the output folder cannot be used.
        FailureBudgetError: More than `max_failed` of the rows failed. Its `report` has the totals.
        JobError: A machine or the cluster failed.
        GpuError: NVDEC was required, and cannot be used.
        OSError: A disk or a server failed.

    Example:
        ```python
        from raypipe import ClipDataset, Job, pack

        report = pack(Job(manifest="videos", output="packed"))
        print(report.size_bytes, "bytes at", report.psnr_db, "dB")
        dataset = ClipDataset("packed")
        ```
    """
    return pack_job(job, RayExecutor(job))
