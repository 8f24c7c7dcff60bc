"""Finds the models that are timed."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.roofline import ModelShape


def model_folder(model: str) -> Path:
    """Every engine gets a folder, so that no start-up time includes the network."""
    if Path(model).is_dir():
        return Path(model).resolve()
    patterns = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
    return Path(snapshot_download(model, allow_patterns=patterns))


def model_shape(folder: Path) -> ModelShape:
    return ModelShape.from_config(json.loads((folder / "config.json").read_text()))
