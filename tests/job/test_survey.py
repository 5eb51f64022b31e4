"""The one pass over a manifest's files."""

from raypipe import ClipSpec, DecodeError
from raypipe.clips.chunks import Chunking
from raypipe.job.survey import survey_files
from raypipe.manifest import Manifest
from raypipe.storage.health import StoreHealth
from raypipe.worker import work
from raypipe.worker.worker import WorkerSetup
from tests.clips.test_long_videos import CLIPS
from tests.support.executors import InProcessExecutor


def test_one_pass_gives_contents_and_chunks_and_measures_each_file_once(
    make_clip, awkward, monkeypatch
):
    long, short = str(make_clip(CLIPS["mp4"])), str(awkward / "plain.mp4")  # 130 s and 3 s
    paths = [long, short, "/gone.mp4", long, long]
    ends = [None, None, None, 45.0, 10.0]
    rows = Manifest({"key": list("abcde"), "path": paths, "end": ends})
    measured = []

    def measure(file, *others, measure_length=work.measure_length):
        measured.append(file.path)
        return measure_length(file, *others)

    monkeypatch.setattr(work, "measure_length", measure)
    survey = survey_files(
        rows,
        ClipSpec(fps=1),
        WorkerSetup(60, StoreHealth()),
        contents_of={short, "/gone.mp4"},
        chunking=Chunking(seconds=20, above_seconds=20),
        executor=InProcessExecutor(),
    )
    assert survey.chunks == [(0, 7), (3, 3)]
    assert measured == [long, short]
    assert survey.contents.keys() == {short, "/gone.mp4"}
    assert survey.contents[short]["source_frames"] == 75
    assert isinstance(survey.contents["/gone.mp4"], DecodeError)
