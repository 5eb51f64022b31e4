"""The standard clip job over the same clips as loose files, in archives and in Parquet."""

import io
import os
import re
import shutil
import tarfile
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import decoders_of, heading, job, megabytes, row, running, timed
from raypipe.synthetic import clip_bytes

CLIPS, ROUNDS = 130, 3
KINDS = ("tar", "zip", "tar.gz", "parquet")
_QUICK = ("--frames=1", "--audio=none", "--size=32", "--decoder=cpu")


def write_inputs(paths: list[str], scratch: Path) -> None:
    (loose := scratch / "clips.loose").mkdir()
    files = [loose / f"{at:04d}{Path(paths[at % len(paths)]).suffix}" for at in range(CLIPS)]
    for at, file in enumerate(files):
        shutil.copy(paths[at % len(paths)], file)
    for kind, mode in [("tar", "w"), ("tar.gz", "w:gz")]:
        with tarfile.open(scratch / f"clips.{kind}", mode) as tar:
            tar.add(loose, "")
    with zipfile.ZipFile(scratch / "clips.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in files:
            archive.write(file, file.name)
    table = pa.table({"video": [{"bytes": each.read_bytes(), "path": each.name} for each in files]})
    pq.write_table(table, scratch / "clips.parquet", row_group_size=20)


def seconds_of(manifest: object, out: Path, *flags: str) -> float:
    """The output is removed first, and the index with it, so every run includes the indexing."""
    shutil.rmtree(out, ignore_errors=True)
    return timed(*job(manifest, out, *flags))[0]


@contextmanager
def counting_server(folder: Path) -> Iterator[tuple[str, list[int]]]:
    """Serve a folder on loopback, and note the size of each answer."""
    sizes: list[int] = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            with open(folder / self.path[1:], "rb") as file:
                data = os.pread(file.fileno(), last + 1 - first, first)
                whole = file.seek(0, os.SEEK_END)
            sizes.append(len(data))
            self.send_response_only(206)
            self.send_header("Content-Range", f"bytes {first}-{first + len(data) - 1}/{whole}")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sizes
        server.shutdown()


def report_rates(scratch: Path) -> None:
    out, ratios = scratch / "out", {kind: [] for kind in KINDS}
    before = seconds_of(scratch / "clips.loose", out, "--decoder=cpu")
    for _ in range(ROUNDS):
        for kinds in (KINDS[:2], KINDS[2:]):
            own = [seconds_of(scratch / f"clips.{kind}", out, "--decoder=cpu") for kind in kinds]
            after = seconds_of(scratch / "clips.loose", out, "--decoder=cpu")
            for kind, seconds in zip(kinds, own, strict=True):
                ratios[kind].append((before + after) / 2 / seconds)
            before = after
    heading(f"{CLIPS} clips in", "Rate over the loose files'", "Range", "Bytes read over its size")
    for kind, found in ratios.items():
        with counting_server(scratch) as (url, sizes):
            seconds_of(f"{url}/clips.{kind}", out, *_QUICK)
        read = sum(sizes) / (scratch / f"clips.{kind}").stat().st_size
        row(kind, f"{median(found):.2f}", f"{min(found):.2f} to {max(found):.2f}", f"{read:.2f}")


def peaks(archive: Path, out: Path) -> tuple[float, float]:
    """The driver's peak megabytes and the largest worker's, by the time four shards are done."""
    with running(*job(archive, out, *_QUICK, "--shard-size=256")) as driver:
        while len(list(out.glob("_receipts/*"))) < 4:
            assert driver.poll() is None, "the job failed"
            time.sleep(0.05)
        workers = []
        for decoder in decoders_of(driver):
            with suppress(psutil.Error, OSError):
                workers.append(
                    sum(megabytes(pid, "RssAnon") for pid in (decoder.pid, decoder.ppid()))
                )
        return megabytes(driver.pid, "VmHWM"), max(workers)


def report_memory(scratch: Path) -> None:
    data = clip_bytes(0.1, 32, 32)
    heading("A tar.gz of", "Driver's peak MB", "A worker's MB")
    for members in (2_000, 200_000):
        with tarfile.open(archive := scratch / f"{members}.tar.gz", "w:gz", compresslevel=1) as tar:
            for at in range(members):
                member = tarfile.TarInfo(f"scratch/shared/dataset/video/{at:011d}_000030.mp4")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        driver, worker = peaks(archive, scratch / f"{members}.out")
        row(f"{members:,} members", f"{driver:,.0f}", f"{worker:,.0f}")


def report(paths: list[str], scratch: Path) -> None:
    write_inputs(paths, scratch)
    report_rates(scratch)
    report_memory(scratch)
