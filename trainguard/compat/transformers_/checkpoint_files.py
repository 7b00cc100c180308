"""Which files of a Trainer's checkpoint are missing or cut off (transformers 4.57 to 5.27). Nothing is unpickled."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

STATE = "trainer_state.json"
"""Trainer writes it last."""

_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_WEIGHTS_IN_OTHER_FORMATS = ("*/adapter_model.*", "pytorch_model_fsdp*", "global_step*")
_TRAINING_STATE = ("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth", "global_step*/*.pt")
_JSON_ERRORS = (OSError, ValueError, RecursionError)


def step_of(path: Path) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"checkpoint-([0-9]+)", path.name)) else None


def checkpoints_in(output_dir: Path) -> list[Path]:
    """The last one first."""
    found = [path for path in output_dir.glob("checkpoint-*") if step_of(path) is not None and path.is_dir()]
    return sorted(found, key=lambda path: -(step_of(path) or 0))


def last_complete(output_dir: Path) -> Path | None:
    whole = (path for path in checkpoints_in(output_dir) if not (weight_faults(path) or state_faults(path)))
    return next(whole, None)


def saved_state(folder: Path) -> dict[str, Any]:
    return _object(folder / STATE) or {}


def logged_losses(folder: Path) -> list[tuple[int, float]]:
    """Each is the mean of the steps since the one before."""
    log = saved_state(folder).get("log_history")
    entries = [entry for entry in log if isinstance(entry, dict)] if isinstance(log, list) else []
    pairs = ((entry.get("step"), entry.get("loss")) for entry in entries)
    return [(step, loss) for step, loss in pairs if isinstance(step, int) and isinstance(loss, float)]


def saved_step(folder: Path) -> int | None:
    step = saved_state(folder).get("global_step")
    return step if type(step) is int and step >= 0 else None


def is_checkpoint(folder: Path) -> bool:
    """Whether a Trainer began to write a checkpoint here, whatever the folder is called by now."""
    return (folder / "training_args.bin").exists() and (has_training_state(folder) or step_of(folder) is not None)


def has_training_state(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TRAINING_STATE)


def weight_faults(folder: Path) -> list[str]:
    """What is wrong with the files from which Trainer resumes the model."""
    files = [folder / name for name in _WEIGHTS if (folder / name).exists()]
    files += folder.glob("*/adapter_model.safetensors")
    indexes = [] if files else [folder / name for name in _INDEXES if (folder / name).exists()]
    if not (files or indexes or any(any(folder.glob(pattern)) for pattern in _WEIGHTS_IN_OTHER_FORMATS)):
        has_shards = any(folder.glob("model-*-of-*.safetensors"))
        return [f"{_INDEXES[0]} is missing" if has_shards else "it has no weights file that Trainer can load"]
    for index in indexes[:1]:
        shards = (_object(index) or {}).get("weight_map")
        if not (shards and isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
            return [f"{index.name} is cut off or damaged"]
        files += [folder / name for name in sorted(set(shards.values()))]
    config = folder / "config.json"
    faults = [f"{config.name} is cut off or damaged"] if config.exists() and _object(config) is None else []
    return [*file_faults(folder, files), *faults]


def state_faults(folder: Path) -> list[str]:
    """What is wrong with the other files. The optimizer's state is optional, but `trainer_state.json` is not."""
    faults = list(file_faults(folder, [file for pattern in _TRAINING_STATE for file in sorted(folder.glob(pattern))]))
    faults += missing_shards(folder, len(list(folder.glob("rng_state_*.pth"))))
    if saved_step(folder) is None:
        faults.insert(0, f"{STATE} is {'cut off or damaged' if (folder / STATE).exists() else 'missing'}")
    return faults


def missing_shards(folder: Path, ranks: int) -> list[str]:
    """What is missing in FSDP's and DeepSpeed's folders, into which each of `ranks` ranks should write a file."""
    faults = []
    for pattern in ("*/*.distcp", "global_step*/*_optim_states.pt"):
        for shards, count in sorted(Counter(file.parent for file in folder.glob(pattern)).items()):
            if count < ranks:
                faults.append(f"{shards.name} has the files of only {count} of {ranks} ranks")
            if pattern.endswith(".distcp") and not (shards / ".metadata").exists():
                faults.append(f"{shards.name}/.metadata is missing")
    if any(folder.glob("global_step*/*_optim_states.pt")) and not any(folder.glob("latest*")):
        faults.append("DeepSpeed's file 'latest' is missing")
    return faults


def _object(file: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(file.read_text(encoding="utf-8")) if file.is_file() else None
    except _JSON_ERRORS:
        return None
    return content if isinstance(content, dict) else None


def file_faults(folder: Path, files: list[Path]) -> Iterator[str]:
    for file in files:
        name = file.relative_to(folder).as_posix() if file.is_relative_to(folder) else str(file)
        try:
            if not file.is_file():
                yield f"{name} is missing"
            elif not _is_complete(file):
                yield f"{name} is cut off or damaged"
        except OSError as error:
            yield f"{name} cannot be read ({error.strerror or error})"


def _is_complete(file: Path) -> bool:
    with file.open("rb") as opened:
        if file.suffix != ".safetensors":  # A zip archive's directory is at its end. A pickle cannot be checked.
            return opened.read(1) == b"\x80" or zipfile.is_zipfile(opened)
    try:
        with safe_open(file, framework="numpy"):
            return True
    except SafetensorError:
        return False
