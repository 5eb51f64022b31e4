"""The package's shape, and that the docs keep up with it."""

import ast
import re

import pytest

import raypipe
from raypipe.config import ClipSpec, Job, KaldiFbank, ManifestOptions, MelSpectrogram
from tests.support.jobs import REPOSITORY
from tests.support.jobs import raypipe as command

LAYERS = [
    {"arrays", "errors", "sample", "limits", "heartbeat", "synthetic", "config", "storage"},
    {"decode", "audio", "manifest"},
    {"clips", "transforms"},
    {"shards"},
    {"worker", "training", "compat", "distributed"},
    {"cli", "__main__"},
]


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way_and_only_distributed_knows_ray():
    layer_of = {name: at for at, names in enumerate(LAYERS) for name in names}
    package = REPOSITORY / "raypipe"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for top, *inner in imports_in(path):
            assert top != "ray" or own == "distributed", path
            assert top != "raypipe" or layer_of[inner[0]] <= layer_of[own], (path, inner)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import raypipe", {"torch", "ray", "av", "numpy"}),
        ("import raypipe.cli; raypipe.cli.build_parser()", {"torch", "ray", "pydantic"}),
        ("from raypipe import run, Job, read_manifest, read_shards", {"torch", "ray"}),
        ("import raypipe.clips.loader, raypipe.shards.records", {"torch", "ray"}),
        ("import raypipe.cli.probe", {"torch", "ray"}),
        ("import raypipe.distributed.batch.pool", {"torch"}),
        ("from raypipe import ClipLoader, VideoReader", {"ray", "pyarrow", "PyNvVideoCodec"}),
    ],
)
def test_what_an_import_loads(code, absent):
    loaded = command(program=("-c", f"{code}; import sys; print(*sys.modules)")).stdout.split()
    assert not absent.intersection(loaded)


@pytest.mark.parametrize(("audio", "loads_torch"), [("ast", False), ("whisper", True)])
def test_torch_is_loaded_before_the_first_clip_or_never(audio, loads_torch, awkward):
    code = f"""
import sys, raypipe
loader = raypipe.ClipLoader(raypipe.ClipSpec(audio={audio!r}), "cpu", arrays="numpy")
for step in (loader.prepare, lambda: loader(sys.argv[1])):
    step()
    print("torch" in sys.modules)"""
    printed = command(awkward / "plain.mp4", program=("-c", code)).stdout
    assert printed.split() == [str(loads_torch)] * 2


def test_every_public_name_resolves():
    assert all(getattr(raypipe, name).__name__ == name for name in raypipe.__all__)


def test_every_setting_is_documented():
    docs = "".join(path.read_text() for path in (REPOSITORY / "docs").glob("*.md"))
    for model in (Job, ClipSpec, ManifestOptions, KaldiFbank, MelSpectrogram):
        assert not [name for name in model.model_fields if not re.search(rf"[`.]{name}`", docs)]


def test_links_in_the_docs_lead_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("[cd]*/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [each.lower().replace(" ", "-") for each in headings], (
                    page,
                    anchor,
                )
