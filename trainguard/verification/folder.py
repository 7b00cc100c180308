"""Identifies a folder's contents by file names and headers. Raises `BadInput` for one that cannot be examined."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from trainguard.compat.transformers_.checkpoint_files import step_of
from trainguard.compat.weight_files import holds_weights
from trainguard.engine.bad_input import BadInput, as_bad_input
from trainguard.render.text import command_line

_TOKENIZER_FILES = ("tokenizer_config", "tokenizer", "special_tokens_map")
_PROCESSOR_FILES = ("preprocessor_config", "processor_config", "video_preprocessor_config")
_SETTINGS = ("config", "adapter_config", "generation_config", *_TOKENIZER_FILES, *_PROCESSOR_FILES)
_VOCABULARIES = ("tokenizer.json", "*vocab*", "*.model", "*.model.v*", "*.spm", "*.tiktoken", "tekken.json")
_NAMES = {"model": "pytorch_model", "adapter_model": "adapter_model"}
"""For each safetensors file that `from_pretrained` reads, the name of its pickled counterpart."""


class Consent(NamedTuple):
    remote_code: bool = False
    pickle: bool = False


@dataclass
class Folder:
    path: Path
    files: list[Path]
    """Those that loading reads the weights from."""
    shapes: dict[str, tuple[int, ...]]
    has_16_bits: bool
    settings: dict[str, dict[str, Any]]
    """The JSON files by stem."""
    is_adapter: bool
    has_standard_names: bool
    """`from_pretrained` would find the files."""

    @property
    def written(self) -> float:
        return max(file.stat().st_mtime for file in self.files)

    @property
    def has_tokenizer(self) -> bool:
        return bool({"tokenizer_config", "tokenizer"} & self.settings.keys())

    @property
    def has_vocabulary(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in _VOCABULARIES)

    @property
    def has_processor(self) -> bool:
        return not self.settings.keys().isdisjoint(_PROCESSOR_FILES)

    @property
    def is_from_trainer(self) -> bool:
        """`save_model` writes this file, after the tokenizer or processor."""
        return (self.path / "training_args.bin").exists()

    @property
    def is_accelerate_state(self) -> bool:
        """`accelerator.save_state` writes weights without a config, for `load_state`."""
        return any(self.path.glob("random_states_*.pkl"))

    @property
    def other_weights(self) -> list[Path]:
        found = filter(holds_weights, sorted((*self.path.glob("*"), *self.path.glob("*/*"))))
        return [
            file
            for file in found
            if file not in self.files and (file.parent == self.path or step_of(file.parent) is None)
        ]

    @property
    def shadowed(self) -> Path | None:
        """A newer weight file that `from_pretrained` ignores, because it finds an older one first."""
        names = _file_names("adapter_model" if self.is_adapter else "model") if self.has_standard_names else []
        present = [self.path / name for name in names if (self.path / name).is_file()]
        return next((file for file in present[1:] if file.stat().st_mtime > self.written), None)

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for file in self.files for name, tensor in _read(file).items()}


def open_folder(path: Path, consent: Consent) -> Folder:
    if not path.is_dir():
        raise BadInput(
            "folder", "this is a file; pass its folder instead" if path.exists() else "no such folder", str(path)
        )
    path = _with_weights(path)
    settings = {stem: _json(file) for stem in _SETTINGS if os.path.lexists(file := path / f"{stem}.json")}
    whole, adapter = _files(path, "model"), _files(path, "adapter_model")
    if not (whole or adapter) and any(path.glob("model-*-of-*.safetensors")):
        message = "the index is missing, so the shards cannot be loaded; the save did not finish"
        raise BadInput("folder", message, str(path / "model.safetensors.index.json"))
    # Where files of other names hold the same tensor, the newest counts.
    others = sorted(filter(holds_weights, path.iterdir()), key=lambda file: (file.lstat().st_mtime, file))
    files = whole or adapter or [file for file in others if file.suffix == ".safetensors"] or others
    if not files:
        message = "no weights found: the folder has no safetensors file and no checkpoint"
        fix = "Call trainer.save_model() after training, or pass the folder that the model was saved to"
        raise BadInput("folder", f"{message}. {fix}", str(path))
    if adapter and not whole and "adapter_config" not in settings:
        raise BadInput("folder", "incomplete adapter: adapter_config.json is missing", str(path))
    if "adapter_config" in settings and not (whole or adapter):
        raise BadInput("folder", "incomplete adapter: adapter_model.safetensors is missing", str(path))
    if not (whole or adapter):
        settings.pop("config", None)  # `from_pretrained` would not find files of these names.
    if not consent.pickle and (pickled := [file for file in files + adapter if file.suffix != ".safetensors"]):
        raise BadInput("folder", "the weights are pickled; pass --allow-pickle if you trust the file", str(pickled[0]))
    headers = {name: header for file in files for name, header in _headers(file).items()}
    has_16_bits = any(dtype.endswith(("F16", "float16")) for _, dtype in headers.values())
    shapes = {name: shape for name, (shape, _) in headers.items()}
    if not shapes:
        raise BadInput("folder", "the file contains no tensors", str(files[0]))
    return Folder(path, files, shapes, has_16_bits, settings, bool(adapter and not whole), bool(whole or adapter))


def other_tensors(folder: Folder, consent: Consent) -> tuple[list[torch.Tensor], tuple[str, ...]]:
    """The tensors in the folder's other weight files, except copies of the model, and the unreadable files."""
    tensors: list[torch.Tensor] = []
    unread = []
    for file in folder.other_weights:
        try:
            if file.suffix != ".safetensors" and not consent.pickle:
                raise ValueError("it is a pickle")
            found = _read(file)
        except Exception:
            unread.append(file.relative_to(folder.path).as_posix())
        else:
            tensors += found.values() if folder.shapes.keys().isdisjoint(found) else ()
    return tensors, tuple(unread)


def shards_of(index: Path) -> list[Path]:
    with as_bad_input("folder", "the file is not a valid index of shards", str(index)):
        return sorted({index.parent / shard for shard in _json(index)["weight_map"].values()})


def _with_weights(path: Path) -> Path:
    """The folder itself, or else the only model or adapter inside it, or else its last checkpoint."""
    if any(map(holds_weights, path.iterdir())):
        return path
    if shard := min([*path.glob("*.distcp"), *path.glob("*model*/*.distcp")], default=None):
        command = command_line("accelerate", "merge-weights", shard.parent, path)
        raise BadInput("folder", f"this is a sharded FSDP checkpoint; merge it first: {command}", str(path))
    if any(path.glob("global_step*/*_states.pt")):
        command = command_line("python", path / "zero_to_fp32.py", path, path, "--safe_serialization")
        raise BadInput("folder", f"this is a sharded ZeRO checkpoint; merge it first: {command}", str(path))
    checkpoints = [inner for inner in path.iterdir() if step_of(inner) is not None and inner.is_dir()]
    saved = {file.parent for name in ("config.json", "adapter_config.json") for file in path.glob(f"*/{name}")}
    saved = {inner for inner in saved.difference(checkpoints) if any(map(holds_weights, inner.iterdir()))}
    if len(saved) == 1:
        return saved.pop()
    if saved:
        raise BadInput("folder", f"found several models or adapters; pass one, such as {min(saved)}", str(path))
    return _with_weights(max(checkpoints, key=lambda inner: step_of(inner) or 0)) if checkpoints else path


def _file_names(stem: str) -> list[str]:
    """In the order in which `from_pretrained` tries them."""
    return [name + index for name in (f"{stem}.safetensors", f"{_NAMES[stem]}.bin") for index in ("", ".index.json")]


def _files(path: Path, stem: str) -> list[Path]:
    for name in _file_names(stem):
        if os.path.lexists(file := path / name):
            return shards_of(file) if name.endswith(".json") else [file]
    return []


def _json(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise BadInput("folder", "this is a folder or a broken link, not a file", str(file))
    with as_bad_input("folder", "the file is truncated, or is not UTF-8 JSON", str(file)):
        content = json.loads(file.read_text(encoding="utf-8"))  # As Transformers reads it.
    if not isinstance(content, dict):
        raise BadInput("folder", "the file does not contain a JSON object", str(file))
    return content


def _headers(file: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    if not file.is_file():
        raise BadInput("folder", "this weight file is missing", str(file))
    with as_bad_input("folder", "the file is truncated, or is not a weight file", str(file)):
        if file.suffix != ".safetensors":
            return {name: (tuple(each.shape), str(each.dtype)) for name, each in _read(file, "meta").items()}
        with safe_open(file, framework="pt") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (it is not a mapping)
            return {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}


def _read(file: Path, device: str = "cpu") -> dict[str, torch.Tensor]:
    if file.suffix != ".safetensors":
        content = torch.load(file, map_location=device, weights_only=True)
        nested = [
            content[key] for key in ("state_dict", "model_state_dict", "model") if isinstance(content.get(key), dict)
        ]
        content = next(iter(nested), content)
        return {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}
    with safe_open(file, framework="pt") as opened:
        return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (it is not a mapping)
