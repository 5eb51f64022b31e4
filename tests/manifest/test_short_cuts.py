"""Large lists take short cuts, which have to give what the rules for one row give."""

import gc
import random

import pytest

from raypipe import ConfigError
from raypipe.manifest import cells
from raypipe.manifest.keys import safe_key, safe_keys
from raypipe.storage import locations

PIECES = [*"ab-_./~?#é \n", "..", "::", "s3://", "x" * 170]


def some_texts(draw, pieces):
    count = draw.randrange(4)
    return ["".join(draw.choices(pieces, k=draw.randrange(4))) for _ in range(count)]


def test_keys():
    draw = random.Random(0)
    for _ in range(3000):
        texts = some_texts(draw, PIECES)
        assert safe_keys(texts) == list(map(safe_key, texts))


@pytest.mark.parametrize("folder", ["/data", "s3://bucket/a?region=x", "https://host/a"])
def test_paths(folder):
    draw = random.Random(0)
    for _ in range(3000):
        names = list(filter(None, some_texts(draw, [each for each in PIECES if each != "::"])))
        expected = [locations.join(folder, name) for name in names]
        assert locations.join_all(folder, names) == expected


def test_rows_of_a_table(read, monkeypatch):
    draw = random.Random(0)
    lines = [
        "a.mp4,1",
        "b.mp4, 2 ",
        "",
        ",",
        "# c.mp4,3",
        "#1.mp4,4",
        "Path,Label",
        "d.mp4",
        "e,5,",
    ]
    texts = ["\n".join(["path,label", "z.mp4,0", *draw.choices(lines, k=3)]) for _ in range(150)]
    quick = list(map(read, texts))
    monkeypatch.setattr(cells, "_is_plain", lambda *_: False)
    assert quick == list(map(read, texts))


def test_the_garbage_collector_runs_again_after_a_refusal(read):
    with pytest.raises(ConfigError):
        read("")
    assert gc.isenabled()
