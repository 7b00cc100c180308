"""A record and its file format: safetensors, with JSON in the metadata. The field names are part of the format."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from trainguard.engine.atomic_file import write_atomically

FORMAT = 1
FOLDER = "_trainguard"
FINAL = "record-final.safetensors"
CHECKPOINT_RECORDS = "record-checkpoint-*.safetensors"
STEP_RECORDS = "record-step-*.safetensors"
"""Earlier final records of a run that continued: after an epoch of a loop, or with a resume."""
MAX_STEP_RECORDS = 100
SAMPLES = 16

Precision = Literal["float32", "16-bit", "quantised"]
Role = Literal["trained", "frozen", "buffer", "adapter", "adapted"]
"""`adapter` is a tensor of an adapter, and `adapted` a base tensor into which the adapter is merged."""


class Unreadable(Exception):
    """The file is not a record that this version can read. The message says why."""


@dataclass
class Weight:
    shape: list[int]
    role: Role
    part: list[int] | None
    """What the values were sampled from: the full shape, that of the first shard, or a number of leading elements."""
    tied_to: str | None = None
    values: torch.Tensor | None = None


@dataclass
class Outputs:
    """The largest values at some positions of the model's first output."""

    values: torch.Tensor
    indices: torch.Tensor
    shape: list[int]
    scale: float


@dataclass
class Tokens:
    """A summary of a tokenizer's behavior."""

    source: str
    size: int
    special: dict[str, int | None]
    added: dict[str, int]
    texts: list[str]
    ids: list[list[int]]
    template: str | None
    """A digest of its source."""
    rendered: str | None


@dataclass
class Record:
    time: float
    step: int | None
    model_class: str
    classes: int | None
    precision: Precision
    attention: str | None
    settings: dict[str, Any]
    """The plain values of the model's config, and of its adapter's."""
    adapters: list[str]
    idle_adapters: list[str]
    own_code: str | None
    weights: dict[str, Weight]
    state: str | None = None
    """A digest of the checkpoint's trainer_state.json, which distinguishes it from that of another run."""
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    outputs: Outputs | None = None
    no_outputs: str = ""
    """Why there are none."""
    tokens: Tokens | None = None
    no_tokens: str = ""
    endings: list[list[int]] = field(default_factory=list)
    """The sequences of special tokens that rows were trained to end in, if most rows have one."""
    trained_specials: list[int] = field(default_factory=list)
    # trainguard 0.1.0 wrote none of the following.
    began: float | None = None
    """When this call of `train`, or this loop, began."""
    updates: int | None = None
    """The optimizer steps of a custom loop, which has no `step`."""
    best_step: int | None = None
    """The checkpoint whose weights the Trainer loaded at the end."""
    base: str | None = None
    """Where the model was loaded from."""
    base_revision: str | None = None
    deltas: dict[str, torch.Tensor] = field(default_factory=dict)
    """What merging the adapter adds to the sampled values of each weight, where that is known."""
    saves_tokenizer: bool = True
    """Whether the Trainer's `save_model` writes the tokenizer. One whose `processing_class` has none does not."""
    processors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The settings for images, audio and video, by class."""

    @property
    def weights_step(self) -> int | None:
        return self.best_step or self.step or self.updates


def name_for(step: int) -> str:
    return CHECKPOINT_RECORDS.replace("*", str(step))


def write(record: Record, path: Path) -> None:
    sampled = [weight.values for weight in record.weights.values() if weight.values is not None]
    tensors = {f"inputs.{key}": value.contiguous() for key, value in record.inputs.items()}
    tensors["weights"] = torch.stack(sampled) if sampled else torch.zeros(1, SAMPLES)
    document = {name: value for name, value in vars(record).items() if name != "inputs"}
    document["weights"] = {name: [w.shape, w.role, w.part, w.tied_to] for name, w in record.weights.items()}
    document["deltas"] = list(record.deltas)
    if record.deltas:
        tensors["deltas"] = torch.stack(list(record.deltas.values()))
    document["tokens"] = record.tokens and vars(record.tokens)
    if (outputs := record.outputs) is not None:
        tensors |= {"outputs.values": outputs.values.contiguous(), "outputs.indices": outputs.indices.contiguous()}
        document["outputs"] = {"shape": outputs.shape, "scale": outputs.scale}
    content = save(tensors, {"trainguard_record": str(FORMAT), "record": json.dumps(document)})
    write_atomically(path, content)


def set_aside_final(folder: Path) -> None:
    """Training continues. The final record is kept as that of a step, so that earlier saves are still recognized."""
    if not (final := folder / FINAL).exists():
        return
    try:
        final.replace(folder / STEP_RECORDS.replace("*", str(read(final).weights_step or 0)))
    except Unreadable:
        final.unlink()
    for path in sorted(folder.glob(STEP_RECORDS), key=lambda path: (len(path.name), path.name))[:-MAX_STEP_RECORDS]:
        path.unlink()


def read(path: Path) -> Record:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata()
            if (version := int(metadata["trainguard_record"])) > FORMAT:
                raise Unreadable(
                    f"the record has format {version}, but this trainguard reads {FORMAT}; upgrade trainguard"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (it is not a mapping)
        return _parsed(json.loads(metadata["record"]), tensors)
    except (OSError, SafetensorError, ValueError, TypeError, LookupError, AttributeError, StopIteration) as error:
        raise Unreadable(f"the record is damaged ({type(error).__name__}); delete it to verify without it") from error


def _parsed(document: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Record:
    sampled = iter(tensors["weights"])
    weights = {name: Weight(*entry) for name, entry in document["weights"].items()}
    for weight in weights.values():
        weight.values = None if weight.part is None else next(sampled)
    outputs, tokens = document["outputs"], document["tokens"]
    parts: dict[str, Any] = {
        "weights": weights,
        "inputs": {key.removeprefix("inputs."): value for key, value in tensors.items() if key.startswith("inputs.")},
        "outputs": outputs and Outputs(tensors["outputs.values"], tensors["outputs.indices"], **outputs),
        "tokens": tokens and Tokens(**tokens),
        "deltas": {name: tensors["deltas"][row] for row, name in enumerate(document.get("deltas", ()))},
    }
    if any(each.shape[1:] != (SAMPLES,) for each in (tensors["weights"], tensors.get("deltas", tensors["weights"]))):
        raise ValueError("the samples have another size")
    known = {each.name for each in fields(Record)}
    return Record(**{name: value for name, value in document.items() if name in known} | parts)
