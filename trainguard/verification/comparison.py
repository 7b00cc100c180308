"""Compares a saved model's weights and outputs with a record."""

from collections import Counter
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from trainguard.checks.saved.facts import Change, Comparison
from trainguard.compat.models import without_adapters
from trainguard.compat.shards import LocalTensor
from trainguard.isolation.dry_run import NoResources, Unavailable
from trainguard.records.diff.values import changed_values
from trainguard.records.model import precision_of, settings_of, source_of
from trainguard.records.outputs import TOLERANCES, distance
from trainguard.records.samples import SCALES
from trainguard.records.sections import SAMPLES, ModelInfo, Weight
from trainguard.records.weights import spread
from trainguard.verification import values
from trainguard.verification.loading import plain_key
from trainguard.verification.saved_model import SavedModel, Tensors, held

_TRAINED = ("trained", "adapter")


@dataclass
class _Pairs:
    """The recorded values of some tensors, and the saved values at the same positions."""

    names: list[str] = field(default_factory=list)
    rows: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)

    def add(self, name: str, old: torch.Tensor, new: torch.Tensor) -> None:
        self.names.append(name)
        self.rows.append((old, new))

    def stacked(self) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.rows:
            return torch.zeros(0, SAMPLES), torch.zeros(0, SAMPLES)
        return torch.stack([old for old, _ in self.rows]), torch.stack([new for _, new in self.rows])

    def where(self, marks: torch.Tensor) -> list[str]:
        return [name for name, mark in zip(self.names, marks.tolist(), strict=True) if mark]


def compare(saved: SavedModel, record: ModelInfo, *, outputs: bool = True) -> Comparison:
    folder, loaded, tensors = saved.folder, saved.loaded, dict(saved.tensors(record))
    result = Comparison(part=_part(tensors, record), own_code=record.own_code)
    if record.base != source_of(loaded.fact.base):
        result.trained_base = record.base
    prefix = f"{result.part}." if result.part else ""
    weights = {name.removeprefix(prefix): w for name, w in record.weights.items() if name.startswith(prefix)}
    outside = {name: weight for name, weight in record.weights.items() if not name.startswith(prefix)}
    has_adapter = any(role == "adapter" for _, role in tensors.values())
    adapted = [name for name, weight in weights.items() if weight.role == "adapted" and name in tensors]
    result.merged = bool(record.adapters) and not (has_adapter or folder.is_adapter)
    result.merged &= loaded.model is not None or bool(adapted)
    if result.merged:
        weights = {name: weight for name, weight in weights.items() if weight.role != "adapter"}
    shared = [name for name in weights if name in tensors]
    reshaped = [name for name in shared if not _has_shape(tensors[name][0], weights[name])]
    pairs = _Pairs()
    for name in shared:
        if not (result.merged and name in adapted) and (pair := _pair(saved, tensors[name][0], weights[name])):
            pairs.add(name, *pair)
    unequal = _compare_values(result, pairs, weights)
    result.by_shape = sum(weights[name].role in _TRAINED for name in {*shared} - {*pairs.names, *reshaped})

    old, new = pairs.stacked()
    rounded = folder.has_16_bits or not set(pairs.where((old != new).any(1))) <= set(unequal)
    if outputs:
        _compare_outputs(result, saved, record, rounded=rounded)
    converted = not result.outputs_differ and any(weights[name].role == "adapter" for name in reshaped)
    if converted and result.distance is not None:
        # PEFT can save a PiSSA or OLoRA adapter as a plain one of twice the rank.
        reshaped, unequal = ([n for n in names if weights[n].role != "adapter"] for names in (reshaped, unequal))
    result.reshaped = tuple(Change(name, weights[name].shape, list(tensors[name][0].shape)) for name in reshaped)
    if loaded.model is not None:
        result.settings = _settings(record, settings_of(loaded.model))
        result.rescaled = not converted and any(change.name in SCALES for change in result.settings)
    result.changed = tuple(name for name in unequal if weights[name].role in _TRAINED)
    result.changed_frozen = tuple(name for name in unequal if weights[name].role in ("frozen", "adapted"))
    result.changed_buffers = tuple(name for name in unequal if weights[name].role == "buffer")
    frozen = {name for name in pairs.names if weights[name].role == "frozen"}
    result.frozen = len(frozen)
    result.other_base = len(frozen.intersection(unequal).difference(loaded.fact.unloaded)) > len(frozen) / 2
    result.altered = _altered(saved, record, weights, prefix, unequal, pairs.names)
    result.second_adapter = loaded.fact.beside_adapter and bool(not record.adapters or result.changed_frozen)
    if folder.is_adapter:
        stored = set(map(plain_key, folder.shapes))
        moved = [name for name in result.changed if weights[name].role == "trained"]
        moved += () if result.changed_frozen else result.changed_buffers
        result.outside_adapter = tuple(name for name in moved if name not in stored)
    present = {weights[name].tied_to or prefix + name for name in shared}
    lacking = {
        name: w for name, w in weights.items() if name not in tensors and (w.tied_to or prefix + name) not in present
    }
    lacking |= {name: w for name, w in outside.items() if w.role in _TRAINED and (w.tied_to or name) not in present}
    _find_by_values(result, saved, lacking, [tensor for name, (tensor, _) in tensors.items() if name not in weights])
    if result.merged:
        _compare_merged(result, saved, record, {prefix + name: tensors[name][0] for name in adapted})
    result.tied = _new_tie(weights, tensors, unequal)
    return result


def _part(tensors: Tensors, record: ModelInfo) -> str:
    """The submodule that the folder contains, such as a backbone, or a student without its frozen teacher."""
    votes: Counter[str] = Counter()
    for name, weight in record.weights.items():
        parts = name.split(".")
        for start in range(len(parts)):
            if ".".join(parts[start:]) in tensors:
                votes[".".join(parts[:start])] += 101 if weight.role in (*_TRAINED, "adapted") else 100
    best = max(votes, key=lambda part: (votes[part], not part), default="")
    return best if votes[best] >= 50 * len(tensors) else ""


def _has_shape(tensor: LocalTensor, weight: Weight) -> bool:
    """bitsandbytes transposes the matrices of GPT-2's layers."""
    packed = tensor.leading is None or weight.part is None
    return weight.shape == list(tensor.shape) or (packed and weight.shape == list(tensor.shape)[::-1])


def _pair(saved: SavedModel, tensor: LocalTensor, weight: Weight) -> tuple[torch.Tensor, torch.Tensor] | None:
    if tensor.leading is None or weight.part is None or weight.values is None or list(tensor.shape) != weight.shape:
        return None
    new = saved.sample(tensor, weight.part)
    if (row := saved.padding_rows.get(id(tensor.source))) is None:
        return torch.from_numpy(weight.values), new
    width = weight.part[-1] if len(weight.part) == 2 else tensor.shape[-1]
    kept = spread(prod(weight.part), len(new), new.device) // width != row
    return torch.from_numpy(weight.values) * kept, new * kept


def _compare_values(result: Comparison, pairs: _Pairs, weights: dict[str, Weight]) -> list[str]:
    """Adds these tensors to the counts, and returns those that differ."""
    old, new = pairs.stacked()
    equal = values.same(old, new)
    trained = torch.tensor([weights[name].role in _TRAINED for name in pairs.names], dtype=torch.bool)
    result.tensors += len(pairs.names)
    result.trained += int(trained.sum())
    # Any two models may have a bias of zeros or a scale of ones in common, also within rounding.
    varied = (old != old[:, :1]).any(1) & (new != new[:, :1]).any(1)
    result.recognised += int((equal & trained & varied).sum())
    result.gap += float(values.gaps(old[trained], new[trained]).sum()) if trained.any() else 0.0
    return pairs.where(~equal)


def _altered(
    saved: SavedModel,
    record: ModelInfo,
    weights: dict[str, Weight],
    prefix: str,
    unequal: list[str],
    compared: list[str],
) -> tuple[str, ...]:
    """Tensors that are wrong in the files, however close the outputs are on a few short rows."""
    loaded = saved.loaded
    if loaded.model is None or precision_of(loaded.model) == "quantised":  # A quantiser may rescale other tensors.
        return ()
    # Merging into an embedding changes the head that is tied to it.
    tied = {name for key, w in record.weights.items() if w.tied_to for name in (key, w.tied_to) if record.adapters}
    frozen = [n for n in unequal if weights[n].role == "frozen" and n not in loaded.drawn and prefix + n not in tied]
    lost = [n for n in loaded.fact.unloaded if n in weights and (n in unequal or n not in compared)]
    return (*frozen, *(() if saved.folder.is_adapter else lost))


def _find_by_values(
    result: Comparison, saved: SavedModel, lacking: dict[str, Weight], unknown: list[LocalTensor]
) -> None:
    """Finds trained tensors by their values: under other names, unused in the file, or in the folder's other files."""
    wanted = {name: weight for name, weight in lacking.items() if weight.role in _TRAINED and not weight.tied_to}
    if not wanted:
        return
    loaded, pairs, left = saved.loaded, _Pairs(), []
    # A head that is only used in training is in the file, but the model class does not load it.
    unused = {
        name: held(saved.folder.tensors[name])
        for name in wanted
        if name in loaded.fact.unused and name in saved.folder.shapes
    }
    companions, result.unread = saved.companions
    places = {"renamed": _Unclaimed(saved, unknown), "apart": _Unclaimed(saved, companions)}
    renamed = []
    for name, weight in wanted.items():
        if name in unused and not result.outputs_differ:
            result.left_in_file += (name,)
            if pair := _pair(saved, unused[name], weight):
                pairs.add(name, *pair)
        elif pair := places["renamed"].claim(weight):
            pairs.add(name, *pair)
            renamed.append(name)
        elif not result.outputs_differ and (pair := places["apart"].claim(weight)):
            pairs.add(name, *pair)
        else:
            left.append(name)
    result.changed += tuple(_compare_values(result, pairs, wanted))
    result.renamed = tuple(renamed) if loaded.model is None else ()
    spare = Counter(tensor.shape for tensor in places["renamed"].rest)
    needed = Counter(tuple(wanted[name].shape) for name in left)
    is_quantised = loaded.model is not None and precision_of(loaded.model) == "quantised"
    # Another version of a library may fuse, split or transpose them.
    size = sum(prod(weight.shape) for weight in lacking.values() if not weight.tied_to)
    is_rearranged = size == sum(prod(tensor.shape) for tensor in unknown) and not needed <= spare
    has_no_values = all(wanted[name].values is None for name in left) and needed <= spare
    if is_quantised or is_rearranged or has_no_values or (result.unread and not result.outputs_differ):
        result.uncompared += tuple(left)
    else:
        result.absent = tuple(left)
        result.other_names = bool(left) and needed <= spare


class _Unclaimed:
    """Stored tensors whose names the record does not have. Each can be the counterpart of one recorded tensor."""

    def __init__(self, saved: SavedModel, tensors: list[LocalTensor]) -> None:
        self._saved = saved
        self._by_shape: dict[tuple[int, ...], list[LocalTensor]] = {}
        for tensor in tensors:
            self._by_shape.setdefault(tensor.shape, []).append(tensor)

    @property
    def rest(self) -> list[LocalTensor]:
        return [tensor for tensors in self._by_shape.values() for tensor in tensors]

    def claim(self, weight: Weight) -> tuple[torch.Tensor, torch.Tensor] | None:
        alike = self._by_shape.get(tuple(weight.shape), [])
        places = [place for place, tensor in enumerate(alike) if tensor.leading is not None]
        if not places or weight.values is None or weight.part is None:
            return None
        new = torch.stack([self._saved.sample(alike[place], weight.part) for place in places])
        old = torch.from_numpy(weight.values)
        for row in values.same(old.expand_as(new), new).nonzero().flatten().tolist():
            del alike[places[row]]
            return old, new[row]
        return None


def _compare_merged(result: Comparison, saved: SavedModel, record: ModelInfo, layers: dict[str, LocalTensor]) -> None:
    """Each layer that had an adapter must hold the base's values plus the adapter's."""
    weights = record.weights
    layers = {name: tensor for name, tensor in layers.items() if not name.endswith(".bias")}
    packed = {name: tensor for name, tensor in layers.items() if weights[name].values is None}
    bases = saved.samples_with_base(record, packed) if packed and record.precision == "quantised" else {}
    pairs = _Pairs()
    for name, tensor in layers.items():
        if pair := bases.get(name) or _pair(saved, tensor, weights[name]):
            pairs.add(name, *pair)
    old, new = pairs.stacked()
    kept = set(pairs.where(values.is_cast_of(old, new)))
    # A LoRA whose second factor is not zero changes every value of its layer. Of other adapters that is not known.
    factors = {name: weights.get(name.removesuffix("weight") + "lora_B.weight") for name in pairs.names}
    moving = [n for n, b in factors.items() if result.outputs_differ or (b and b.values is not None and b.values.any())]
    result.not_merged_into = tuple(moving) if kept.issuperset(moving) else ()
    result.looks_unmerged = not layers or (bool(kept) and len(kept) == len(pairs.names))

    known = torch.tensor([name in record.deltas for name in pairs.names], dtype=torch.bool)
    names = pairs.where(known)
    if names:
        old, new, added = old[known], new[known], torch.stack([torch.from_numpy(record.deltas[n]) for n in names])
        wrong = [name for name, fits in zip(names, values.is_merged(old, new, added).tolist(), strict=True) if not fits]
        if wrong and bases:  # An adapter may as well be merged into the base as the run had it, after quantising.
            names = []
        else:
            result.tensors += len(names)
            result.trained += len(names)
            result.merged_layers, result.mismerged = len(names), tuple(wrong)
            result.gap += float(values.gaps(old, new, added).sum())
    result.uncompared += tuple(sorted(layers.keys() - set(names)))


def _compare_outputs(result: Comparison, saved: SavedModel, record: ModelInfo, *, rounded: bool) -> None:
    model = saved.loaded.model
    if record.outputs is None:
        result.no_outputs = f"the run recorded none: {record.no_outputs}"
    elif model is None:
        result.no_outputs = f"{record.model_class} cannot be built from the folder, so only the weights are compared"
    elif result.part or type(without_adapters(model)).__name__ != record.model_class:
        result.no_outputs = f"the run's model was a {record.model_class}, but the folder loads as a different class"
    else:
        precision = max(record.precision, precision_of(model, mixed=rounded), key=list(TOLERANCES).index)
        result.precision, result.tolerance = precision, TOLERANCES[precision]
        try:
            result.distance = distance(
                record.outputs, saved.output({k: torch.from_numpy(v) for k, v in record.inputs.items()})
            )
        except Unavailable as error:
            if isinstance(error, NoResources) or precision_of(model) == "quantised":
                result.no_outputs = f"the model cannot be run here: {error}"
            else:
                result.failure = str(error)


def _settings(record: ModelInfo, now: dict[str, Any]) -> tuple[Change, ...]:
    changed = [Change(*each) for each in changed_values(record.settings, now)]
    # A Trainer sets the special ids to its tokenizer's, so they are the cause only if nothing else is.
    return tuple([change for change in changed if not change.name.endswith("_token_id")] or changed)


def _new_tie(weights: dict[str, Weight], tensors: Tensors, unequal: list[str]) -> tuple[str, str] | None:
    first_names: dict[int, str] = {}
    for name, (tensor, _) in tensors.items():
        first = first_names.setdefault(id(tensor.source), name)
        if first != name and {name, first} <= weights.keys() and {name, first} & set(unequal):
            one, other = weights[name], weights[first]
            if (one.tied_to or name) != (other.tied_to or first) or "adapted" in (one.role, other.role):
                return name, first
    return None
