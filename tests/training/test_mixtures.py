"""`mix`, the types of a batch, and the collator for Hugging Face models."""

from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

from raypipe import (
    ClipDataset,
    ClipSampler,
    ClipSpec,
    ConfigError,
    DecodingLoader,
    ShardDataset,
    collate,
    collate_for_transformers,
    mix,
    read_manifest,
)
from tests.support.executors import make_pack
from tests.support.shards import write_shards

SPEC = ClipSpec(frames=1, size=16, audio=None)


def listed(awkward, labels):
    return [{"key": at, "path": awkward / "plain.mp4", "label": e} for at, e in enumerate(labels)]


def test_a_datasets_share_is_its_weight_whatever_its_size(awkward, tmp_path, caplog):
    make_pack([awkward / "plain.mp4"], tmp_path, short_side=32)
    large = [row | {"weight": 5} for row in listed(awkward, ["cat"] * 1999)]
    rows = mix({"small": tmp_path, "large": large}, {"small": 3, "large": 7})
    assert len({row["key"] for row in rows}) == 2000
    assert rows[1]["manifest_weight"] == 5
    dataset = ClipDataset(rows, SPEC)
    assert (dataset[0]["ok"], dataset[0]["dataset"]) == (True, "small")
    (draws,) = ClipSampler(dataset, 2000, weights="weight")
    assert abs(Counter(rows[each.row]["dataset"] for each in draws)["small"] - 600) < 80
    assert not caplog.text
    ClipSampler(dataset)
    next(iter(DataLoader(dataset, shuffle=True, collate_fn=collate)))
    assert caplog.text.count('weights="weight"') == 2


@pytest.mark.parametrize("weights", [{"a": 1}, {"a": 1, "b": -1}, {"a": 0, "b": 0}, [1, 2]])
def test_invalid_weights_are_refused(weights, awkward):
    with pytest.raises(ConfigError, match="weight"):
        mix(dict.fromkeys("ab", listed(awkward, ["cat"])), weights)


def test_a_list_of_datasets_is_not_taken_for_videos(awkward, tmp_path):
    for given in ([awkward, tmp_path], ["a.csv", "b.csv"]):
        with pytest.raises(ConfigError, match=r"raypipe\.mix"):
            ClipDataset(given)


def test_class_numbers_merge_only_when_asked_to(awkward):
    def numbered(names):
        return read_manifest(listed(awkward, names), options={"classes": names})

    def labels(*datasets, **options):
        return [row.get("label") for row in mix(dict(enumerate(datasets)), **options)]

    pets, wild, bare = numbered(["cat", "dog"]), numbered(["ant", "cat"]), listed(awkward, [0, 1])
    classes = ["ant", "cat", "dog"]
    assert labels(pets, wild, listed(awkward, [None]), classes=classes) == [1, 2, 0, 1, None]
    assert labels(bare, listed(awkward, [None])) == [0, 1, None]
    assert labels(bare, bare, classes=range(2)) == [0, 1, 0, 1]
    for datasets, options in [
        ((pets, wild), {}),
        ((bare, bare), {}),
        ((listed(awkward, [0, -1]),) * 2, {}),
        ((bare, bare), {"classes": ["0", "1", "cat"]}),
        ((listed(awkward, ["cat"]), bare), {}),
        ((pets, bare), {"classes": classes}),
    ]:
        with pytest.raises(ConfigError, match="would merge"):
            labels(*datasets, **options)


def uneven_rows(awkward):
    good, broken = str(awkward / "plain.mp4"), str(awkward / "empty.mp4")
    return [
        {"key": "a", "path": good, "label": 3, "score": 1, "end": 0.5, "id": 1},
        {"key": "b", "path": good, "score": 1.5, "end": 0.5, "id": "x", "caption": "hello"},
        {"key": "c", "path": broken, "score": 2, "end": 0.5, "id": 2},
    ]


def assert_even(batches, labels):
    kinds = [{name: getattr(e, "dtype", type(e)) for name, e in each.items()} for each in batches]
    assert all(each == kinds[0] for each in kinds)
    assert [kinds[0][name] for name in ("score", "id", "caption")] == [torch.float64, list, list]
    assert [each["label"].item() for each in batches] == labels


def test_a_batchs_keys_and_types_follow_from_the_manifest(awkward, tmp_path):
    dataset = ClipDataset(uneven_rows(awkward), SPEC)
    assert "label" not in dataset[1]
    # The second rank's last batch is only padding.
    ranks = [ClipSampler(dataset, 1, shuffle=False, rank=at, world_size=2) for at in range(2)]
    loaders = [DataLoader(dataset, batch_sampler=each, collate_fn=collate) for each in ranks]
    assert_even([batch for loader in loaders for batch in loader], [3, -100, -100, -100])
    write_shards(tmp_path, awkward, uneven_rows(awkward), SPEC, format="webdataset")
    assert_even(list(DataLoader(ShardDataset(tmp_path), collate_fn=collate)), [3, -100])


def test_so_they_do_where_the_trainer_decodes(awkward, nvdec):
    loader = DecodingLoader(ClipDataset(uneven_rows(awkward), SPEC), decoder=nvdec)
    assert_even(list(loader), [3, -100, -100])


def test_a_stock_models_loss_passes_over_failed_clips_and_padding(awkward):
    from transformers import VideoMAEConfig, VideoMAEForVideoClassification

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = VideoMAEConfig(image_size=16, num_frames=2, num_hidden_layers=1, **sizes)
    model = VideoMAEForVideoClassification(config).eval()
    rows = listed(awkward, [1, 1])
    rows[1]["path"] = awkward / "empty.mp4"
    dataset = ClipDataset(
        rows, ClipSpec(frames=2, size=16, audio=None, augment={"normalize": True})
    )
    sampler = ClipSampler(dataset, 3, shuffle=False)
    (inputs,) = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate_for_transformers)
    assert inputs["labels"].tolist() == [1, -100, -100]
    alone = model(**collate_for_transformers([dataset[0]])).loss
    torch.testing.assert_close(model(**inputs).loss, alone)


@pytest.mark.parametrize(
    ("label", "normalize", "kept", "advice"),
    [
        (1, True, {"label"}, "remove_unused_columns=False"),
        (1, False, None, "'normalize': True"),
        ("cat", True, None, "list_classes"),
        ([1, 2], True, None, "weigh by `ok`"),
    ],
)
def test_the_collator_says_what_to_write(label, normalize, kept, advice, awkward):
    spec = ClipSpec(frames=1, size=16, audio=None, augment={"normalize": normalize})
    sample = ClipDataset(listed(awkward, [label]), spec)[0]
    with pytest.raises(ConfigError, match=advice):
        collate_for_transformers([{name: sample[name] for name in kept or sample}])
