"""Each named dataset, on a small imitation of its layout. The frames say which video a row got."""

import gzip
import json

import pandas as pd
import pytest

from raypipe import ClipLoader, ClipSpec, ConfigError, Job, read_manifest
from raypipe.cli import main
from raypipe.manifest.datasets.entries import ENTRIES
from tests.support.archives import tar_bytes, zip_bytes
from tests.support.media import Clip, Video, numbers_in

A, B, C = 0, 80, 160
"""The numbers on the first frames of three videos, each of 75 frames at 25 fps."""
UPLOAD = "https://www.youtube.com/watch?v=aaaaaaaaaaa"
ENDS = ClipSpec(sampler="linspace", frames=2, size=None, audio=None)


@pytest.fixture
def video(make_clip):
    def video(first):
        return make_clip(Clip("v.mp4", video=Video(first_number=first), audio=None)).read_bytes()

    return video


@pytest.fixture
def lay_out(tmp_path, video):
    """Writes files. A number stands for a video, and a dict or a list for JSON."""

    def lay_out(files):
        for name, content in files.items():
            if isinstance(content, int):
                content = video(content)
            elif isinstance(content, dict | list):
                content = json.dumps(content)
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return lay_out


def seen(manifest, *columns, root=None, **options):
    """Return each row's first and last frame, and its values in these columns."""
    rows = read_manifest(manifest, root, options)
    assert len({row["key"] for row in rows}) == len(rows)
    loader = ClipLoader(ENDS, "cpu", arrays="numpy")
    return [(*numbers_in(loader(row)["video"]), *map(row.get, columns)) for row in rows]


def cut(data, count):
    step = len(data) // count + 1
    return [data[at * step : (at + 1) * step] for at in range(count)]


def test_activitynet(lay_out):
    segments = [{"segment": [0.0, 1.0], "label": "Fun"}, {"segment": [2.0, 2.6], "label": "Polo"}]
    database = {
        "aaa": {"duration": 3.0, "subset": "training", "url": UPLOAD, "annotations": segments},
        "-bb": {"subset": "validation", "annotations": segments[1:]},
        "ccc": {"subset": "testing", "annotations": []},
    }
    listed = {"version": "VERSION 1.3", "taxonomy": [{"nodeName": "Fun"}], "database": database}
    videos = {"v1-2/train/v_aaa.mp4": A, "v1-3/train_val/v_-bb.mkv": B, "v1-3/test/v_ccc.webm": C}
    folder = lay_out({"activity_net.v1-3.min.json": listed, **videos})
    assert seen(folder, "label", "split", dataset="activitynet") == [
        (A, A + 24, "Fun", "training"),
        (A + 50, A + 64, "Polo", "training"),
        (B + 50, B + 64, "Polo", "validation"),
        (C, C + 74, None, "testing"),
    ]


def test_activitynet_captions(lay_out):
    train = {"v_a": {"duration": 3, "timestamps": [[0, 1], [1, 3.01]], "sentences": ["Up.", "On."]}}
    val = {"v_b": {"duration": 3, "timestamps": [[2, 3]], "sentences": ["Down."]}}
    lists = {"captions/train.json": train, "captions/val_1.json": val, "captions/test_ids.json": []}
    folder = lay_out({**lists, "videos/v_a.mp4": A, "videos/v_b.mkv": B})
    assert seen(folder, "caption", "split", dataset="activitynet_captions") == [
        (A, A + 24, "Up.", "train"),
        (A + 25, A + 74, "On.", "train"),
        (B + 50, B + 74, "Down.", "val_1"),
    ]


def test_charades_with_its_file_of_classes(lay_out, video):
    listed = (
        "id,subject,scene,script,objects,actions,length\n"
        'AO8RW,HR43,Kitchen,"He sits, and eats.",cup;dish,c001 0.00 1.00;c000 2.00 3.00,3.0\n'
        "12345,HR43,Hall,She waits.,,,3.0\n"
    )
    members = {"Charades_v1/AO8RW.mp4": video(A), "Charades_v1/12345.mp4": video(B)}
    folder = lay_out(
        {
            "Charades/Charades_v1_train.csv": listed,
            "Charades/Charades_v1_classes.txt": "c000 Holding some clothes\nc001 Sitting down\n",
            "Charades_v1.zip": zip_bytes(members),
        }
    )
    assert seen(folder, "label", "split", dataset="charades") == [
        (A, A + 24, "c001", "train"),
        (A + 50, A + 74, "c000", "train"),
        (B, B + 74, None, "train"),
    ]
    classes = str(folder / "Charades/Charades_v1_classes.txt")
    options = {"dataset": "charades", "classes": classes, "where": {"id": "AO8RW"}}
    found = seen(folder, "label", "label_name", **options)
    assert [row[2:] for row in found] == [(1, "Sitting down"), (0, "Holding some clothes")]


def test_charades_sta(lay_out):
    listed = "AO8RW 0.0 1.0##a person sits, then eats.\n00MFE 1.0 2.0##person opens #2.\n"
    videos = {"Charades_v1_480/AO8RW.mp4": A, "Charades_v1_480/00MFE.mp4": B}
    folder = lay_out({"charades_sta_test.txt": listed, **videos})
    assert seen(folder, "caption", "split", dataset="charades_sta") == [
        (A, A + 24, "a person sits, then eats.", "test"),
        (B + 25, B + 49, "person opens #2.", "test"),
    ]


@pytest.mark.parametrize(("file", "first"), [("clips/clip1.mp4", 0), ("full_scale/vid1.mp4", 50)])
def test_ego4d_nlq_takes_the_times_of_the_files_that_are_there(file, first, lay_out, caplog):
    times = {"clip_start_sec": 0, "clip_end_sec": 1, "video_start_sec": 2, "video_end_sec": 3}
    queries = [times | {"query": "Where is it?"}, times | {"query": None}]
    clip = {"clip_uid": "clip1", "clip_start_sec": 0, "clip_end_sec": 3, "video_start_sec": 2}
    clip["annotations"] = [{"language_queries": queries}, {"language_queries": []}]
    videos = [{"video_uid": "none", "clips": []}]
    videos.append({"video_uid": "vid1", "split": "val", "clips": [clip]})
    folder = lay_out({"v2/annotations/nlq_val.json": {"videos": videos}, f"v2/{file}": B})
    found = seen(folder, "caption", "split", dataset="ego4d_nlq")
    assert found == [(B + first, B + first + 24, "Where is it?", "val")]
    assert "left out 2 rows of nlq_val.json with no caption" in caplog.text


def test_epic_kitchens_goes_by_its_times_and_not_by_its_frames(lay_out):
    header = "narration_id,participant_id,video_id,narration_timestamp,start_timestamp,"
    header += "stop_timestamp,start_frame,stop_frame"
    folder = lay_out(
        {
            "EPIC_100_validation.csv": f"{header},narration,verb_class\n"
            "P01_11_0,P01,P01_11,00:00:00.560,00:00:01.00,00:00:02.00,60,120,take plate,0\n",
            "EPIC_100_test_timestamps.csv": f"{header}\n"
            "P02_101_0,P02,P02_101,00:00:02.100,00:00:02.00,00:00:03.00,100,150\n",
            "P01/videos/P01_11.MP4": A,
            "P02/videos/P02_101.MP4": B,
        }
    )
    assert seen(folder, "caption", "split", "verb_class", dataset="epic_kitchens") == [
        (B + 50, B + 74, None, "test", None),
        (A + 25, A + 49, "take plate", "validation", "0"),
    ]


def test_ssv2_in_the_parts_that_it_ships_as(lay_out, video):
    members = {f"20bn-something-something-v2/{at}.webm": video(n) for at, n in [(7, A), (12, B)]}
    parts = cut(gzip.compress(tar_bytes(members)), 3)
    train = [{"id": "12", "label": "holding a cup", "template": "Holding [something]"}]
    folder = lay_out(
        {
            **{f"20bn-something-something-v2-{at:02}": part for at, part in enumerate(parts)},
            "labels/train.json": train,
            "labels/test.json": [{"id": "7"}],
            "labels/test-answers.csv": "7;Dropping something, then leaving\n",
            "labels/labels.json": {
                "Dropping something, then leaving": "0",
                "Holding something": "1",
            },
        }
    )
    assert seen(folder, "label", "caption", "split", dataset="ssv2") == [
        (A, A + 74, None, None, "test"),
        (B, B + 74, "Holding something", "holding a cup", "train"),
    ]
    options = {"dataset": "ssv2", "classes": str(folder / "labels/labels.json"), "root": folder}
    assert seen(folder / "labels/train.json", "label", **options) == [(B, B + 74, 1)]
    assert seen(folder / "labels/test-answers.csv", "label", **options) == [(A, A + 74, 0)]


def test_ucf101(lay_out):
    folder = lay_out(
        {
            "ucfTrainTestlist/trainlist01.txt": "YoYo/v_YoYo_g08_c01.avi 2\r\n",
            "ucfTrainTestlist/testlist01.txt": "Archery/v_Archery_g01_c01.avi\r\n",
            "ucfTrainTestlist/testlist02.txt": "YoYo/v_YoYo_g08_c01.avi\r\n",
            "ucfTrainTestlist/classInd.txt": "1 Archery\r\n2 YoYo\r\n",
            "UCF-101/Archery/v_Archery_g01_c01.avi": A,
            "UCF-101/YoYo/v_YoYo_g08_c01.avi": B,
        }
    )
    classes = str(folder / "ucfTrainTestlist/classInd.txt")
    assert seen(folder, "label", "label_name", "split", dataset="ucf101", classes=classes) == [
        (A, A + 74, 0, "Archery", "test"),
        (B, B + 74, 1, "YoYo", "train"),
    ]
    second = seen(folder / "ucfTrainTestlist/*list02.txt", "split", root=folder, dataset="ucf101")
    assert second == [(B, B + 74, "test")]


def test_hmdb51(lay_out):
    folder = lay_out(
        {
            "splits/brush_hair_test_split1.txt": "April_#1_(a)_0.avi 2 \n",
            "splits/wave_test_split1.txt": "Hi!_0.avi 1 \nHi!_1.avi 0 \n",
            "splits/wave_test_split2.txt": "Hi!_0.avi 2 \nHi!_1.avi 1 \n",
            "brush_hair/April_#1_(a)_0.avi": A,
            "wave/Hi!_0.avi": B,
            "wave/Hi!_1.avi": C,
        }
    )
    assert seen(folder, "label", "split", dataset="hmdb51") == [
        (A, A + 74, "brush_hair", "test"),
        (B, B + 74, "wave", "train"),
        (C, C + 74, "wave", "unused"),
    ]


def test_msrvtt_is_not_cut_again(lay_out):
    times = {"url": UPLOAD, "start time": 1.0, "end time": 2.0}
    videos = [
        {"id": 1, "video_id": "video0", "category": 9, "split": "train", **times},
        {"id": 0, "video_id": "video1", "category": 0, "split": "validate", **times},
    ]
    captions = [
        ("video1", "a dog"),
        ("video0", "a car"),
        ("video1", "a dog"),
        ("video1", "it runs"),
    ]
    sentences = [{"video_id": each, "caption": text} for each, text in captions]
    listed = {"info": {"year": "2016"}, "videos": videos, "sentences": sentences}
    files = {"TrainValVideo/video0.mp4": A, "TrainValVideo/video1.mp4": B}
    folder = lay_out({"train_val_videodatainfo.json": listed, **files})
    assert seen(folder, "caption", "label", "split", dataset="msrvtt") == [
        (A, A + 74, "a car", 9, "train"),
        (B, B + 74, "a dog", 0, "validate"),
        (B, B + 74, "a dog", 0, "validate"),
        (B, B + 74, "it runs", 0, "validate"),
    ]
    flat = [videos[0] | {"video": "video0.mp4", "caption": ["a car", "it drives"]}]
    found = seen(lay_out({"copy.json": flat}) / "copy.json", "caption", dataset="msrvtt")
    assert found == [(A, A + 74, "a car"), (A, A + 74, "it drives")]


def test_openvid_in_whole_and_split_zips(lay_out, video):
    first, second = cut(zip_bytes({"b_1_0to75.mp4": video(B)}), 2)
    listed = "video,caption,aesthetic score,frame,fps,seconds\n"
    listed += (
        'b_1_0to75.mp4,"A dog, asleep.",5.1,75,25.0,3.0\n---a_0_9to84.mp4,A car.,4,75,25.0,3\n'
    )
    folder = lay_out(
        {
            "data/train/OpenVid-1M.csv": listed,
            "OpenVid_part0.zip": zip_bytes({"---a_0_9to84.mp4": video(A)}),
            "OpenVid_part1_partaa": first,
            "OpenVid_part1_partab": second,
            "OpenVidHD/OpenVidHD_part_1.zip": zip_bytes({"b_1_0to75.mp4": video(C)}),
        }
    )
    found = seen(folder, "caption", dataset="openvid")
    assert found == [(B, B + 74, "A dog, asleep."), (A, A + 74, "A car.")]


def test_videofolder_with_classes_as_folders(lay_out):
    folder = lay_out({"train/cat/1.mp4": A, "train/dog_training/1.mp4": B, "val/cat/1.mp4": C})
    assert seen(folder, "label", "split", dataset="videofolder") == [
        (A, A + 74, "cat", "train"),
        (B, B + 74, "dog_training", "train"),
        (C, C + 74, "cat", "validation"),
    ]


def test_videofolder_with_metadata_agrees_with_its_own_library(lay_out, tmp_path_factory):
    datasets = pytest.importorskip("datasets")
    folder = lay_out(
        {
            "train/metadata.csv": "file_name,text\nb/1.mp4,second\n1.mp4,first\n",
            "test/metadata.csv": "file_name,text\n1.mp4,third\n",
            **{"train/1.mp4": A, "train/b/1.mp4": B, "test/1.mp4": C, "test/unlisted.mp4": A},
        }
    )
    assert seen(folder, "text", "split", dataset="videofolder") == [
        (C, C + 74, "third", "test"),
        (B, B + 74, "second", "train"),
        (A, A + 74, "first", "train"),
    ]
    cache = str(tmp_path_factory.mktemp("datasets"))
    theirs = datasets.load_dataset("videofolder", data_dir=str(folder), cache_dir=cache)
    expected = {
        (row["video"]["path"], row["text"], split)
        for split, rows in theirs.items()
        for row in rows.data.to_pylist()
    }
    rows = read_manifest(folder, options={"dataset": "videofolder"})
    assert {(row["path"], row["text"], row["split"]) for row in rows} == expected


CUT_FROM_YOUTUBE = {
    "vggsound": ("vggsound.csv", "aaaaaaaaaaa,1,dog,train\n", "video/aaaaaaaaaaa_000001.mp4"),
    "kinetics": (
        "val.csv",
        "label,youtube_id,time_start,time_end,split\ndog,aaaaaaaaaaa,1,11,val\n",
        "val/dog/aaaaaaaaaaa_000001_000011.mp4",
    ),
    "audioset": (
        "eval_segments.csv",
        "# Segments csv\n# YTID, start_seconds, end_seconds, positive_labels\n"
        'aaaaaaaaaaa, 1.000, 11.000, "/m/0bt9lr"\n',
        "aaaaaaaaaaa_1.000.mp4",
    ),
    "webvid": (
        "results.csv",
        "videoid,name,page_dir,contentUrl\n17,A dog,001_050,http://127.0.0.1:1/17.mp4\n",
        "001_050/17.mp4",
    ),
    "cavmae": (
        "list.json",
        {"data": [{"video_id": "a_1", "wav": "/x/a_1.wav", "video_path": "/x/", "labels": "m1"}]},
        "a_1.mp4",
    ),
}


@pytest.mark.parametrize("name", CUT_FROM_YOUTUBE)
def test_lists_that_need_no_name_give_the_same_rows_with_it(name, lay_out):
    list_name, listed, file = CUT_FROM_YOUTUBE[name]
    path = lay_out({list_name: listed, file: B}) / list_name
    assert seen(path, dataset=name) == [(B, B + 74)]
    (named,) = read_manifest(path, options={"dataset": name})
    (unnamed,) = read_manifest(path)
    assert named.items() >= unnamed.items()


def test_panda70m(lay_out):
    listed = "videoID,url,timestamp,caption\n"
    listed += f"aaaaaaaaaaa,{UPLOAD},\"[['0:00:00.000', '0:00:01.000'], ['0:00:02.000', "
    listed += "'0:00:03.000']]\",\"['Up.', 'Down.']\"\n"
    folder = lay_out({"panda70m_testing.csv": listed, "aaaaaaaaaaa.mp4": A})
    found = seen(folder, "caption", "split", dataset="panda70m")
    assert found == [(A, A + 24, "Up.", "testing"), (A + 50, A + 74, "Down.", "testing")]


def test_every_entry_has_a_test():
    tests = " ".join([*globals(), *CUT_FROM_YOUTUBE])
    assert [name for name in ENTRIES if name not in tests] == []


def test_an_entry_of_ones_own_in_a_job_file(lay_out):
    games = {"g1": {"fold": 2, "events": [{"at": [1, 2], "what": "goal"}]}}
    folder = lay_out({"notes.json": {"games": games}, "halves/match_g1.mkv": C})
    (folder / "job.yaml").write_text(
        f"manifest: {folder}\n"
        "read:\n"
        "  dataset:\n"
        "    lists: notes.json\n"
        "    rows: games/{game}/events/*\n"
        "    columns: {label: what, split: fold, start: at.0, end: at.1}\n"
        "    values: {split: {1: train, 2: test}}\n"
        "    files: halves/match_{game}.mp4\n"
    )
    job = Job.from_yaml(folder / "job.yaml")
    found = seen(job.manifest, "label", "split", dataset=job.read.dataset)
    assert found == [(C + 25, C + 49, "goal", "test")]


def test_rows_that_were_read_by_name_can_be_given_back(lay_out):
    folder = lay_out({"charades_sta_test.txt": "AO8RW 1.0 2.0##a person sits.\n", "AO8RW.mp4": A})
    rows = read_manifest(folder, options={"dataset": "charades_sta"})
    assert read_manifest(pd.DataFrame(rows), options={"dataset": "charades_sta"}) == rows
    assert read_manifest(pd.DataFrame(rows)) == read_manifest(rows) == rows


def test_the_command_line_takes_the_name_and_the_conditions(lay_out, capsys):
    listed = "a.avi 1\nb.avi 2\nc.avi 0\n"
    folder = lay_out({"wave_test_split1.txt": listed, "wave/a.avi": A, "wave/b.avi": B})
    page = folder / "page.html"
    flags = ["--dataset", "hmdb51", "--where", "split=test", "--page", str(page)]
    assert main(["preview", str(folder), "--frames", "1", *flags]) == 0
    assert [f"wave_{name}" in page.read_text() for name in "abc"] == [False, True, False]


MANY_CAPTIONS = {f"v_{at}": {"timestamps": [[0, 1]], "sentences": ["Up."]} for at in range(5000)}


@pytest.mark.parametrize(
    ("name", "list_name", "listed"),
    [
        ("activitynet", "a.json", {"version": "1.3", "database": {"a": {"annotations": []}}}),
        ("activitynet_captions", "val_1.json", MANY_CAPTIONS),
        ("charades_sta", "a.txt", "AO8RW 0.0 6.9##a person is putting a book on a shelf.\n"),
        ("charades", "a.csv", "id,subject,actions\nAO8RW,HR43,c001 0.00 1.00\n"),
        ("ego4d_nlq", "a.json", {"videos": [{"video_uid": "a", "clips": [{"clip_uid": "b"}]}]}),
        ("epic_kitchens", "a.csv", "narration_id,participant_id,video_id,verb\nP_1,P,P_11,take\n"),
        ("hmdb51", "run_test_split2.txt", "a.avi 1 \nb.avi 2 \n"),
        ("msrvtt", "a.json", {"videos": [{"video_id": "v"}], "sentences": [{"video_id": "v"}]}),
        ("ssv2", "a.json", [{"id": "1", "label": "a cup", "template": "[something]"}]),
    ],
    ids=lambda value: value if value in list(ENTRIES) else "",
)
def test_without_its_name_a_list_is_refused_in_a_few_words(name, list_name, listed, lay_out):
    path = lay_out({list_name: listed}) / list_name
    with pytest.raises(ConfigError, match=r"read\.dataset") as raised:
        read_manifest(path)
    assert len(str(raised.value).replace(str(path), "")) < 300


@pytest.mark.parametrize(
    ("dataset", "files", "message"),
    [
        ("activitynet_caption", {}, "did you mean 'activitynet_captions'"),
        ("charades", {"a.csv": "id\n1\n"}, "no list named Charades_v1_"),
        ("charades_sta", {"charades_sta_test.txt": "A 0 1##x\nB 1##y\n"}, "line 2: 'B 1##y'"),
        ("hmdb51", {"run_test_split1.txt": "a.avi 3\n"}, "'3' is not one of 1, 2, 0"),
        (
            "activitynet_captions",
            {"train.json": {"v_a": {"timestamps": [[0, 1]], "sentences": ["a", "b"]}}},
            "timestamps and sentences differ in length",
        ),
        ("ego4d_nlq", {"v1/nlq_val.json": {}, "v2/nlq_val.json": {}}, "it has both v1/nlq_val"),
        ("videofolder", {"metadata.csv": "name\na.mp4\n"}, "should be called file_name"),
        ({"lists": "a.csv", "colums": {}}, {}, "colums"),
    ],
)
def test_a_list_that_is_not_as_its_entry_says_is_refused(dataset, files, message, lay_out):
    with pytest.raises(ConfigError, match=message):
        read_manifest(lay_out(files), options={"dataset": dataset})
