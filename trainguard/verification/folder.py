"""What a folder holds, by its file names and headers. Raises `BadInput` for one that cannot be examined."""

import json
import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from trainguard.compat.weight_files import holds_weights
from trainguard.preflight.errors import BadInput, as_bad_input

_SETTINGS = ("config", "adapter_config", "generation_config", "tokenizer_config", "tokenizer", "special_tokens_map")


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

    @property
    def written(self) -> float:
        return max(file.stat().st_mtime for file in self.files)

    @property
    def has_tokenizer(self) -> bool:
        return bool({"tokenizer_config", "tokenizer"} & self.settings.keys())

    @property
    def has_other_weights(self) -> bool:
        found = (*self.path.glob("*"), *self.path.glob("*/*"))
        return any(holds_weights(file) and file not in self.files and step_of(file.parent) is None for file in found)

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for file in self.files for name, tensor in _read(file).items()}


def step_of(path: Path) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"checkpoint-(\d+)", path.name)) else None


def open_folder(path: Path, consent: Consent) -> Folder:
    if not path.is_dir():
        raise BadInput("folder", "it is a file; name its folder" if path.exists() else "no such folder", str(path))
    path = _with_weights(path)
    settings = {stem: _json(file) for stem in _SETTINGS if (file := path / f"{stem}.json").exists()}
    whole, adapter = _files(path, "model", "pytorch_model"), _files(path, "adapter_model", "adapter_model")
    files = whole or adapter or sorted(path.glob("*.safetensors")) or sorted(filter(holds_weights, path.iterdir()))
    if not files:
        raise BadInput("folder", "it holds no weights: no safetensors file and no checkpoint", str(path))
    if adapter and not whole and "adapter_config" not in settings:
        raise BadInput("folder", "it holds an adapter's weights without their adapter_config.json", str(path))
    if not (whole or adapter):
        settings.pop("config", None)  # `from_pretrained` would not find files of these names.
    if not consent.pickle and (pickled := [file for file in files + adapter if file.suffix != ".safetensors"]):
        raise BadInput("folder", "it is a pickle, which is loaded only with --allow-pickle", str(pickled[0]))
    headers = {name: header for file in files for name, header in _headers(file).items()}
    has_16_bits = any(dtype.endswith(("F16", "float16")) for _, dtype in headers.values())
    shapes = {name: shape for name, (shape, _) in headers.items()}
    return Folder(path, files, shapes, has_16_bits, settings, is_adapter=bool(adapter and not whole))


def _with_weights(path: Path) -> Path:
    """The folder itself, or else the only model or adapter inside it, or else its last checkpoint."""
    if any(map(holds_weights, path.iterdir())):
        return path
    if shard := min([*path.glob("*.distcp"), *path.glob("*model*/*.distcp")], default=None):
        command = shlex.join(["accelerate", "merge-weights", str(shard.parent), str(path)])
        raise BadInput("folder", f"it holds the shards of a distributed checkpoint; merge them: {command}", str(path))
    if any(path.glob("global_step*/*_states.pt")):
        command = shlex.join(["python", str(path / "zero_to_fp32.py"), str(path), str(path), "--safe_serialization"])
        raise BadInput("folder", f"it holds the shards of a ZeRO checkpoint; merge them: {command}", str(path))
    checkpoints = [inner for inner in path.iterdir() if step_of(inner) is not None and inner.is_dir()]
    saved = {file.parent for name in ("config.json", "adapter_config.json") for file in path.glob(f"*/{name}")}
    saved = {inner for inner in saved.difference(checkpoints) if any(map(holds_weights, inner.iterdir()))}
    if len(saved) == 1:
        return saved.pop()
    if saved:
        raise BadInput("folder", f"it holds several models or adapters; name one, such as {min(saved)}", str(path))
    return _with_weights(max(checkpoints, key=lambda inner: step_of(inner) or 0)) if checkpoints else path


def _files(path: Path, safe: str, pickled: str) -> list[Path]:
    for name in (f"{safe}.safetensors", f"{pickled}.bin"):
        if (path / name).exists():
            return [path / name]
        if (index := path / f"{name}.index.json").exists():
            with as_bad_input("folder", "it is no index of weights", str(index)):
                return sorted({path / shard for shard in _json(index)["weight_map"].values()})
    return []


def _json(file: Path) -> dict[str, Any]:
    with as_bad_input("folder", "it is truncated or no JSON", str(file)):
        content = json.loads(file.read_bytes())
    if not isinstance(content, dict):
        raise BadInput("folder", "it holds no JSON object", str(file))
    return content


def _headers(file: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    if not file.exists():
        raise BadInput("folder", "this file of weights is missing", str(file))
    with as_bad_input("folder", "it is truncated or no file of weights", str(file)):
        if file.suffix != ".safetensors":
            return {name: (tuple(each.shape), str(each.dtype)) for name, each in _read(file, "meta").items()}
        with safe_open(file, framework="pt") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (it is no mapping)
            return {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}


def _read(file: Path, device: str = "cpu") -> dict[str, torch.Tensor]:
    if file.suffix != ".safetensors":
        content = torch.load(file, map_location=device, weights_only=True)
        return {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}
    with safe_open(file, framework="pt") as opened:
        return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (it is no mapping)
