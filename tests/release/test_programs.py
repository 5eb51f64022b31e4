"""The first promise: a program that follows a release's docs gives the same samples today."""

import pickle

import pytest

from tests.support.jobs import REPOSITORY, helper, raypipe
from tests.support.releases import CURRENT, RELEASES, assert_same

# No doc of a release shows these, so they were free to change.
INTERNAL = {"bytes_per_pixel"}


@pytest.mark.parametrize("version", RELEASES)
def test_a_released_program_gives_the_same_samples(version, released, manifest, tmp_path):
    def run(options):
        raypipe(version, manifest, tmp_path / "results", program=helper("public_api"), **options)
        return pickle.loads((tmp_path / "results").read_bytes())

    old_file, old_names, old = run(released(version))
    new_file, new_names, new = run(CURRENT)
    assert old_file.startswith(str(released(version)["cwd"]))
    assert new_file.startswith(str(REPOSITORY))
    for name, parameters in old_names.items():
        if name.rpartition(".")[2] in INTERNAL:
            continue
        for now, was in zip(new_names[name][: len(parameters)], parameters, strict=True):
            assert now == was or (now[:2] == was[:2] and "empty" in was[2]), name  # now optional
        assert all("empty" not in default for _, _, default in new_names[name][len(parameters) :])
    assert_same(new, old)
