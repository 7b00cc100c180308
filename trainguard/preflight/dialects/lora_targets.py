"""Names the model's linear layers when PEFT refuses a recipe's LoRA targets."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from torch import nn

from trainguard.core.wording import KEPT, some
from trainguard.inspection.setup import has_matrix, named_heads
from trainguard.preflight.dialects.refusal import LORA_TARGETS, Refused, conflict


def linear_layers(model: nn.Module) -> list[str]:
    """The last part of their names, without the output embedding. Read them before PEFT replaces any."""
    heads = named_heads(model)
    names = {
        path.rpartition(".")[2]
        for path, module in model.named_modules()
        if has_matrix(module) and not isinstance(module, nn.Embedding) and module not in heads
        if getattr(getattr(module, "weight", None), "ndim", None) == 2
    }
    return sorted(name for name in names if name.isidentifier())


@contextmanager
def naming_layers(peft_config: Any, layers: list[str]) -> Iterator[None]:
    """The block may fill `layers` in, once it has the model."""
    try:
        yield
    except Refused as refusal:
        fact = refusal.fact
        if getattr(fact, "key", None) != LORA_TARGETS or not layers:
            raise
        targets = peft_config.target_modules or ()
        wrong = sorted({targets} if isinstance(targets, str) else set(targets) - set(layers))
        meant = dict.fromkeys(close for name in wrong for close in get_close_matches(name, layers, 1) if close != name)
        fix = f"Set {LORA_TARGETS} to all-linear, or to some of this model's linear layers: {some(layers, KEPT)}"
        fix += f". Did you mean {' and '.join(map(repr, meant))}?" if meant else ""
        raise conflict(LORA_TARGETS, fact.where, fact.problem, fix, refusal.without) from refusal.__cause__
