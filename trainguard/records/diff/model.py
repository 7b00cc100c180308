"""Compares the models: where they came from, how they are built, what is trained, and their first weights."""

import re
from collections.abc import Collection
from math import prod

import numpy as np

from trainguard.core.differences import Difference
from trainguard.core.wording import some
from trainguard.records.diff.settings import LIBRARIES, SEEDS, is_minor
from trainguard.records.diff.values import Found, changed_values
from trainguard.records.record import Record
from trainguard.records.sections import SAMPLES, ModelInfo, Weight

BASE = ("base model", "base revision", "base weights")
RANDOM_START = "initial weights"
_ROUNDING = 2**-7
"""A cast to bfloat16 changes a value by less than this share."""
_IN_A_LAYER = re.compile(r"\.\d+\.")


def compare_base(a: Record, b: Record, found: Found) -> None:
    """Another path to the same weights is no difference."""
    if (one := a.model) is None or (other := b.model) is None:
        return
    compared, unequal = _start_weights(one, other)
    loaded = [name for name in compared if one.weights[name].role != "adapter"]
    moved = [name for name in loaded if name in unequal]
    if loaded and not moved:
        return
    # A merged adapter has changed a few tensors of each layer. A new head is outside the layers.
    is_tuned = one.base and other.base and one.base != other.base and any(map(_IN_A_LAYER.search, moved))
    if 2 * len(moved) > len(loaded) or not loaded or is_tuned:
        note = "" if one.base and other.base else f"{'B' if one.base else 'A'} was not loaded with from_pretrained"
        found.add("model", "base model", one.base, other.base, note)
        if one.base == other.base and one.base_revision and other.base_revision:
            found.add("model", "base revision", one.base_revision, other.base_revision)
    if 2 * len(moved) > len(loaded) and one.base and not found.cause(*BASE):
        note = f"{len(moved):,} of {len(loaded):,} tensors differ at the start, though both came from {one.base}"
        after = found.cause(*SEEDS)  # A model that is built from a config has that config's name.
        found.add("model", "base weights", *_first_values(one, other, moved[0]), note, after=after)


def compare(a: Record, b: Record, found: Found) -> None:
    if (one := a.model) is None or (other := b.model) is None:
        return
    base, upgrade = found.cause(*BASE), found.cause(*LIBRARIES)
    before = len(found)
    found.add("model", "class", one.model_class, other.model_class, after=base)
    found.add("model", "adapters", one.adapters, other.adapters)
    if not found.cause("class"):
        for name, old, new in changed_values(one.settings, other.settings):
            after = base if name.startswith("config.") else None
            if name.endswith(("_token_id", "vocab_size")):
                after = found.cause(name.rpartition(".")[2], "vocabulary size") or after
            found.add("model", name, old, new, after=after or (upgrade if type(old) is not type(new) else None))
    built = found.cause(*(each.name for each in found[before:])) or base
    _compare_tensors(one, other, found, built)
    found.add("model", "quantised", one.precision == "quantised", other.precision == "quantised", after=base)
    for name, old, new in (("dtype", one.dtype, other.dtype), ("attention", one.attention, other.attention)):
        if old and new:
            found.add("model", name, old, new, after=found.cause("quantised") or base or upgrade)
    _, unequal = _start_weights(one, other)
    if unequal and not base:
        after = built or found.cause(*SEEDS, "tensors", "shapes", "dtype") or upgrade
        advice = "" if after else "; to make them equal, call set_seed before the model is built"
        others = f", which is one of {len(unequal):,} tensors that differ" if unequal[1:] else ""
        note = f"shown is one value of {unequal[0]}{others}{advice}"
        found.add("model", RANDOM_START, *_first_values(one, other, unequal[0]), note, after=after)


def compare_updates(a: Record, b: Record, found: Found) -> None:
    """A layer that is left out of the optimizer still requires a gradient. Many other changes could halt one too."""
    if (one := a.model) is None or (other := b.model) is None or a.weights_step != b.weights_step:
        return
    if any(each.name != RANDOM_START and not is_minor(each) for each in found):
        return
    old, new = _updated_samples(one), _updated_samples(other)
    idle = {
        side: [name for name, count in own.items() if not count and 2 * others.get(name, 0) > SAMPLES]
        for side, own, others in (("B", new, old), ("A", old, new))
    }
    if any(idle.values()):
        note = "; ".join(f"never updated in {side}: {_modules(names, old)}" for side, names in idle.items() if names)
        sizes = (_size(each.weights, set(each.trained) - set(idle[side])) for side, each in (("A", one), ("B", other)))
        found.append(Difference("model", "updated parameters", next(sizes), next(sizes), note))


def _updated_samples(model: ModelInfo) -> dict[str, int]:
    """For each trained tensor, how many of its sampled values have changed since the start."""
    pairs = {name: (model.start_weights.get(name), model.weights[name]) for name in model.trained}
    return {
        name: int((start.values != end.values).sum())
        for name, (start, end) in pairs.items()
        if start and start.values is not None and end.values is not None and start.part == end.part
    }


def _compare_tensors(one: ModelInfo, other: ModelInfo, found: Found, built: str | None) -> None:
    old, new = ({name: w for name, w in each.weights.items() if w.role != "buffer"} for each in (one, other))
    was, now = set(one.trained), set(other.trained)
    frozen = {
        "B": [n for n in old if n in was - now and n in new],
        "A": [n for n in new if n in now - was and n in old],
    }
    if any(frozen.values()):
        note = "; ".join(f"frozen only in {side}: {_modules(names, old)}" for side, names in frozen.items() if names)
        sizes = _size(old, was), _size(new, now)
        found.append(Difference("model", "trained parameters", *sizes, note, found.cause("adapters")))
    only = {"A": [name for name in old if name not in new], "B": [name for name in new if name not in old]}
    if any(only.values()):
        note = "; ".join(f"only in {side}: {_modules(names, old | new)}" for side, names in only.items() if names)
        found.append(Difference("model", "tensors", len(old), len(new), note, built or found.cause(*LIBRARIES)))
    if reshaped := [name for name in old if name in new and old[name].shape != new[name].shape]:
        after = built or found.cause("vocabulary size", "label names")
        found.add("model", "shapes", old[reshaped[0]].shape, new[reshaped[0]].shape, some(reshaped, 1), after=after)


def _size(weights: dict[str, Weight], names: Collection[str]) -> int:
    return sum(prod(w.shape) for name, w in weights.items() if name in names and not w.tied_to)


def _modules(names: list[str], among: Collection[str]) -> str:
    """The outermost modules that hold only these tensors."""

    def prefixes(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]

    mixed = {prefix for name in set(among).difference(names) for prefix in prefixes(name)}
    modules = (next((prefix for prefix in prefixes(name) if prefix not in mixed), name) for name in names)
    return some(list(dict.fromkeys(modules)))


def _at_start(model: ModelInfo, name: str) -> Weight | None:
    final = model.weights.get(name)
    if final is None or final.role == "buffer":
        return None
    return model.start_weights.get(name) or (final if final.role in ("frozen", "adapted") else None)


def _start_weights(one: ModelInfo, other: ModelInfo) -> tuple[list[str], list[str]]:
    """The tensors that can be compared, and those of them that differ. Zeros and ones fit any model."""
    compared, unequal = [], []
    for name in one.weights:
        old, new = _at_start(one, name), _at_start(other, name)
        if old is None or new is None or old.values is None or new.values is None:
            continue
        if (old.shape, old.part) == (new.shape, new.part) and len({*old.values.tolist(), *new.values.tolist()}) > 1:
            compared.append(name)
            if not np.allclose(old.values, new.values, rtol=_ROUNDING, atol=1e-7, equal_nan=True):
                unequal.append(name)
    return compared, unequal


def _first_values(one: ModelInfo, other: ModelInfo, name: str) -> tuple[float, float]:
    """The first pair of samples that differ."""
    weights = (_at_start(each, name) for each in (one, other))
    old, new = (weight.values.tolist() for weight in weights if weight and weight.values is not None)
    return next((x, y) for x, y in zip(old, new, strict=True) if x != y)
