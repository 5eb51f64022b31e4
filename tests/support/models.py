"""Fetches the models of jobs/embed_and_search.py before the tests, which reach no network."""

from pathlib import Path

CACHE = Path(__file__).parents[2] / ".venv" / "models"
NAMES = ("facebook/dinov2-small", "openai/whisper-tiny")

if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    for name in NAMES:
        snapshot_download(name, cache_dir=CACHE, allow_patterns=["config.json", "*.safetensors"])
    (CACHE / "complete").touch()
