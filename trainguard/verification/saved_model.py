"""The saved model as a comparison reads it. Each value is read once, however many records are tried."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from trainguard.compat.shards import LocalTensor
from trainguard.engine.bad_input import BadInput
from trainguard.records.outputs import first_output
from trainguard.records.sections import ModelInfo, Role
from trainguard.records.weights import named_tensors, plain_names, values_of
from trainguard.verification.folder import Consent, Folder, other_tensors, shards_of
from trainguard.verification.loading import Loaded

Tensors = dict[str, tuple[LocalTensor, Role]]


class SavedModel:
    def __init__(self, folder: Folder, loaded: Loaded, consent: Consent) -> None:
        self.folder, self.loaded, self._consent = folder, loaded, consent
        self._samples: dict[Any, torch.Tensor] = {}
        self._bases: dict[Any, dict[str, tuple[torch.Tensor, torch.Tensor]]] = {}
        self._output: tuple[dict[str, torch.Tensor], torch.Tensor] | None = None

    def tensors(self, record: ModelInfo) -> Tensors:
        """The tensors of the loaded model or, if there is none, of the files."""
        if self.loaded.model is not None:
            return self._of_model
        stored = self.folder.tensors
        names = plain_names(stored, record.adapters, record.idle_adapters)
        return {plain: (held(stored[name]), role) for name, (plain, role) in names.items()}

    @cached_property
    def _of_model(self) -> Tensors:
        return named_tensors(self.loaded.model)

    @cached_property
    def companions(self) -> tuple[list[LocalTensor], tuple[str, ...]]:
        """The tensors in the folder's other files, such as a head saved separately, and the unreadable files."""
        tensors, unread = other_tensors(self.folder, self._consent)
        return list(map(held, tensors)), unread

    @cached_property
    def padding_rows(self) -> dict[int, int]:
        """Those that loading has added, or has zeroed although a tied head trained them. By the weight's `id`."""
        model = self.loaded.model
        if model is not None and (added := self.loaded.pad_row) is not None:
            layers = model.get_input_embeddings(), model.get_output_embeddings()
            return {id(layer.weight): added for layer in layers if layer is not None}
        embeddings = [m for m in model.modules() if isinstance(m, torch.nn.Embedding)] if model is not None else []
        return {id(m.weight): row for m in embeddings if (row := m.padding_idx) is not None and not m.weight[row].any()}

    def sample(self, tensor: LocalTensor, part: Sequence[int]) -> torch.Tensor:
        assert tensor.leading is not None
        if (key := (id(tensor.source), *part)) not in self._samples:
            self._samples[key] = values_of(tensor.leading, part)
        return self._samples[key]

    def output(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """The records of one run have the same rows. Raises `Unavailable`."""
        known = self._output[0] if self._output else {}
        if self._output is None or known.keys() != inputs.keys() or not all(known[k].equal(inputs[k]) for k in known):
            # One at a time, as a classifier without a pad id refuses more.
            count = len(next(iter(inputs.values())))
            rows = [{key: value[row : row + 1] for key, value in inputs.items()} for row in range(count)]
            self._output = inputs, torch.cat([first_output(self.loaded.model, row) for row in rows])
        return self._output[1]

    def samples_with_base(
        self, record: ModelInfo, layers: dict[str, LocalTensor]
    ) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Samples the base model and the folder, for weights that the run had quantized. It downloads nothing."""
        key = record.base, record.base_revision, *layers
        if key not in self._bases:
            self._bases[key] = {}
            # bitsandbytes had transposed the matrices of GPT-2's layers.
            modules = self.loaded.model.modules() if self.loaded.model is not None else ()
            transposed = {id(module.weight) for module in modules if isinstance(module, Conv1D)}
            with suppress(OSError, ValueError, SafetensorError, BadInput):
                for name, base in _base_tensors(record, layers):
                    if (now := layers[name].leading) is not None and base.shape == now.shape and base.itemsize > 1:
                        old, new = (base.T, now.T) if id(layers[name].source) in transposed else (base, now)
                        self._bases[key][name] = values_of(old, old.shape), values_of(new, new.shape)
        return self._bases[key]


def held(tensor: torch.Tensor) -> LocalTensor:
    return LocalTensor(tuple(tensor.shape), tensor if tensor.numel() else None, tensor)


def _base_tensors(record: ModelInfo, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
    for file in _base_files(record):
        with safe_open(file, framework="pt") as opened:
            stored = set(opened.keys())
            for name in names:
                # A base without a head lacks the first part of the name.
                if key := next((each for each in (name, name.partition(".")[2]) if each in stored), None):
                    yield name, opened.get_tensor(key)


def _base_files(record: ModelInfo) -> list[Path]:
    for name in ("model.safetensors", "model.safetensors.index.json") if record.base else ():
        with suppress(OSError):
            if found := cached_file(str(record.base), name, revision=record.base_revision, local_files_only=True):
                return shards_of(Path(found)) if name.endswith(".json") else [Path(found)]
    return []
