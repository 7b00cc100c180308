"""The job's optimizer on counted weights. Its real `step` is run, unless that needs a custom kernel."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainguard.compat.optimizers import innermost
from trainguard.isolation.dry_run import Unavailable
from trainguard.memory.counting import allocate_next_to, empty

_CUSTOM_KERNELS = re.compile(r"[48]_?bit|32bit|bnb|paged|bitsandbytes|apex|ademamix")
_STATES = {"lion": 1, "rmsprop": 1, "sgd": 1, "adagrad": 1, "ademamix": 3}
_LESS_STATE = re.compile(r"galore.*8_?bit|layerwise|lomo|offload")
"""These keep fewer gradients or less state on the device than their parameters show."""
_MIN_PACKED_ELEMENTS, _ELEMENTS_PER_SCALE, _MIN_PAGED_ELEMENTS = 4096, 256, 100_000


class CountedOptimizer:
    def __init__(self, trainer: Any, replaced: dict[int, Tensor], *, on_gpu: bool) -> None:
        given = trainer.optimizer and innermost(trainer.optimizer)
        name = f"{type(given).__module__}.{type(given).__name__}" if given else trainer.args.optim
        self._name = str(getattr(name, "value", name)).lower()
        self._model, self._packed = trainer.model, dict[Tensor, dict[str, Tensor]]()
        self._real: Any = None
        self._is_paged = on_gpu and ("paged" in self._name or getattr(given, "is_paged", False))
        self._paged: dict[Tensor, int] = {}
        if _LESS_STATE.search(self._name):
            raise Unavailable(f"the state of the optimizer {self._name} is not counted")
        if _CUSTOM_KERNELS.search(self._name):
            trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
            self._bits = getattr(getattr(given, "args", None), "optim_bits", None)
            return
        for group in given.param_groups if given else ():
            group["params"] = [replaced.get(id(each), each) for each in group["params"]]
        self._real = given or trainer.create_optimizer()
        # A child must not free an accelerator's memory.
        self._earlier_state, self._real.state = self._real.state, defaultdict(dict)
        for group in self._real.param_groups:
            if on_gpu and group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True  # torch's default on CUDA. It needs a copy of a whole state.

    def step(self) -> None:
        if self._real is not None:
            getattr(self._real, "train", lambda: None)()
            self._real.step()
        elif not self._packed:
            for each, size in self._packed_sizes():
                self._paged[each] = size if self._is_paged and each.numel() >= _MIN_PAGED_ELEMENTS else 0
                allocate_next_to(each)
                self._packed[each] = {"packed": empty((size - self._paged[each],), torch.uint8)}

    @property
    def paged(self) -> int:
        """The bytes of state in managed memory, which the driver moves to the host as the device fills."""
        return sum(self._paged.values())

    def state(self, only: Iterable[Tensor] | None = None) -> list[Any]:
        states = self._packed if self._real is None else self._real.state
        return [value for each in (states if only is None else only) for value in states.get(each, {}).values()]

    def _packed_sizes(self) -> Iterator[tuple[Tensor, int]]:
        """Trainer keeps the state of embeddings in 32 bits, and bitsandbytes that of small tensors."""
        named = re.search(r"(\d+)_?bit", self._name)
        bits = int(named[1]) if named else self._bits or 32
        states = next((count for kind, count in _STATES.items() if kind in self._name), 2)
        embeddings = {id(part.weight) for part in self._model.modules() if isinstance(part, nn.Embedding)}
        for each in self._model.parameters():
            is_packed = bits < 32 and each.numel() >= _MIN_PACKED_ELEMENTS and id(each) not in embeddings
            if each.grad is not None:
                yield each, int(states * each.numel() * (bits / 8 + 4 / _ELEMENTS_PER_SCALE if is_packed else 4))
