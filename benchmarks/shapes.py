"""What the shapes that models take cost, in CPU time on one thread."""

import functools
from pathlib import Path

import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from benchmarks import peers
from benchmarks.clips import ours, table
from benchmarks.common import paired_milliseconds
from raypipe import ClipLoader, ClipSpec, Job
from raypipe.config.view import View
from raypipe.decode.geometry import Shape, with_short_side
from raypipe.sample import view_key

RECIPES = ("videomae_eval", "vjepa2", "mmaudio", "qwen_vl", "generation")


def ratio(first, second) -> float:
    times = paired_milliseconds({"first": first, "second": second})
    return times["first"] / times["second"]


def costs(path: str) -> tuple[dict[str, str], dict[str, float]]:
    three = Job.from_yaml("videomae_eval").clip.model_dump()
    both = Job.from_yaml("mmaudio").clip.model_dump() | {"audio": None}
    apart = [
        ours(path, **both | {"views": {name: view}, "audio_view": name})
        for name, view in both["views"].items()
    ]
    kept_aspect = ours(path, size=None, short_side=256, audio=None)
    side = round(float(kept_aspect()[0]["frame_size"].prod()) ** 0.5)
    return {}, {
        "5x3 / five centre crops": ratio(ours(path, **three), ours(path, **three | {"crops": 1})),
        "MMAudio's views / two reads": ratio(ours(path, **both), lambda: [e() for e in apart]),
        "`short_side` / a square as large": ratio(kept_aspect, ours(path, size=side, audio=None)),
    }


def scaled_size(view: View, native: Shape, output: Shape) -> list[int]:
    if view.fit == "stretch" or view.has_pixel_budget:
        return list(output)
    if view.short_side:
        return list(with_short_side(native, view.short_side))
    covering = (
        output.width * native.height // native.width,
        output.height * native.width // native.height,
    )
    return list(map(max, output, covering))


def cropped(view: View, scaled: torch.Tensor, numbers: torch.Tensor, output: Shape) -> torch.Tensor:
    """Take each clip's frames and crop from `scaled`, which holds the distinct frames in order."""
    spare = [side - kept for side, kept in zip(scaled.shape[-2:], output, strict=True)]
    places = torch.searchsorted(numbers.unique(), numbers).reshape(view.clips, -1)
    video = scaled.new_empty((*places.shape, 3, *output))
    for at, rows in enumerate(places):
        halves = [each * (at % 3 if view.crops == 3 else 1) / 2 for each in spare]
        top, left = map(int if view.crop_rounding == "down" else round, halves)
        part = scaled[..., top : top + output.height, left : left + output.width]
        torch.index_select(part, 0, rows, out=video[at])
    return video.reshape(*numbers.shape, 3, *output)


def with_torchcodec(spec: ClipSpec, sample: dict, seek_mode: str, scales: bool) -> dict:
    """Do a recipe's work, given its frame numbers and sizes. Each frame is decoded only once.

    With `scales`, the decoder scales. It can do that only for one view, and only bilinearly.
    """
    from torchcodec.decoders import AudioDecoder, VideoDecoder
    from torchcodec.transforms import Resize

    native, views = Shape(sample["source_height"], sample["source_width"]), spec.all_views
    numbers = {name: sample[view_key("frame_indices", name)] for name in views}
    outputs = {name: Shape(*sample[view_key("video", name)].shape[-2:]) for name in views}
    sizes = {name: scaled_size(view, native, outputs[name]) for name, view in views.items()}
    wanted = torch.cat([each.flatten() for each in numbers.values()]).unique()
    transforms = [Resize(sizes[""])] if scales else None
    decoder = VideoDecoder(
        sample["path"], seek_mode=seek_mode, num_ffmpeg_threads=1, transforms=transforms
    )
    frames, result = decoder.get_frames_at(wanted.tolist()).data, {}
    for name, view in views.items():
        own = numbers[name].unique()
        chosen = frames if len(own) == len(wanted) else frames[torch.searchsorted(wanted, own)]
        scaled = functional.resize(chosen, sizes[name], InterpolationMode(view.interpolation))
        result[name] = video = cropped(view, scaled, numbers[name], outputs[name])
        if settings := view.augment.normalize:
            floats = functional.to_dtype(video, scale=True)
            result["normalised"] = functional.normalize(floats, settings.mean, settings.std, True)
    if spec.audio:
        sound = AudioDecoder(sample["path"], sample_rate=spec.audio.sample_rate_hz, num_channels=1)
        waveform = sound.get_samples_played_in_range(0, spec.audio.seconds).data
        result["audio"] = waveform * (spec.audio.peak / waveform.abs().max())
    return result


def lead_over_torchcodec(name: str, path: str) -> float:
    """Its fastest way that gives the same frames counts."""
    spec = Job.from_yaml(name).clip
    plain = {"metadata": True, "augment": {}}
    (sample,) = ours(path, **spec.model_dump() | plain)()
    ways = {"raypipe": functools.partial(ClipLoader(spec, "cpu"), path)}
    can_scale = not spec.views and spec.interpolation == "bilinear"
    for seek_mode in ("exact", "approximate"):
        for scales in {False, can_scale}:
            way = functools.partial(with_torchcodec, spec, sample, seek_mode, scales)
            found = way()
            pairs = ((sample[view_key("video", each)], found[each]) for each in spec.all_views)
            if all(peers.agrees(a.flatten(0, -4), b.flatten(0, -4)) for a, b in pairs):
                ways[seek_mode, scales] = way
    times = paired_milliseconds(ways, list(ways)[1:])
    return min(time for way, time in times.items() if way != "raypipe") / times["raypipe"]


def report(paths: list[str], scratch: Path) -> None:
    torch.set_num_threads(1)
    table(paths, costs)
    print("\ntorchcodec's time over raypipe's:")
    table(paths, lambda path: ({}, {f"`{e}`": lead_over_torchcodec(e, path) for e in RECIPES}))
