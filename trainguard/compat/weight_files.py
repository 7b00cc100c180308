"""Which of the files in a saved folder hold a model's weights."""

from pathlib import Path

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")
_OTHER_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "random_states", "record-")


def holds_weights(file: Path) -> bool:
    return file.suffix in _SUFFIXES and not file.name.startswith(_OTHER_STATE)
