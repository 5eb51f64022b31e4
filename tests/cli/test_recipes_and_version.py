"""What a user has who installed the wheel, and has no clone."""

import subprocess
import sys
import zipfile

import pytest

import raypipe as package
from raypipe import ConfigError, Job
from raypipe.cli import main
from tests.support.jobs import REPOSITORY, raypipe

RECIPES = sorted(each for each in (REPOSITORY / "jobs").iterdir() if each.is_file())


def test_the_wheel_has_the_recipes_and_its_version(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    assert {each.name.partition("-")[0] for each in site.iterdir()} == {"raypipe"}
    installed = {"cwd": site, "environment": {"PYTHONPATH": str(site)}}

    assert raypipe("--version", **installed).stdout == f"raypipe {wheel.name.split('-')[1]}\n"
    assert package.__version__ == wheel.name.split("-")[1]
    listed = raypipe("recipes", **installed).stdout
    assert all(f"\n  {each.stem} " in listed for each in RECIPES)
    refusal = raypipe("run", "--config", "vggsound", expect=2, **installed).stderr
    assert "data/vggsound/vggsound.csv" in refusal


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda each: each.name)
def test_a_recipe_is_printed_as_it_is(recipe, capsys):
    for name in (recipe.stem, recipe.name):
        assert main(["recipes", name]) == 0
        assert capsys.readouterr().out == recipe.read_text()


def test_a_file_comes_before_a_recipe_and_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vggsound").mkdir()
    (tmp_path / "kinetics").write_text("manifest: mine")
    assert Job.from_yaml("vggsound") == Job.from_yaml(REPOSITORY / "jobs" / "vggsound.yaml")
    assert Job.from_yaml("kinetics") == Job(manifest="mine")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("VGGSound", "did you mean 'vggsound'"),
        ("train_av", "train_av is a script"),
        ("jobs/qwen_vl.yaml", "give just 'qwen_vl'"),
        ("mine.yaml", "mine.yaml: No such file"),
        ("x" * 5000 + ".yaml", "File name too long"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_name_gets_a_hint(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        Job.from_yaml(name)
