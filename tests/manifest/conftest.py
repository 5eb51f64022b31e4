import pytest

from raypipe import read_manifest
from raypipe.config import ManifestOptions


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as a manifest, and gives its rows with the paths relative again."""

    def read(contents, name="m.csv", files=(), keys=False, **options):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        rows = read_manifest(tmp_path / name, options=ManifestOptions(**options))
        for row in rows:
            row["path"] = row["path"].removeprefix(f"{tmp_path}/")
            if not keys:
                del row["key"]
        return rows

    return read
