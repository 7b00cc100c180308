"""Reads whether a language model is pretrained, and what may keep it from predicting its first batches."""

from dataclasses import replace
from math import log

from torch import nn

from trainguard.checks.update.facts.losses import FirstLosses
from trainguard.checks.update.readers.gradients import norm_spread
from trainguard.compat import models
from trainguard.compat.peft_ import adapter_configs
from trainguard.compat.transformers_.loading import changed_settings, read_loading, saved_json, was_loaded
from trainguard.core.facts.setup import Setup, TokenizerFacts

# Norm weights start out all equal. Pretraining spreads them by tenths, and a few steps of a toy run by thousandths.
_MIN_PRETRAINED_SPREAD = 0.02
_COMPARED_TOKENS = 200


def is_pretrained_language_model(model: nn.Module) -> bool:
    """Whether the output head was loaded from a checkpoint, and that checkpoint is not one of random weights."""
    base = models.without_adapters(model)
    head = models.active_layer(base.get_output_embeddings())
    return isinstance(head, nn.Module) and was_loaded(head) and (norm_spread(base) or 0) > _MIN_PRETRAINED_SPREAD


def with_possible_causes(first: FirstLosses, model: nn.Module, setup: Setup) -> FirstLosses:
    """Nothing is read for a loss that is far better than chance."""
    if min(first.losses) < log(setup.model.vocabulary or 1) / 2:
        return first
    if not (loaded := read_loading(models.unwrapped(model))):
        return first
    initialisations = [getattr(config, "init_lora_weights", True) for _, config, _ in adapter_configs(model)]
    return replace(
        first,
        unloaded=tuple(loaded.fresh),
        tokenizer_matches=_has_saved_vocabulary(setup.tokenizer, loaded.source) if setup.tokenizer else None,
        changed_keys=changed_settings(model),
        random_adapter=False in initialisations,
    )


def _has_saved_vocabulary(tokenizer: TokenizerFacts, source: str) -> bool | None:
    """Reads local files only."""
    if not (saved := (saved_json(source, "tokenizer.json") or {}).get("model", {}).get("vocab")):
        return True if getattr(tokenizer.source, "name_or_path", None) == source else None
    pieces = list(saved.items()) if isinstance(saved, dict) else [(piece, i) for i, (piece, _) in enumerate(saved)]
    sample = pieces[:: len(pieces) // _COMPARED_TOKENS + 1]
    return 2 * sum(tokenizer.token(i) == piece for piece, i in sample) > len(sample)
