"""TRL's trainers around a model without weights. All of it is private in TRL 0.24 to 1.x."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import transformers

from trainguard.compat.transformers_ import weightless

_NEEDS_MACHINE = ("activation_offloading", "precompute_ref_log_probs")


def arguments(given: Mapping[str, Any], scratch: Path) -> tuple[dict[str, Any], list[str]]:
    """As `weightless.arguments`. TRL turns bf16 on unless it is told not to."""
    if given.get("precompute_ref_log_probs") and given.get("sync_ref_model"):
        raise ValueError("precompute_ref_log_probs and sync_ref_model cannot both be set")
    values, disabled = weightless.arguments(given, scratch)
    values = {key: value for key, value in values.items() if key not in _NEEDS_MACHINE} | {"bf16": False}
    return values, disabled + [key for key in _NEEDS_MACHINE if given.get(key)]


def for_checking(trainer_class: type) -> type:
    """The same trainer, which leaves the model where it is and sends no usage report to the hub."""
    idle = dict.fromkeys(("_move_model_to_device", "_send_telemetry"), lambda *_: None)
    return type(trainer_class.__name__, (trainer_class,), idle)


def auto_class(config: Any) -> Any:
    """What TRL loads with: an auto class, or the class that the config names, given the interface of an auto class."""
    if named := getattr(transformers, (config.architectures or [""])[0], None):

        def from_config(config: Any, *, trust_remote_code: bool, **options: Any) -> Any:
            return named._from_config(config, **options)

        return SimpleNamespace(from_config=from_config, from_pretrained=named.from_pretrained)
    has_vision = "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or {})
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


@contextmanager
def without_values(model: Any) -> Iterator[None]:
    """While a trainer is built around a model on the meta device, which can be neither moved nor averaged.

    accelerate moves a reference model, and a cloned chat template draws new embeddings from the old ones' mean.
    """
    resize = partial(model.resize_token_embeddings, mean_resizing=False)
    with mock.patch.multiple(model, to=lambda *_, **__: model, resize_token_embeddings=resize):
        yield
