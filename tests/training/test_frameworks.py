"""In Lightning, the Hugging Face Trainer and accelerate, the obvious program trains rightly."""

import json
import re

import pytest

from raypipe.synthetic import write_clip
from tests.support.jobs import REPOSITORY, raypipe, write_manifest

pytestmark = pytest.mark.xdist_group("frameworks")
ROWS = 11
BROKEN = 4
WITH_CLIP_SAMPLER = [
    *("lightning", "lightning at an epoch's end", "lightning without its sampler"),
    *("lightning by epochs", "lightning after a last step", "accelerate", "accelerate split"),
]
WITH_OWN_SAMPLER = [
    "lightning with a dataset",
    "accelerate with a dataset",
    "trainer",
    "trainer with a subset",
    "trainer alone",
]
SCRIPTS = [f"jobs/finetune_{name}.py" for name in ("lightning", "transformers")]


@pytest.fixture(scope="module")
def trained(awkward, tmp_path_factory):
    """The folder of the logs, and what was printed. One program runs all, to import only once."""
    from tests.support.executors import make_pack  # `make gpu-check` runs without pyarrow.

    folder = tmp_path_factory.mktemp("frameworks")
    rows = [
        {"key": at, "path": awkward / "plain.mp4", "label": at, "end": 0.6} for at in range(ROWS)
    ]
    rows[BROKEN]["path"] = awkward / "empty.mp4"
    for name, count in (("train", 6), ("test", 3)):
        clips = []
        for at in range(3 * count):
            path = folder / f"{name}{at}.mp4"
            write_clip(path, at % 3 / 3 + at / 400, seconds=0.2, height=32, width=32)
            clips.append({"path": path, "label": "abc"[at % 3]})
        make_pack(clips, folder / f"{name}-pack", audio=None)
    command = raypipe(
        *(write_manifest(folder / "m.jsonl", rows), folder),
        *(*WITH_CLIP_SAMPLER, *WITH_OWN_SAMPLER, *SCRIPTS),
        program=("-m", "tests.programs.train_in_frameworks"),
    )
    return folder, command.stdout


def logs_of(folder, phase):
    """Each rank's batches, as [row, sum of its pixels] for each clip."""
    files = sorted(folder.glob(f"{phase}-*.jsonl"))
    return [list(map(json.loads, file.read_text().splitlines())) for file in files]


@pytest.mark.parametrize("name", WITH_CLIP_SAMPLER + WITH_OWN_SAMPLER)
def test_each_clip_comes_once_an_epoch_with_new_draws_and_a_killed_run_resumes(name, trained):
    folder = trained[0] / name
    ranks = logs_of(folder, "undisturbed")
    steps = len(ranks[0]) // 3
    assert (len(ranks), steps) == ((1, ROWS) if name == "trainer alone" else (2, 3))
    epochs = []
    for start in range(0, 3 * steps, steps):
        epochs.append([clip for own in ranks for batch in own[start:][:steps] for clip in batch])
    good = set(range(ROWS)) - {BROKEN}
    for clips in epochs:
        rows = [row for row, _ in clips if row in good]
        assert set(rows) == good
        # A framework's own sampler fills the last step with a clip that has come already.
        assert len(rows) <= len(good) + (name in WITH_OWN_SAMPLER)
    assert len({tuple(row for row, _ in clips) for clips in epochs}) == 3
    assert all(len({dict(clips)[row] for clips in epochs}) == 3 for row in good)

    killed, resumed = logs_of(folder, "killed"), logs_of(folder, "resumed")
    assert steps < len(killed[0]) < 3 * steps
    assert [before + after for before, after in zip(killed, resumed, strict=True)] == ranks


@pytest.mark.parametrize("name", ["trainer", "accelerate", "accelerate split"])
def test_metrics_see_each_clip_once_and_no_padding(name, trained):
    found = json.loads((trained[0] / name / "undisturbed-0.evaluated").read_text())
    assert found == [at for at in range(ROWS) if at != BROKEN or name != "trainer"]


def test_the_scripts_learn_from_a_pack(trained):
    assert re.findall(r"Accuracy on 9 held-out clips: (\d+)%", trained[1]) == ["100"] * 4


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_makes_its_own_pack_and_resumes(script, tmp_path):
    for _ in range(2):
        command = raypipe(f"--output={tmp_path}", program=(REPOSITORY / script,))
        # Guessing gives 33. With its own small pack the Trainer's script gets 8 of the 9 right.
        assert int(re.search(r"on 9 held-out clips: (\d+)%", command.stdout)[1]) > 80
