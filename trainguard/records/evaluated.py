"""Takes a record's row and outputs from the run's evaluation, for a model that trainguard cannot run itself."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from trainguard.compat.models import is_dtensor, unwrapped
from trainguard.isolation.dry_run import Unavailable, is_isolated
from trainguard.records.outputs import summary
from trainguard.records.sections import Outputs, Weight
from trainguard.records.weights import read_weights

Row = tuple[dict[str, torch.Tensor], Outputs]

MAX_CALLS = 16
MAX_TOKENS = 512
"""`verify` runs the whole row, because custom model code need not be causal."""
_INPUT_KEYS = ("input_ids", "attention_mask", "token_type_ids")
_LOSS_KEYS = ("labels", "num_items_in_batch")


class EvaluatedRow:
    def __init__(self, model: nn.Module, on_bug: Callable[[Exception], None]) -> None:
        self._model, self._on_bug = model, on_bug
        self._row: Row | None = None
        self._weights: dict[str, Weight] = {}
        self._calls = 0

    def around_evaluation(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_isolated():
            return evaluate(*args, **kwargs)
        self._row, self._weights, self._calls = None, read_weights(self._model), 0
        with unwrapped(self._model).register_forward_hook(self._called, with_kwargs=True):
            return evaluate(*args, **kwargs)

    def for_weights(self, weights: dict[str, Weight]) -> Row | None:
        """The row, if the last evaluation had these weights. Those that FSDP has gathered since are not compared."""
        pairs = [(old, weights.get(name)) for name, old in self._weights.items() if old.values is not None]
        values = [(old.values, new.values) for old, new in pairs if new is not None and new.part == old.part]
        is_same = values and all(old is not None and new is not None and (old == new).all() for old, new in values)
        return self._row if is_same else None

    def _called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self._calls += 1
        if self._row is not None or self._calls > MAX_CALLS or args:
            return
        try:
            # A trainer may call the model without its adapter, as a reference.
            if not any(module.training or vars(module).get("_disable_adapters") for module in model.modules()):
                with suppress(Unavailable):
                    self._row = _row_of_call(kwargs, result)
        except Exception as error:
            self._on_bug(error)


def _row_of_call(arguments: Mapping[str, Any], result: Any) -> Row | None:
    """The shortest row without its padding. None unless a call with that row alone must give the same logits."""
    ids, logits = arguments.get("input_ids"), getattr(result, "logits", None)
    others = (value for key, value in arguments.items() if key not in (*_INPUT_KEYS, *_LOSS_KEYS))
    if any(value is not None and not isinstance(value, bool) for value in others):
        return None
    if not (isinstance(ids, torch.Tensor) and isinstance(logits, torch.Tensor)) or is_dtensor(logits):
        return None
    columns = {key: arguments[key] for key in _INPUT_KEYS if arguments.get(key) is not None}
    if ids.ndim != 2 or any(value.shape != ids.shape for value in columns.values()):
        return None
    if logits.shape[:-1] not in (ids.shape, ids.shape[:1]):
        return None
    columns = {key: value.cpu() for key, value in columns.items()}
    real = columns.get("attention_mask", torch.ones_like(columns["input_ids"])) != 0
    lengths = real.sum(1).tolist()
    fit = [(size, row) for row, size in enumerate(lengths) if 0 < size <= MAX_TOKENS and real[row, :size].all()]
    if not fit:
        return None
    size, row = min(fit)
    output = logits[row : row + 1, :size] if logits.ndim == 3 else logits[row : row + 1]
    return {key: value[row : row + 1, :size].clone() for key, value in columns.items()}, summary(output.detach())
