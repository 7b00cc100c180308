"""Reads what may keep a pretrained language model from predicting its first batches."""

from dataclasses import replace
from math import log

from torch import nn

from trainguard.checks.update.facts import OpeningLoss
from trainguard.compat import models
from trainguard.compat.peft_ import adapter_configs
from trainguard.compat.transformers_.loading import changed_settings, read_loading, saved_json
from trainguard.core.facts.setup import Setup, TokenizerFacts

_COMPARED_TOKENS = 200


def explain_opening(opening: OpeningLoss, model: nn.Module, setup: Setup) -> OpeningLoss:
    """Nothing is read for a loss that is far better than chance."""
    if min(opening.losses) < log(setup.model.vocabulary or 1) / 2 or not (
        loaded := read_loading(models.unwrapped(model))
    ):
        return opening
    starts = [getattr(config, "init_lora_weights", True) for _, config, _ in adapter_configs(model)]
    own = _has_the_checkpoints_vocabulary(setup.tokenizer, loaded.source) if setup.tokenizer else None
    opening = replace(opening, changed=changed_settings(model))
    return replace(opening, unloaded=tuple(loaded.fresh), own_tokenizer=own, changing_adapter=False in starts)


def _has_the_checkpoints_vocabulary(tokenizer: TokenizerFacts, source: str) -> bool | None:
    """Reads local files only."""
    if not (saved := (saved_json(source, "tokenizer.json") or {}).get("model", {}).get("vocab")):
        return True if getattr(tokenizer.source, "name_or_path", None) == source else None
    pieces = list(saved.items()) if isinstance(saved, dict) else [(piece, i) for i, (piece, _) in enumerate(saved)]
    sample = pieces[:: len(pieces) // _COMPARED_TOKENS + 1]
    return 2 * sum(tokenizer.token(i) == piece for piece, i in sample) > len(sample)
