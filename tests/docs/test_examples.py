"""Runs the examples in the docs."""

import re
import shutil

import pytest
import yaml

from raypipe import Job
from raypipe.synthetic import write_clip
from tests.support.jobs import REPOSITORY, helper, started

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
PAGES.remove(REPOSITORY / "docs" / "tutorial.md")  # test_tutorial.py follows it.
USES_RAY = re.compile(r"\bray\b|\b(connect|run|pack|stream|read_clips)\(")


def blocks(language):
    for page in PAGES:
        found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        yield from ((f"{page.stem}-{at}", text) for at, text in enumerate(found))


@pytest.mark.ray
@pytest.mark.parametrize("need_ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_python_examples_run(need_ray, tmp_path):
    write_clip(match := tmp_path / "match.mp4", seconds=5, height=144, width=256)
    (videos := tmp_path / "videos").mkdir()
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(match, tmp_path / name)
        shutil.copy(match, videos / name)
    (videos / "list.csv").write_text("path,label,split\na.mp4,cat,train\nb.mp4,dog,train\n")
    examples = {
        name: text for name, text in blocks("python") if bool(USES_RAY.search(text)) == need_ray
    }
    for name, text in examples.items():
        (tmp_path / name).write_text(text)
    with started(*examples, program=helper("run_examples"), cwd=tmp_path) as command:
        assert command.finish(timeout_seconds=900).status == 0, command.stderr
    assert re.findall(r"^ran (.*)", command.stdout, re.M) == list(examples)
    assert len(examples) > 10


@pytest.mark.parametrize(("name", "text"), list(blocks("yaml")), ids=lambda text: text[:12])
def test_yaml_examples_are_valid_jobs(name, text):
    assert Job(manifest="m", **yaml.safe_load(text)) != Job(manifest="m")
