"""Three cameras at given times in long files, against torchcodec with its decoders kept open.

The files are made as LeRobot makes them. Each episode is encoded with SVT-AV1 at 640x480 and 30
frames a second, with a key frame every 2 frames. The episodes are then joined by stream copy.
"""

import functools
import io
import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import torch

from benchmarks import peers
from benchmarks.common import Headline, heading, paired_milliseconds, row
from raypipe import ClipDataset, ClipSpec, Job, read_manifest
from raypipe.job.run import pack_job
from raypipe.sample import Row
from raypipe.worker.executor import LocalExecutor

CAMERAS = ("top", "left", "right")
FPS, HEIGHT, WIDTH = 30, 480, 640
EPISODE_FRAMES = 300
_LEROBOT_ENCODER = {"g": "2", "crf": "30", "preset": "12"}
_MAX_FILE_BYTES = 200 << 20  # LeRobot begins another file at this size.
_MAX_EPISODES = 180
_DRAWN_EPISODES = 4
_ROWS = 24
STEPS = {"1 frame": [0], "2 frames in a row": [-1, 0], "4 frames, 0.2 s apart": [-18, -12, -6, 0]}
"""Each sample's frames, counted from its row's own."""


def encode_episode(source: str) -> bytes:
    os.environ.setdefault("SVT_LOG", "1")  # The encoder prints a banner otherwise.
    with av.open(source) as container:
        decoded = itertools.islice(container.decode(video=0), EPISODE_FRAMES)
        frames = [frame.reformat(WIDTH, HEIGHT, "yuv420p") for frame in decoded]
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libsvtav1", FPS, _LEROBOT_ENCODER)
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "yuv420p"
        # Under root, the encoder gives real-time priority to the thread that opens it.
        with ThreadPoolExecutor(1) as own_thread:
            own_thread.submit(container.start_encoding).result()
        for number in range(EPISODE_FRAMES):
            frame = av.VideoFrame.from_ndarray(frames[number % len(frames)].to_ndarray(), "yuv420p")
            frame.pts, frame.time_base = number, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def write_camera(source: str, path: Path) -> int:
    """Join copies of one episode into a long file, and return how many it holds."""
    episode = encode_episode(source)
    count = min(_MAX_EPISODES, _MAX_FILE_BYTES // len(episode))
    with av.open(str(path), "w", container_options={"movflags": "faststart"}) as joined:
        stream = None
        for number in range(count):
            with av.open(io.BytesIO(episode)) as part:
                own = part.streams.video[0]
                stream = stream or joined.add_stream_from_template(own, opaque=True)
                for packet in part.demux(own):
                    if packet.size:
                        packet.pts += number * own.duration
                        packet.dts += number * own.duration
                        packet.stream = stream
                        joined.mux(packet)
    return count


def draw_episodes(folder: Path, counts: dict[str, int]) -> list[Row]:
    """Return rows for episodes from all through the files."""
    draw = random.Random(0)
    seconds = EPISODE_FRAMES / FPS
    episodes = []
    for number in range(_DRAWN_EPISODES):
        own: Row = {"key": str(number), "start": 0, "end": seconds}
        for camera in CAMERAS:
            own[camera] = str(folder / f"{camera}.mp4")
            own[f"{camera}_from"] = draw.randrange(counts[camera]) * seconds
        episodes.append(own | {"path": own[CAMERAS[0]]})
    return episodes


def draw_rows(episodes: list[Row], steps: list[int]) -> list[Row]:
    """Return rows for some frames. Each is from another episode than the last, as if shuffled."""
    draw = random.Random(0)
    rows = []
    for number, episode in zip(range(_ROWS), itertools.cycle(episodes)):
        frame = draw.randrange(-min(steps), EPISODE_FRAMES)
        times = [(frame + step) / FPS for step in steps]
        rows.append(episode | {"key": str(number), "times": times})
    return rows


def spec_for(size: int | None, sampler: str = "times") -> ClipSpec:
    views = {name: {"path_column": name, "offset_column": f"{name}_from"} for name in CAMERAS}
    return ClipSpec(sampler=sampler, match="nearest", size=size, audio=None, views=views)


def torchcodec_ways(folder: Path, size: int | None) -> dict[str, functools.partial]:
    """Return each way in which torchcodec can give a row's frames. The decoders stay open."""
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import CenterCrop, Resize

    scaled = peers.scaled_size(HEIGHT, WIDTH)

    def load(decoders: dict[str, VideoDecoder], scales_after: bool, own: Row) -> list[torch.Tensor]:
        videos = []
        for camera, decoder in decoders.items():
            numbers = [round((own[f"{camera}_from"] + time) * FPS) for time in own["times"]]
            frames = decoder.get_frames_at(numbers).data
            if scales_after:
                frames = peers.scale_and_crop(frames, peers.Ask("", numbers, scaled))
            videos.append(frames)
        return videos

    ways = {}
    for mode, scales in itertools.product(("approximate", "exact"), (False, True)):
        if scales and not size:
            continue
        transforms = [Resize(scaled), CenterCrop((size, size))] if scales else None
        options = {"seek_mode": mode, "num_ffmpeg_threads": 1, "transforms": transforms}
        decoders = {name: VideoDecoder(folder / f"{name}.mp4", **options) for name in CAMERAS}
        ways[f"{mode} {scales}"] = functools.partial(load, decoders, bool(size) and not scales)
    return ways


def make_pack(rows: list[Row], spec: ClipSpec, out: Path) -> list[Row]:
    """Pack with the default settings, and return the pack's rows."""
    job = Job(manifest=rows, output=out, clip=spec, progress=False)
    pack_job(job, LocalExecutor(decoder="cpu"))
    return read_manifest(out)


def race(
    rows: list[Row], folder: Path, size: int | None, packs: dict[str, list[Row]]
) -> dict[str, float]:
    """Return the milliseconds a sample. torchcodec's fastest way counts."""
    originals = ClipDataset(rows, spec_for(size), decoder="cpu", errors="raise")
    ways = {"originals": functools.partial(list, originals)}
    for kind, packed_rows in packs.items():
        packed = ClipDataset(packed_rows, spec_for(size), decoder="cpu", errors="raise")
        ways[kind] = functools.partial(list, packed)
        for exact, lossy in zip(originals, packed, strict=True):
            for name in CAMERAS:
                assert exact[f"frame_indices_{name}"].equal(lossy[f"frame_indices_{name}"])
    rivals = torchcodec_ways(folder, size)
    for name, way in rivals.items():
        for sample, own in zip(originals, rows, strict=True):
            ours = (sample[f"video_{camera}"] for camera in CAMERAS)
            assert all(map(peers.agrees, ours, way(own))), name
        ways[name] = functools.partial(lambda way: list(map(way, rows)), way)
    times = paired_milliseconds(ways, rivals)
    times["torchcodec"] = min(times[name] for name in rivals)
    return {name: each / len(rows) for name, each in times.items()}


def report(paths: list[str], scratch: Path) -> list[Headline]:
    torch.set_num_threads(1)
    largest_first = sorted(paths, key=os.path.getsize, reverse=True)
    episodes = {}
    for camera, source in zip(CAMERAS, itertools.cycle(largest_first)):
        path = scratch / f"{camera}.mp4"
        episodes[camera] = write_camera(source, path)
        minutes = episodes[camera] * EPISODE_FRAMES / FPS / 60
        print(f"{camera}: {Path(source).name}, {minutes:.0f} min, {path.stat().st_size >> 20} MB")

    drawn = draw_episodes(scratch, episodes)
    packed_episodes = make_pack(drawn, spec_for(None, "uniform"), scratch / "episodes")

    heading("Of each camera", "Size", "raypipe reads", "torchcodec, ms", "ms", "Times as fast")
    for number, (name, steps) in enumerate(STEPS.items()):
        rows = draw_rows(drawn, steps)
        packs = {
            "a pack of the rows": make_pack(rows, spec_for(None), scratch / f"rows-{number}"),
            "a pack of the episodes": draw_rows(packed_episodes, steps),
        }
        for size, own_packs in [(None, {}), (peers.SIDE, packs)]:
            times = race(rows, scratch, size, own_packs)
            for kind in ("originals", *own_packs):
                lead = times["torchcodec"] / times[kind]
                cells = [f"{times['torchcodec']:.1f}", f"{times[kind]:.1f}", f"{lead:.2f}"]
                row(name, size or "native", kind, *cells)
    return []
