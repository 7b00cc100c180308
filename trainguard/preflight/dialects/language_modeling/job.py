"""Puts arguments, model, data and collator together."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from trainguard.compat.transformers_ import weightless
from trainguard.preflight.config_files.read import Config
from trainguard.preflight.config_files.types import typed_values
from trainguard.preflight.dialects import Job
from trainguard.preflight.dialects.language_modeling import data, model
from trainguard.preflight.dialects.language_modeling.keys import CAUSAL_ONLY, MASKED_ONLY, Keys
from trainguard.preflight.errors import as_bad_input
from trainguard.preflight.intake import Intake
from trainguard.preflight.user_collator import make_collator

_FALLBACK_LENGTH = 1024


def build_job(
    config: Config,
    keys: Keys,
    scratch: Path | None,
    collator: Callable[..., Any] | None,
    intake: Intake | None,
    *,
    weights: bool,
) -> Job:
    given = typed_values(config, transformers.TrainingArguments)
    values, disabled = given, list[str]()
    with as_bad_input("config", "Trainer refuses these arguments", str(config.path)):
        if scratch:
            values, disabled = weightless.arguments(given, scratch)
        args = transformers.TrainingArguments(**values)
    if scratch and weightless.needs_kernels(keys.attn_implementation):
        disabled.append("attn_implementation")

    model_config = model.load_model_config(config, keys)
    masked = model.is_masked(config, model_config)
    tokenizer = model.load_tokenizer(config, keys)
    length = _length(keys, tokenizer, model_config, masked=masked)
    with args.main_process_first(desc="preparing the data"):
        raw = data.load_splits(config, keys, intake, masked=masked, evaluates=args.do_eval)
        rows = {
            split: data.prepare(raw[split], split, config, keys, tokenizer, length=length, masked=masked)
            for split in (("train", "validation") if args.do_eval else ("train",))
        }

    if collator:
        collator = make_collator(collator, tokenizer)
    elif masked:
        pad_to = 8 if keys.line_by_line and given.get("fp16") and not keys.pad_to_max_length else None
        with as_bad_input(
            "model", "cannot mask with this tokenizer", config.where("tokenizer_name", "model_name_or_path")
        ):
            collator = transformers.DataCollatorForLanguageModeling(
                tokenizer, mlm_probability=keys.mlm_probability, pad_to_multiple_of=pad_to
            )

    transformers.set_seed(args.seed)
    network = model.load_model(config, keys, model_config, masked=masked, weights=weights, checking=scratch is not None)
    with as_bad_input("config", "Trainer refuses this job", str(config.path)):
        trainer = (weightless.WeightlessTrainer if scratch else transformers.Trainer)(
            model=network,
            args=args,
            train_dataset=rows["train"],
            eval_dataset=rows.get("validation"),
            processing_class=tokenizer,
            data_collator=collator or transformers.default_data_collator,
        )
    return Job(trainer, _unread(config, keys, masked=masked), disabled)


def _length(keys: Keys, tokenizer: Any, model_config: Any, *, masked: bool) -> int:
    """A length that the user gave is never clamped: one that is too long is a finding."""
    given = (keys.max_seq_length or keys.block_size) if masked else (keys.block_size or keys.max_seq_length)
    if given:
        return given
    longest = int(tokenizer.model_max_length)
    positions = max(getattr(model_config, "max_position_embeddings", None) or 0, 0) or _FALLBACK_LENGTH
    return min(longest, positions, _FALLBACK_LENGTH) if masked or longest > positions else longest


def _unread(config: Config, keys: Keys, *, masked: bool) -> list[str]:
    idle = dict.fromkeys(CAUSAL_ONLY if masked else MASKED_ONLY, f"the model is {'masked' if masked else 'causal'}")
    if keys.dataset_name:
        idle |= dict.fromkeys(("train_file", "validation_file"), "dataset_name is set")
    if keys.block_size and keys.max_seq_length:
        idle["block_size" if masked else "max_seq_length"] = f"{'max_seq_length' if masked else 'block_size'} is set"
    return [f"{config.where(key)}: {key!r} is not read, as {why}" for key, why in idle.items() if key in config.entries]
