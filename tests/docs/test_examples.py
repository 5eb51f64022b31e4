"""Runs the examples in the docs."""

import re
import shlex
import shutil

import pytest
import yaml

from raypipe import Job
from raypipe.job.run import run_job
from raypipe.synthetic import write_clip
from tests.support.archives import pack
from tests.support.executors import InProcessExecutor, make_pack
from tests.support.jobs import REPOSITORY, WITHOUT_RAY, helper, raypipe, started

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
PAGES.remove(REPOSITORY / "docs" / "tutorial.md")  # test_tutorial.py follows it.
USES_RAY = re.compile(r"\bray\b|\b(connect|run|pack|stream|read_clips|read_dataset)\(")


def blocks(language):
    for page in PAGES:
        found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        yield from ((f"{page.stem}-{at}", text) for at, text in enumerate(found))


@pytest.fixture
def run_examples(tmp_path):
    """Runs examples, given by name, in one process and among the files that they may use."""
    write_clip(match := tmp_path / "match.mp4", seconds=5, height=144, width=256)
    (videos := tmp_path / "videos").mkdir()
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(match, tmp_path / name)
        shutil.copy(match, videos / name)
    manifest = videos / "list.csv"
    manifest.write_text("path,label,split\na.mp4,cat,train\nb.mp4,dog,train\n")
    for name, shard_format in [("shards", "parquet"), ("tars", "webdataset")]:
        job = Job(manifest=manifest, output=tmp_path / name, format=shard_format)
        run_job(job, InProcessExecutor())
    make_pack(manifest, tmp_path / "my_pack")

    def run(examples, environment=()):
        for name, text in examples.items():
            (tmp_path / name).write_text(text)
        options = {"program": helper("run_examples"), "cwd": tmp_path, "environment": environment}
        with started(*examples, **options) as command:
            assert command.finish(timeout_seconds=900).status == 0, command.stderr
        return re.findall(r"^ran (.*)", command.stdout, re.M)

    return run


def test_the_examples_without_ray(run_examples):
    examples = {name: text for name, text in blocks("python") if not USES_RAY.search(text)}
    assert run_examples(examples) == list(examples) != []


@pytest.mark.ray
def test_the_readmes_example(run_examples, shared_head, tmp_path):
    (command,) = re.findall(r"^    raypipe (pack .*)", PAGES[0].read_text(), re.M)
    shutil.rmtree(tmp_path / "my_pack")
    (tmp_path / "parts").mkdir()
    ids = ["aaaaaaaaaaa", "bbbbbbbbbbb"]
    (tmp_path / "vggsound.csv").write_text("".join(f"{each},30,{each},train\n" for each in ids))
    for each in ids:
        members = {f"video/{each}_000030.mp4": (tmp_path / "a.mp4").read_bytes()}
        pack(tmp_path / "parts" / f"{each}.tar.gz", members)
    printed = raypipe(*shlex.split(command), cwd=tmp_path, program=WITHOUT_RAY).stdout
    assert "2 rows: 2 ok" in printed

    example = dict(blocks("python"))["README-0"]
    shapes = "assert (video.shape, audio.shape) == ((4, 8, 3, 224, 224), (4, 128, 1024))\n"
    labels = "assert sorted(label[ok].tolist()) == [0, 1]\n"
    ran = run_examples({"readme": example + shapes + labels}, shared_head.environment)
    assert ran == ["readme"]


@pytest.mark.ray
@pytest.mark.slow
def test_the_other_examples_with_ray(run_examples, shared_head):
    examples = {name: text for name, text in blocks("python") if USES_RAY.search(text)}
    del examples["README-0"]
    assert run_examples(examples, shared_head.environment) == list(examples) != []


@pytest.mark.parametrize(("name", "text"), list(blocks("yaml")), ids=lambda text: text[:12])
def test_yaml_examples_are_valid_jobs(name, text):
    assert Job(**{"manifest": "m"} | yaml.safe_load(text)) != Job(manifest="m")
