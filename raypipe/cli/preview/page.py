"""The page. All text from manifests, paths and errors is escaped, and it may load nothing."""

import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from raypipe.cli.preview import drawing
from raypipe.config.augment import Augment
from raypipe.errors.redaction import without_secrets
from raypipe.sample import ARRAY_COLUMNS, VALUE_COLUMNS, Sample, view_key

_MAX_FRAMES, _MAX_CLIPS, _MAX_FAILURES, _MAX_TEXT = 16, 6, 200, 500
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>raypipe preview</title>
<style>
:root { color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif }
body { max-width: 90rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.3rem } h2 { font-size: 1.05rem; margin: 0 }
h3 { font-size: .8rem; font-weight: 500; margin: .6rem 0 .2rem; opacity: .75 }
section { border-top: 1px solid #8885; padding: 1rem 0 }
p { margin: .2rem 0 } pre { white-space: pre-wrap } small, figcaption { opacity: .75 }
.strip { display: grid; grid-template-columns: repeat(auto-fill, minmax(5rem, 1fr)); gap: 3px }
figure { margin: 0 } figure img { width: 100%; display: block }
figcaption { font-size: .72rem; font-variant-numeric: tabular-nums }
.sound { width: 100%; height: 6rem; display: block }
.tag { background: #8883; border-radius: 4px; padding: 0 .4rem; margin-right: .3rem }
.warn { background: #e8590c55 }
td, th { text-align: left; vertical-align: top; padding: .15rem 1rem .15rem 0 }
td:nth-child(-n+2) { overflow-wrap: normal }
</style>
"""


def _text(value: object) -> str:
    text = without_secrets(str(value)).encode(errors="replace").decode()
    return html.escape(text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "...")


def spread(count: int, at_most: int) -> list[int]:
    """Up to `at_most` of the numbers below `count`, from the first to the last."""
    return [round(each) for each in np.linspace(0, count - 1, min(count, at_most))]


def _strip(title: str, figures: Iterable[tuple[Image.Image, str]]) -> str:
    cells = "".join(
        f'<figure><img alt="" src="{drawing.data_url(picture)}">'
        f"<figcaption>{caption}</figcaption></figure>"
        for picture, caption in figures
    )
    return f'<h3>{title}</h3><div class="strip">{cells}</div>' if cells else ""


def _clip(
    arrays: Mapping[str, drawing.Values], view: str, augment: Augment, block_pixels: int
) -> Iterator[str]:
    def title(name: str, note: str = "") -> str:
        key = name if name == "audio" else view_key(name, view)
        return f"{_text(key)}: {arrays[name].dtype} {arrays[name].shape}{note}"

    def caption(at: int) -> str:
        if at >= len(arrays.get("timestamps", ())):
            return ""
        if not arrays["frame_valid"][at]:
            return "padding"
        return f"{arrays['timestamps'][at]:.2f} s #{arrays['frame_indices'][at]}"

    if frames := drawing.frames_of(arrays["video"], augment) if "video" in arrays else []:
        shown = spread(len(frames), _MAX_FRAMES)
        yield _strip(title("video"), ((drawing.thumbnail(frames[at]), caption(at)) for at in shown))
        if len(vectors := arrays.get("motion_vectors", np.empty(0))) == len(frames):
            valid = arrays["motion_valid"]
            arrows = []
            for at in shown:
                picture = drawing.with_arrows(frames[at], vectors[at], valid[at], block_pixels)
                arrows.append((picture, "" if valid[at].any() else "none"))
            yield _strip(title("motion_vectors", ", drawn 3 times as long"), arrows)
    if "flow" in arrays:
        shown = spread(len(arrays["flow"]), _MAX_FRAMES)
        flows = ((drawing.flow_picture(each), "") for each in arrays["flow"][shown])
        yield _strip(title("flow", ", direction as hue and speed as saturation"), flows)
        confidences = arrays["flow_confidence"][shown]
        maps = ((drawing.thumbnail(drawing.heat_map(each)), "") for each in confidences)
        yield _strip(title("flow_confidence", ", bright where it is high"), maps)
    if "audio" in arrays:
        url = drawing.data_url(drawing.sound_picture(arrays["audio"]))
        yield f'<h3>{title("audio")}</h3><img class="sound" alt="audio" src="{url}">'


def _sample(sample: Sample, clip: Mapping[str, Any]) -> Iterator[str]:
    arrays = {name: each for name, each in sample.items() if isinstance(each, np.ndarray)}
    hidden = {"key", "path", *VALUE_COLUMNS, *arrays}
    tags = [f"{name}: {value}" for name, value in sample.items() if name not in hidden]
    counts = [name for name in arrays if name.startswith(("frame_size", "audio_valid_length"))]
    tags += [f"{name}: {arrays[name].tolist()}" for name in counts]
    warnings = {
        "no sound": "audio" in arrays and not sample.get("has_audio"),
        "truncated": sample.get("truncated"),
        sample.get("fallback_reason", ""): sample.get("fallback_reason"),
    }
    yield f"<section><h2>{_text(sample['key'])}</h2>"
    yield f"<p><small>{_text(sample['path'])}</small></p><p>"
    for tag in [*tags, f"decoder: {sample['decoder']}"]:
        yield f'<span class="tag">{_text(tag)}</span>'
    for text in filter(warnings.get, warnings):
        yield f'<span class="tag warn">{_text(text)}</span>'
    yield "</p>"
    for name, settings in (clip.get("views") or {"": clip}).items():
        own = {
            key: arrays[found] for key in ARRAY_COLUMNS if (found := view_key(key, name)) in arrays
        }
        if "audio" in arrays and name == (clip.get("audio_view") or ""):
            own["audio"] = arrays["audio"]
        yield from _view(own, name, settings)
    yield "</section>"


def _view(
    arrays: dict[str, drawing.Values], name: str, settings: Mapping[str, Any]
) -> Iterator[str]:
    augment = Augment.model_validate(settings.get("augment", {}))
    clips = [arrays]
    if np.ndim(arrays.get("timestamps", 0)) == 2:
        shown = range(min(len(arrays["timestamps"]), _MAX_CLIPS))
        clips = [{key: each[at] for key, each in arrays.items()} for at in shown]
    for each in clips:
        yield from _clip(each, name, augment, settings.get("motion_block_pixels", 16))


def render(
    source: str,
    summary: str,
    clip_settings: Mapping[str, Any],
    samples: Iterable[Sample],
    failures: Sequence[Mapping[str, str]],
) -> str:
    """`samples` hold numpy arrays, and `clip_settings` are a `ClipSpec`'s, as JSON values."""
    parts = [_HEAD, f"<h1>{_text(source)}</h1><pre>{html.escape(summary)}</pre>"]
    for sample in samples:
        parts += _sample(sample, clip_settings)
    if failures:
        first = f", the first {_MAX_FAILURES}" if len(failures) > _MAX_FAILURES else ""
        parts.append(f"<section><h2>Failures: {len(failures):,}{first}</h2><table>")
        parts.append("<tr><th>Key</th><th>Kind</th><th>Cause</th></tr>")
        for failure in failures[:_MAX_FAILURES]:
            key, kind, message = (_text(failure[name]) for name in ("key", "kind", "message"))
            parts.append(f"<tr><td>{key}</td><td>{kind}</td><td>{message}</td></tr>")
        parts.append("</table></section>")
    return "\n".join(parts) + "\n</html>\n"
