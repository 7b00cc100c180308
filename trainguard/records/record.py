"""A record, and how it is written and read. docs/design.md describes the format."""

from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from trainguard.core.results.log import Results
from trainguard.core.results.storage import restored
from trainguard.engine.atomic_file import write_atomically
from trainguard.records.container import Unreadable as Unreadable
from trainguard.records.container import pack, unpacked
from trainguard.records.example_file import EXAMPLES, read_examples, write_examples
from trainguard.records.parsing import Arrays, Malformed, parse
from trainguard.records.sections import (
    SAMPLES,
    DataInfo,
    Examples,
    ModelInfo,
    Role,
    RunHistory,
    RunInfo,
    TokenInfo,
    Weight,
)

FOLDER = "_trainguard"
FINAL = "record-final.safetensors"
CHECKPOINT_RECORDS = "record-checkpoint-*.safetensors"
STEP_RECORDS = "record-step-*.safetensors"
"""Earlier final records of a run that continued: after an epoch of a loop, or with a resume."""
MAX_STEP_RECORDS = 100
MAX_BYTES = 64 << 20
"""Without the examples. Only a model with over a hundred thousand tensors comes near it."""
_MAX_TIME = 10**11
_WEIGHT_ENTRIES = dict[str, tuple[list[int], Role, list[int] | None, str | None]]
_FORMAT_1_TOKENS = ("endings", "trained_specials", "saves_tokenizer", "processors")


@dataclass
class Record:
    time: float
    step: int | None = None
    began: float | None = None
    """When this call of `train`, or this loop, began."""
    updates: int | None = None
    """The optimizer steps of a custom loop, which has no `step`."""
    best_step: int | None = None
    """The checkpoint whose weights the Trainer loaded at the end."""
    state: str | None = None
    """A digest of the checkpoint's trainer_state.json, which distinguishes it from that of another run."""
    run: RunInfo | None = None
    model: ModelInfo | None = None
    data: DataInfo | None = None
    tokens: TokenInfo | None = None
    examples: Examples | None = None
    history: RunHistory | None = None

    def __post_init__(self) -> None:
        if not all(0 <= time < _MAX_TIME for time in (self.time, self.began or 0)):
            raise ValueError("a time is out of range")

    @property
    def weights_step(self) -> int | None:
        return self.best_step or self.step or self.updates

    def results(self) -> Results | None:
        """What the run has counted, read anew on each call. None if that is missing or damaged."""
        with suppress(ValueError):
            return restored(self.history.results) if self.history and self.history.results else None
        return None


def name_for(step: int) -> str:
    return CHECKPOINT_RECORDS.replace("*", str(step))


def write(record: Record, path: Path, *, examples: bool = True) -> None:
    """Without `examples`, the file that holds them is left as it is. Raises `OSError`."""
    arrays: Arrays = {}
    document: dict[str, Any] = vars(record) | {"examples": record.examples and {}}
    if (model := record.model) is not None:
        samples = {name: _weight_entries(name, getattr(model, name), arrays) for name in ("weights", "start_weights")}
        document["model"] = vars(model) | samples | {"deltas": list(model.deltas)}
        arrays |= {"deltas": np.stack(list(model.deltas.values()))} if model.deltas else {}
    if len(content := pack(document, arrays)) > MAX_BYTES:
        raise OSError(f"the record would be larger than {MAX_BYTES >> 20} MiB")
    if examples and record.examples is not None:
        write_examples(record.examples, path.parent)
    write_atomically(path, content)


def read(path: Path, *, examples: bool = True) -> Record:
    """Raises `Unreadable`. Without `examples`, which can take megabytes, that section waits for `load_examples`."""
    with unpacked(path, MAX_BYTES) as (version, document, arrays):
        record = _parsed(_from_format_1(document, arrays) if version == 1 else document, arrays)
    if examples:
        load_examples(record, path)
    return record


def load_examples(record: Record, path: Path) -> None:
    """`path` is the record's. The file of the examples may have been deleted, as it holds training data."""
    if record.examples is None:
        return
    if not path.with_name(EXAMPLES).exists():
        record.examples = Examples(why_none=f"{EXAMPLES} is missing from the run's folder")
        return
    try:
        record.examples = read_examples(path.parent)
    except Unreadable as error:
        raise Unreadable(str(error).replace("the record", f"the record's {EXAMPLES}", 1)) from error


def set_aside_final(folder: Path, known: Record | None = None) -> None:
    """Training continues. The final record is kept as that of a step, so that earlier saves are still recognized.

    `known` is that record, if the caller has written it.
    """
    if not (final := folder / FINAL).exists():
        return
    try:
        final.replace(folder / STEP_RECORDS.replace("*", str((known or read(final, examples=False)).weights_step or 0)))
    except Unreadable:
        final.unlink()
    for path in sorted(folder.glob(STEP_RECORDS), key=lambda path: (len(path.name), path.name))[:-MAX_STEP_RECORDS]:
        path.unlink()


def _weight_entries(key: str, weights: dict[str, Weight], arrays: Arrays) -> dict[str, Any]:
    """The samples of all weights are the rows of one array."""
    if sampled := [weight.values for weight in weights.values() if weight.values is not None]:
        arrays[key] = np.stack(sampled)
    return {name: [w.shape, w.role, None if w.values is None else w.part, w.tied_to] for name, w in weights.items()}


def _parsed(document: dict[str, Any], arrays: Arrays) -> Record:
    stored = document.get("model")
    if type(stored) is not dict:
        return parse(Record, document, arrays)
    rest = {key: value for key, value in stored.items() if key not in ("weights", "start_weights", "deltas")}
    record = parse(Record, document | {"model": rest}, arrays)
    model = record.model
    assert model is not None
    model.weights, model.start_weights = (_weights(key, stored, arrays) for key in ("weights", "start_weights"))
    names = parse(list[str], stored.get("deltas", []), arrays)
    model.deltas = dict(zip(names, _samples("deltas", len(names), arrays), strict=True))
    _check_outputs(model)
    return record


def _weights(key: str, stored: dict[str, Any], arrays: Arrays) -> dict[str, Weight]:
    try:
        weights = {name: Weight(*entry) for name, entry in parse(_WEIGHT_ENTRIES, stored.get(key, {}), arrays).items()}
    except Malformed as error:
        raise Malformed(error.problem, "model", key) from None
    sampled = [weight for weight in weights.values() if weight.part is not None]
    for weight, values in zip(sampled, _samples(key, len(sampled), arrays), strict=True):
        if not _is_part(weight.part or [], weight.shape):
            raise Malformed("has a sample from outside its tensor", "model", key)
        weight.values = values
    return weights


def _is_part(part: list[int], shape: list[int]) -> bool:
    pairs = zip(part, shape, strict=True) if len(part) == len(shape) else [(prod(part), prod(shape))]
    return all(0 < size <= whole for size, whole in pairs)


def _samples(key: str, count: int, arrays: Arrays) -> list[np.ndarray]:
    if count and not (key in arrays and arrays[key].shape == (count, SAMPLES)):
        raise Malformed("does not match its sampled values", "model", key)
    return list(arrays[key].astype(np.float32)) if count else []


def _check_outputs(model: ModelInfo) -> None:
    if (outputs := model.outputs) is None:
        return
    indices, has_inputs = outputs.indices, model.inputs and all(each.ndim for each in model.inputs.values())
    fits = outputs.shape and indices.ndim == 2 and indices.shape == outputs.values.shape and indices.dtype == np.int64
    if not (has_inputs and fits and outputs.scale > 0 and 0 <= indices.min() <= indices.max() < outputs.shape[-1]):
        raise Malformed("is inconsistent", "model", "outputs")


def _from_format_1(flat: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    """It had the fields of `model` and `tokens` beside those of the record itself, and fixed names for its arrays."""
    inputs = {name.removeprefix("inputs."): name for name in arrays if name.startswith("inputs.")}
    outputs = flat["outputs"] and flat["outputs"] | {"values": "outputs.values", "indices": "outputs.indices"}
    tokens = {key: flat[key] for key in _FORMAT_1_TOKENS if key in flat}
    tokens |= {"tokenizer": flat["tokens"], "no_tokenizer": flat["no_tokens"]}
    return flat | {"model": flat | {"inputs": inputs, "outputs": outputs}, "tokens": tokens}
