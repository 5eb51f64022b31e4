"""No command writes over a file that it reads, by any spelling or link."""

import os
import shutil

import pytest

from raypipe import ClipSpec, ConfigError, Job
from raypipe.cli import main
from raypipe.job.run import run_job
from raypipe.storage.overwriting import check_not_read
from tests.support.archives import pack
from tests.support.executors import InProcessExecutor, make_pack
from tests.support.jobs import snapshot

SPEC = ClipSpec(frames=1, size=16, audio=None)


@pytest.fixture
def folder(awkward, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(awkward / "plain.mp4", "a.mp4")
    for name in ("data.parquet", "videos.tar"):
        pack(tmp_path / name, {"b.mp4": (awkward / "plain.mp4").read_bytes()})
    (tmp_path / "list.csv").write_text("path,label\na.mp4,cat\n")
    (tmp_path / "classes.txt").write_text("cat\n")
    (tmp_path / "job.yaml").write_text("manifest: list.csv\n")
    os.symlink("list.csv", "soft.csv")
    os.link("list.csv", "hard.csv")
    os.symlink(".", "here")
    return tmp_path


@pytest.mark.parametrize(("command", "flag"), [("probe", "--write"), ("preview", "--page")])
@pytest.mark.parametrize(
    ("given", "target"),
    [
        ("data.parquet", "data.parquet"),
        ("*.parquet", "./data.parquet"),
        ("videos.tar", "videos.tar"),
        ("list.csv --root videos.tar", "videos.tar"),
        *(("list.csv", name) for name in ("soft.csv", "hard.csv", "here/list.csv", "a.mp4")),
        ("soft.csv", "list.csv"),
        ("--config job.yaml", "job.yaml"),
        ("list.csv --set read.classes=classes.txt", "classes.txt"),
    ],
)
def test_a_command_refuses_to_write_over_its_input(command, flag, given, target, folder, capsys):
    before = (folder / target).read_bytes()
    assert main([command, *given.split(), flag, target]) == 2
    assert "cannot write over" in capsys.readouterr().err
    assert (folder / target).read_bytes() == before


def run(manifest, out, **settings):
    job = Job(manifest=manifest, output=out, clip=SPEC, progress=False, max_failed=1, **settings)
    return run_job(job, InProcessExecutor())


def test_a_job_refuses_an_output_that_holds_its_input(folder, capsys):
    run(["a.mp4", "absent.mp4"], "out")
    make_pack(["a.mp4"], "pack")
    before = snapshot(folder / "out") | snapshot(folder / "pack")
    for manifest, out in [
        ("out/_failures.jsonl", "here/out"),
        ("out/shard-00000.parquet", "out"),
        ("pack", "here/pack"),
        (["pack/shard-00000.tar::a.mp4"], "pack"),
    ]:
        with pytest.raises(ConfigError, match="cannot write over"):
            run(manifest, out, overwrite=True)
    assert main(["preview", "out", "--page", "out/shard-00000.parquet"]) == 2
    after = snapshot(folder / "out") | snapshot(folder / "pack")
    assert all(after[path] == facts for path, facts in before.items() if path.is_file())


def test_a_folder_of_the_users_called_scratch_is_left_alone(folder):
    (folder / "out" / "_scratch").mkdir(parents=True)
    shutil.copy("a.mp4", "out/_scratch")
    assert run("out/_scratch", "out").ok == 1
    assert os.listdir("out/_scratch") == ["a.mp4"]


def test_a_buckets_file_is_known_by_any_spelling():
    with pytest.raises(ConfigError, match="cannot write over"):
        check_not_read(["gs://b/x/../m.parquet"], ["gcs://anonymous@b//m.parquet?scheme=http"], "")
    check_not_read(["gs://b/m.parquet"], ["s3://b/m.parquet", "gs://c/m.parquet"], "")
