"""A job of 0.2.0 resumes if its list was read rightly, and is refused if the list was misread."""

import io
import shutil
import tarfile

import pytest

from raypipe import ConfigError, read_manifest, read_shards
from raypipe.job.run import run_job
from tests.programs.released_lists import job_for
from tests.support.archives import pack
from tests.support.executors import InProcessExecutor
from tests.support.jobs import helper, raypipe, results_in
from tests.support.shards import unfinish

pytestmark = [pytest.mark.xdist_group("releases"), pytest.mark.ray]
RIGHT = ["fields.tar", "vggsound.csv"]
MISREAD = ["questions.csv", "twice.tar"]


@pytest.fixture(scope="module")
def folder(released, awkward, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")
    video = (awkward / "plain.mp4").read_bytes()
    for name in ("1", "2", "3", "aaaaaaaaaaa_000030", "bbbbbbbbbbb_000001"):
        shutil.copy(awkward / "plain.mp4", folder / f"{name}.mp4")
    members = {"a.mp4": video, "a.cls": b"1", "a.info.json": b'{"title": "A"}', "b.mp4": video}
    pack(folder / "fields.tar", members)
    (folder / "vggsound.csv").write_text("aaaaaaaaaaa,30,dog,train\nbbbbbbbbbbb,1,cat,test\n")
    (folder / "questions.csv").write_text("id,video_id,question\n1,2,who\n2,1,what\n")
    with tarfile.open(folder / "twice.tar", "w") as tar:
        for name, data in [("k.mp4", video), ("k.cls", b"1"), ("k.mp4", video), ("k.cls", b"2")]:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    manifests = [folder / name for name in RIGHT + MISREAD]
    raypipe(*manifests, program=helper("released_lists"), **released("0.2.0"))
    return folder


@pytest.mark.parametrize("name", RIGHT)
def test_a_list_that_was_read_rightly_resumes_with_the_columns_that_it_had(name, folder):
    job = job_for(folder / name)
    out = (folder / name).with_suffix(".out")
    whole = results_in(out)
    unfinish(out, 0)
    run_job(job, InProcessExecutor())
    assert results_in(out) == whole
    assert ("title" in read_manifest(folder / name)[0]) == (name == "fields.tar")


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("name", MISREAD)
def test_a_list_that_was_misread_stays_readable_and_is_not_added_to(name, append, folder):
    out = (folder / name).with_suffix(".out")
    if append and name == "questions.csv":
        (folder / name).write_text((folder / name).read_text() + "3,3,where\n")
    before = results_in(out)
    with pytest.raises(ConfigError, match=r"misread|other values in their columns"):
        run_job(job_for(folder / name, append=append), InProcessExecutor())
    assert results_in(out) == before
    assert len(list(read_shards(out))) == 2
