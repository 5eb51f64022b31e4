"""Filter a table, decode its clips, embed them, and find a clip's nearest neighbours in SQL.

    python embed_and_search.py MANIFEST OUT [--query KEY] [--skip-label LABEL]

It needs `pip install transformers duckdb`, and downloads two small models from Hugging Face.
"""

import argparse
import os

import duckdb
import numpy as np
import pyarrow as pa
import torch

import raypipe

IMAGE_MODEL, AUDIO_MODEL = "facebook/dinov2-small", "openai/whisper-tiny"
# DINOv2's own preprocessing, and the first 30 s as Whisper's mel features.
SPEC = raypipe.ClipSpec(
    frames=4,
    size=224,
    short_side=256,
    interpolation="bicubic",
    augment={"normalize": True},
    audio="whisper",
    metadata=True,
)
NEIGHBOURS = """
    SELECT clip.key,
           list_cosine_similarity(clip.looks, query.looks) AS looks,
           list_cosine_similarity(clip.sounds, query.sounds) AS sounds
    FROM read_parquet($files) AS clip, read_parquet($files) AS query
    WHERE query.key = coalesce($key, (SELECT min(key) FROM read_parquet($files)))
      AND clip.key <> query.key
    ORDER BY 2 DESC LIMIT 5
"""


class Embed:
    """Ray builds this once in each actor, and calls it on batches of clips."""

    def __init__(self, device: str) -> None:
        from transformers import AutoModel

        self.device = device
        self.image_model = AutoModel.from_pretrained(IMAGE_MODEL).to(device).eval()
        self.audio_model = AutoModel.from_pretrained(AUDIO_MODEL).encoder.to(device).eval()

    @torch.inference_mode()
    def __call__(self, batch: dict[str, np.ndarray]) -> pa.Table:
        video, mel = (torch.tensor(batch[name], device=self.device) for name in ("video", "audio"))
        frames = self.image_model(video.flatten(0, 1)).pooler_output
        looks = frames.unflatten(0, video.shape[:2]).mean(dim=1)
        # Each state covers two mel frames. Those of the padding are left out of the mean.
        states = self.audio_model(mel).last_hidden_state
        lengths = np.maximum(1, batch["audio_valid_length"] // 2)
        sounds = torch.stack(
            [each[:n].mean(dim=0) for each, n in zip(states, lengths, strict=True)]
        )
        vector = pa.list_(pa.float32())
        return pa.table(
            {
                "key": batch["key"],
                "path": batch["path"],
                "seconds": batch["source_duration"],
                "looks": pa.array(looks.tolist(), vector),
                "sounds": pa.array(sounds.tolist(), vector),
            }
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest")
    parser.add_argument("out", help="a new or empty folder for the Parquet files")
    parser.add_argument("--query", metavar="KEY", help="(default: the first key)")
    parser.add_argument("--skip-label", metavar="LABEL", help="leave these rows out")
    options = parser.parse_args()
    if os.path.isdir(options.out) and os.listdir(options.out):
        parser.error(f"{options.out} is not empty")

    raypipe.connect()
    import ray.data

    table = ray.data.from_items(raypipe.read_manifest(options.manifest))
    if skipped := options.skip_label:
        table = table.filter(lambda row: str(row.get("label")) != skipped)
    clips = raypipe.read_clips(table, SPEC, errors="drop")
    has_gpu = torch.cuda.is_available()
    embeddings = clips.map_batches(
        Embed,
        fn_constructor_args=("cuda" if has_gpu else "cpu",),
        batch_size=4,
        num_gpus=int(has_gpu),
        num_cpus=0,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    embeddings.write_parquet(options.out)

    parameters = {"files": f"{options.out}/*.parquet", "key": options.query}
    if not (neighbours := duckdb.execute(NEIGHBOURS, parameters).fetchall()):
        raise SystemExit(f"{options.out} lacks the query's clip, or holds no other")
    print(f"The clips that look most like {options.query or 'the one with the first key'}:")
    for key, looks, sounds in neighbours:
        print(f"=> {key}: looks {looks:.3f}, sounds {sounds:.3f}")


if __name__ == "__main__":
    main()
