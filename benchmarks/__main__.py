"""Measures raypipe against its peers, and prints Markdown tables.

    python -m benchmarks [FOLDER] [--parts NAME ...] [--chart FILE]

FOLDER is any manifest of videos with sound. Without one, clips are generated. Linux only.
"""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

PARTS = {
    "clips": "per-clip work against torchcodec, decord2, OpenCV, SPDL and the floor",
    "gpu": "one clip on NVDEC: kept and fresh decoders, and the GPU peers (needs no Ray)",
    "gpu_rates": "a whole GPU: threads against processes, torchcodec, and a job if there is Ray",
    "beside": "decoding beside a real training step on a GPU, in three ways (needs no Ray)",
    "trainer": "host figures for a stream's two modes: CPU, bytes and memory",
    "engines": "host figures for the GPU's process: its CPU, and how busy a job keeps the engines",
    "jobs": "a whole job and a stream, against a DataLoader, plain Ray Data and bare loaders",
    "ray_data": "read_clips against bare loaders and Ray Data's map with torchcodec; its memory",
    "packs": "a pack against the originals: samples, size, loss, cost and a stream",
    "checks": "checking a pack's clips as they are read, and resuming 200,000 untouched rows",
    "shapes": "three crops, several views and the models' recipes, against torchcodec",
    "cameras": "three cameras at given times in long files, against torchcodec",
    "hdr": "what tone mapping adds to a 720p clip, and how close it comes to the original",
    "archives": "a job over tar, tar.gz, zip and Parquet against loose files: rate, bytes, memory",
    "long": "an hour-long video: spans, memory and cores",
    "opening": "a dataset and a sampler over a million rows, and over a pack, against pyarrow",
    "start": "from the command to the first clip, with 240,000 and 2.4 million rows",
    "memory": "a worker's memory over 5,000 clips, and the peaks for a large sample and a pack",
    "kills": "one job on a simulated autoscaling cluster, whose nodes and processes are killed",
}


def main() -> None:
    listing = "\n".join(f"  {name:9} {text}" for name, text in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"parts:\n{listing}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), metavar="NAME")
    parser.add_argument("--chart", metavar="FILE", help="draw the headline figures, as SVG or PNG")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # before they are imported
    from benchmarks import chart
    from benchmarks.common import describe_machine, find_clips, has_torchcodec

    print(describe_machine())
    headlines = []
    with tempfile.TemporaryDirectory() as generated:
        paths = find_clips(options.folder, Path(generated))
        if {"clips", "jobs", "ray_data", "packs", "shapes"} & set(
            options.parts
        ) and not has_torchcodec(paths[0]):
            parser.exit(
                2,
                f"torchcodec cannot open {paths[0]}. Most parts need it,"
                " and it needs FFmpeg's shared libraries (on Debian: apt-get install ffmpeg).\n",
            )
        for name in options.parts:
            print(f"\n## {name}: {PARTS[name]}\n", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                headlines += import_module(f"benchmarks.{name}").report(paths, Path(scratch)) or []
    if options.chart:
        chart.draw(headlines, options.chart)


if __name__ == "__main__":
    main()
