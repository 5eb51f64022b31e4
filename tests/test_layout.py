"""The package's shape, and that the docs keep up with it."""

import ast
import graphlib
import re

import pytest

import raypipe
from tests.support.jobs import REPOSITORY, helper
from tests.support.jobs import raypipe as command

PACKAGE = REPOSITORY / "raypipe"
MODULES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# Each may import only those before it. docs/architecture.md lists them in reverse.
PARTS = [
    *(
        "errors",
        "limits",
        "sample",
        "column_types",
        "arrays",
        "failures",
        "heartbeat",
        "synthetic",
        "storage",
    ),
    *("config", "manifest", "audio", "decode", "transforms", "clips", "packing", "shards"),
    *("worker", "job", "training", "compat", "distributed", "cli", "__main__"),
]


def imports_of(module):
    """Yield every module that it imports, within functions and for type checking too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{e.name}" for e in node.names if e.name != "__version__")
            yield from (name if name in MODULES else node.module for name in names)


def test_imports_run_one_way():
    graph = {name: set(imports_of(name)).intersection(MODULES) for name in MODULES}
    graphlib.TopologicalSorter(graph).prepare()  # which raises for a circle
    for module, imported in graph.items():
        for other in imported:
            assert PARTS.index(other.split(".")[1]) <= PARTS.index(module.split(".")[1]), (
                module,
                other,
            )


def test_only_distributed_imports_ray_and_only_one_module_its_private_side():
    for module, path in MODULES.items():
        packages = {name.partition(".")[0] for name in imports_of(module)}
        assert "ray" not in packages or module.startswith("raypipe.distributed"), module
        assert "unittest" not in packages, module
        is_private = re.search(r"\bray\.[\w.]*?\b(_|core\.)|__ray_", path.read_text())
        assert bool(is_private) == (module == "raypipe.distributed.ray_private"), module


def test_the_root_stays_small():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


@pytest.mark.parametrize(
    ("names", "absent"),
    [
        ("raypipe", {"torch", "ray", "av", "numpy"}),
        ("raypipe.cli:parse_arguments", {"torch", "ray", "pydantic"}),
        ("raypipe:run raypipe:stream raypipe:read_manifest raypipe:read_shards", {"torch", "ray"}),
        ("raypipe.worker.child", {"torch", "ray", "pyarrow"}),
        ("raypipe.job.run", {"torch", "ray"}),
        ("raypipe.cli.doctor", {"torch", "ray", "pyarrow"}),
        ("raypipe.cli.probe", {"torch", "ray"}),
        ("raypipe.distributed.batch.pool", {"torch"}),
        ("raypipe:ClipLoader raypipe:VideoReader", {"ray", "pyarrow", "PyNvVideoCodec"}),
    ],
)
def test_what_an_import_loads(names, absent):
    loaded = command(*names.split(), program=helper("imports")).stdout.split()
    assert "raypipe" in loaded
    assert not absent.intersection(loaded)


@pytest.mark.parametrize(("audio", "loads_torch"), [("ast", False), ("whisper", True)])
def test_torch_is_loaded_before_the_first_clip_or_never(audio, loads_torch, awkward):
    printed = command(awkward / "plain.mp4", audio, program=helper("when_torch_loads")).stdout
    assert printed.split() == [str(loads_torch)] * 2


def test_the_architecture_page_names_only_what_exists():
    page = (REPOSITORY / "docs" / "architecture.md").read_text()
    source = "\n".join(path.read_text() for path in MODULES.values())
    files = re.findall(r"`([\w/]+\.py)`", page)
    assert [file for file in files if not list(PACKAGE.glob(f"**/{file}"))] == []
    names = re.findall(r"`((?:[A-Z][a-z]\w*\.)?\w+)`", page)
    words = set(re.findall(r"\w+", source)) | set(PARTS)
    assert [name for name in names if not words.issuperset(name.split("."))] == []
    assert min(len(files), len(names)) > 20


def test_every_public_name_resolves():
    assert all(getattr(raypipe, name).__name__ == name for name in raypipe.__all__)
