"""The second promise: what a release has written opens whole, resumes and grows."""

import json
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from torch.utils.data import DataLoader

from raypipe import (
    ClipDataset,
    ClipLoader,
    ClipSampler,
    ClipSpec,
    ConfigError,
    Job,
    JobError,
    PackSpec,
    ShardDataset,
    collate,
    read_manifest,
    read_shards,
)
from raypipe.cli import main
from raypipe.job.run import pack_job, run_job
from tests.programs.released_outputs import (
    CLIP,
    OUTPUTS,
    job_for,
    job_of_links,
    rows_in,
    samples_in,
)
from tests.support.archives import contents
from tests.support.executors import InProcessExecutor
from tests.support.jobs import helper, raypipe, results_in, snapshot
from tests.support.reference import assert_close
from tests.support.releases import CURRENT, assert_same
from tests.support.servers import http_server
from tests.support.shards import flip_bit, unfinish, write_shards

pytestmark = pytest.mark.xdist_group("releases")
FORMAT_VERSIONS = {"listed": 1, "table": 1, "pack": 2, "typed": 3, "appended": 3}


@pytest.fixture(scope="module")
def url(awkward):
    with http_server(awkward) as server:
        yield server.url


@pytest.fixture(scope="module")
def written(released, awkward, url, tmp_path_factory):
    """The folder into which 0.2.0 has written its outputs, and what it read back from them."""
    folder = tmp_path_factory.mktemp("written")
    raypipe(awkward, folder, url, program=helper("released_outputs"), **released("0.2.0"))
    package, found = pickle.loads((folder / "found").read_bytes())
    assert package.startswith(str(released("0.2.0")["cwd"]))
    return folder, found


@pytest.mark.ray
@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_of_0_2_opens_whole(name, written):
    folder, found = written
    layout = json.loads((folder / name / "_job.json").read_text())
    assert layout["format_version"] == FORMAT_VERSIONS[name]
    assert main(["verify", str(folder / name)]) == 0
    assert {sample["label"] for sample in found[name]} == {0, 1, 2, 3, 5}
    assert_same(samples_in(folder / name), found[name])


@pytest.mark.ray
@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_of_0_2_resumes_to_the_same_bytes_and_grows(name, written, awkward, tmp_path):
    out = shutil.copytree(written[0] / name, tmp_path / name)
    run = pack_job if name == "pack" else run_job
    rows = rows_in(awkward)
    whole = results_in(out)
    relabelled = job_for(name, [rows[0] | {"label": 8}, *rows[1:]], tmp_path)
    with pytest.raises(ConfigError, match="other values in their columns"):
        run(relabelled.model_copy(update={"append": True}), InProcessExecutor())
    unfinish(out, 0)
    unfinish(out, 1)
    kept = {path: facts for path, facts in snapshot(out).items() if path.match("shard-00002.*")}
    run(job_for(name, rows, tmp_path), InProcessExecutor())
    assert results_in(out) == whole
    assert kept.items() < snapshot(out).items()

    # The new row comes first, so that the old ones can only be known by their keys.
    new_row = {"path": str(awkward / "hevc.mp4"), "label": 9, "end": 1.0}
    grown = job_for(name, [new_row, *rows], tmp_path).model_copy(update={"append": True})
    run(grown, InProcessExecutor())
    assert whole.items() < results_in(out).items()
    *old, added = samples_in(out)
    assert [sample["key"] for sample in old] == [sample["key"] for sample in written[1][name]]
    assert added["label"] == 9


@pytest.mark.ray
def test_a_pack_of_0_2_takes_no_rows_with_a_separate_audio_file(written, awkward, tmp_path):
    out = shutil.copytree(written[0] / "pack", tmp_path / "pack")
    row = {"path": str(awkward / "no_audio.mp4"), "audio_path": str(awkward / "audio_only.mp4")}
    job = job_for("pack", [*rows_in(awkward), row | {"label": 9}], tmp_path)
    before = results_in(out)
    with pytest.raises(ConfigError, match="did not read the files in the column audio_path"):
        pack_job(job.model_copy(update={"append": True}), InProcessExecutor())
    assert results_in(out) == before


@pytest.mark.ray
@pytest.mark.parametrize("name", ["appended", "pack"])
def test_an_output_of_0_2_never_mixes_two_looks(name, written, awkward, hdr_clips, tmp_path):
    out = shutil.copytree(written[0] / name, tmp_path / name)
    run = pack_job if name == "pack" else run_job
    row = {"path": str(hdr_clips["pq"]), "key": "hdr", "label": 9}
    job = job_for(name, [*rows_in(awkward), row], tmp_path).model_copy(update={"append": True})
    insisting = job.model_copy(update={"clip": CLIP.model_copy(update={"tone_map": True})})
    with pytest.raises(ConfigError, match="tone_map"):
        run(insisting, InProcessExecutor())

    run(job, InProcessExecutor())
    flat = ClipLoader(CLIP.model_copy(update={"tone_map": False}), "cpu")(row)
    assert_close(samples_in(out)[-1]["video"], flat["video"], levels=5)
    assert (flat["video"].float() - ClipLoader(CLIP, "cpu")(row)["video"]).abs().mean() > 20


@pytest.mark.ray
def test_a_pack_of_0_2_takes_no_rows_with_arrays(written, awkward, tmp_path):
    out = shutil.copytree(written[0] / "pack", tmp_path / "pack")
    row = {"path": str(awkward / "hevc.mp4"), "label": 9, "pose": np.eye(2)}
    job = job_for("pack", [*rows_in(awkward), row], tmp_path)
    before = results_in(out)
    with pytest.raises(ConfigError, match="column 'pose' as text"):
        pack_job(job.model_copy(update={"append": True}), InProcessExecutor())
    assert results_in(out) == before


@pytest.mark.ray
def test_an_output_of_0_2_goes_on_with_the_text_of_arrays(released, awkward, tmp_path):
    program = """
import sys, numpy, raypipe
video, out = sys.argv[1:]
rows = [{"path": video, "key": f"k{at}", "pose": numpy.eye(2)} for at in range(2)]
clip = {"frames": 1, "size": 16, "audio": None}
raypipe.run(raypipe.Job(manifest=rows, output=out, clip=clip, shard_size=1, decoder="cpu"))
"""
    out = tmp_path / "out"
    raypipe(awkward / "plain.mp4", out, program=("-c", program), **released("0.2.0"))
    unfinish(out, 1)
    raypipe(awkward / "plain.mp4", out, program=("-c", program))
    assert [sample["pose"] for sample in read_shards(out)] == ["[[1. 0.]\n [0. 1.]]"] * 2


@pytest.mark.ray
def test_a_pack_of_0_2_grows_with_the_encoding_that_it_began_with(written, awkward, tmp_path):
    out = shutil.copytree(written[0] / "pack", tmp_path / "pack")
    rows = rows_in(awkward)
    job = job_for("pack", [*rows, rows[0] | {"key": "again"}], tmp_path)
    job = job.model_copy(update={"append": True})
    for name in ("crf", "x264_preset", "key_frame_interval", "reference_interval", "ready_audio"):
        insisting = PackSpec(short_side=64, **{name: getattr(PackSpec(), name)})
        with pytest.raises(ConfigError, match=f"pack.{name} was"):
            pack_job(job.model_copy(update={"pack": insisting}), InProcessExecutor())
    pack_job(job, InProcessExecutor())
    released_clip, *_, added_clip = contents(read_manifest(out))
    assert added_clip == released_clip


@pytest.mark.ray
@pytest.mark.parametrize("name", ["listed", "table", "pack"])
def test_damage_to_an_output_of_0_2_is_found(name, written, tmp_path):
    out = shutil.copytree(written[0] / name, tmp_path / name)
    (shard,) = out.glob("shard-00000.*")
    flip_bit(shard, shard.read_bytes().index(b"mdat" if name == "pack" else b"NUMPY") + 300)
    if name != "pack":
        for given in (out, shard):
            with pytest.raises(JobError, match="its checksum differs"):
                list(read_shards(given))
    assert main(["verify", str(out)]) == 1
    for given in (out, shard):
        with pytest.raises((JobError, ConfigError), match="failed verification"):
            ClipDataset(given, CLIP) if name == "pack" else ShardDataset(given)


@pytest.mark.ray
def test_a_copied_tar_of_0_2_is_not_read_in_part_or_after_it_is_replaced(written, tmp_path):
    whole = (written[0] / "table" / "shard-00000.tar").read_bytes()
    shard = tmp_path / "shard-00000.tar"
    shard.write_bytes(whole)
    dataset = ShardDataset(shard)
    with tarfile.open(shard) as tar:
        offsets = [member.offset for member in tar]
    for offset in offsets:
        for data in (whole[:offset], whole[:offset] + b"?" + whole[offset + 1 :]):
            shard.write_bytes(data)
            with pytest.raises(JobError, match="cut short or damaged"):
                list(read_shards(tmp_path))
    with pytest.raises(OSError, match="has changed"):
        dataset[0]


@pytest.mark.ray
def test_links_of_0_2_keep_their_keys_wherever_they_stand(written, url, tmp_path):
    out = shutil.copytree(written[0] / "links", tmp_path / "links")
    unfinish(out, 0)
    (out / "_receipts" / "shard-00000.json").write_text("")
    first = job_of_links(url, [1, 2], tmp_path)
    run_job(first.model_copy(update={"append": False}), InProcessExecutor())
    for _ in range(2):
        run_job(job_of_links(url, [0, 2, 1], tmp_path), InProcessExecutor())
    samples = list(read_shards(out))
    assert [each["label"] for each in samples] == [1, 2, 0]
    assert [each["key"].rpartition("_")[2] for each in samples[:2]] == ["plain", "plain-2"]

    sampler = ClipSampler(ClipDataset(first.manifest, CLIP), 1)
    sampler.load_state_dict(written[1]["links"])
    assert len(list(sampler)) == 1


@pytest.mark.ray
def test_a_streams_state_from_0_2_resumes(written, awkward):
    folder, found = written
    raypipe(awkward, folder, program=helper("resume_stream"), **CURRENT)
    _, batches = found["stream"]
    assert len(batches) == 2
    assert_same(pickle.loads((folder / "resumed").read_bytes()), batches)


@pytest.mark.ray
def test_a_samplers_state_from_0_2_resumes(written, awkward):
    state, row_numbers = written[1]["sampler"]
    dataset = ClipDataset(rows_in(awkward), ClipSpec(frames=1, size=16, audio=None))
    sampler = ClipSampler(dataset, 2)
    sampler.load_state_dict(state)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
    assert [batch["row"].tolist() for batch in loader] == row_numbers
    assert len(row_numbers) == 2


@pytest.mark.ray
@pytest.mark.parametrize(
    "shard_format", ["parquet", pytest.param("webdataset", marks=pytest.mark.slow)]
)
def test_a_job_and_a_stream_of_0_1_resume_and_grow(
    shard_format, released, manifest, awkward, tmp_path
):
    out = tmp_path / "out"
    arguments = (manifest, out, shard_format, tmp_path / "state.json")
    old = raypipe(*arguments, program=helper("job_and_stream"), **released("0.1.0"))
    whole, samples = results_in(out), list(read_shards(out))
    assert [each.get("window_index") for each in samples] == [0, 1, 0, 1, None, 0, 1]
    # A killed run leaves shards without a receipt, and rows without a shard.
    for shard in sorted(out.glob("shard-*"))[1::2]:
        (out / "_receipts" / f"{shard.stem}.json").unlink()
    sorted(out.glob("shard-*"))[1].unlink()
    before = snapshot(out)

    new = raypipe(*arguments, program=helper("job_and_stream"), **CURRENT)
    assert (new.answers, len(new.answers)) == (old.answers, 3)
    assert results_in(out) == whole
    assert all(snapshot(out)[each] == before[each] for each in sorted(out.glob("shard-*"))[::2])
    assert_same(list(read_shards(out)), samples)
    assert_same(list(ShardDataset(out)), samples)

    # The new row comes first, so that the old ones can only be found in the shards.
    grown = tmp_path / "grown.jsonl"
    row = {"path": str(awkward / "plain.mp4"), "label": 9, "end": 1.0}
    grown.write_text(f"{json.dumps(row)}\n{manifest.read_text()}")
    before = snapshot(out)
    settings = {"clip": CLIP, "format": shard_format, "split_seconds": 2, "progress": False}
    run_job(Job(manifest=grown, output=out, append=True, **settings), InProcessExecutor())
    *kept, added = ShardDataset(out)
    assert_same(kept, samples)
    assert added["label"] == 9
    assert all(snapshot(out)[each] == before[each] for each in before if "shard-" in each.name)
    assert "newer raypipe" in raypipe("status", out, expect=2, **released("0.1.0")).stderr


def test_an_earlier_release_refuses_a_new_output(released, awkward, tmp_path):
    write_shards(tmp_path, awkward, [{}], ClipSpec(frames=1, size=16))
    paths = [tmp_path, tmp_path / "shard-00000.parquet"]
    command = raypipe(*paths, program=helper("count_samples"), **released("0.2.0"))
    folder, single_shard = command.answers
    assert folder.startswith("ConfigError")
    assert "newer raypipe" in folder
    assert single_shard == "1"  # It is ordinary Parquet.
