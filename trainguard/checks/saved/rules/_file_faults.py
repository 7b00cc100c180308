"""Faults that loading a folder reveals, with or without a record. The first diagnosis that applies is reported."""

from trainguard.checks.saved.facts import Reloaded
from trainguard.checks.saved.rules._diagnosis import Diagnosis, missing_weights, tensors


def diagnose(saved: Reloaded) -> Diagnosis | None:
    diagnoses = _ALWAYS + _WITHOUT_RECORD if saved.comparison is None else _ALWAYS
    return next(filter(None, (diagnosis(saved) for diagnosis in diagnoses)), None)


def _missing_config(saved: Reloaded) -> Diagnosis | None:
    if not saved.lacks_config:
        return None
    return Diagnosis(
        f"The model does not load: config.json is missing or names no model, so from_pretrained cannot build the "
        f"run's {saved.lacks_config}",
        "Save with model.save_pretrained(folder), or add the config with model.config.save_pretrained(folder)",
    )


def _wrapper_prefix(saved: Reloaded) -> Diagnosis | None:
    if not saved.prefix:
        return None
    return Diagnosis(
        f"The weights do not load: a wrapped model was saved, so their names contain `{saved.prefix}`",
        "Save the unwrapped model: accelerator.unwrap_model(model, keep_torch_compile=False). To repair this folder, "
        f"remove `{saved.prefix}` from its keys",
    )


def _embedding_size_mismatch(saved: Reloaded) -> Diagnosis | None:
    if (rows := saved.saved_rows) is None:
        return None
    return Diagnosis(
        f"The adapter does not fit its base model: {rows.name} has {rows.now:,} rows in the adapter, but "
        f"{rows.before:,} after loading {saved.base}",
        f"Call base.resize_token_embeddings({rows.now}) before PeftModel.from_pretrained, or save a merged model",
    )


def _load_failure(saved: Reloaded) -> Diagnosis | None:
    if not saved.failure:
        return None
    return Diagnosis(f"The model does not load: {saved.failure}", "Save the trained model again with save_pretrained")


def _shape_mismatch(saved: Reloaded) -> Diagnosis | None:
    if not saved.misshapen:
        return None
    return Diagnosis(
        f"The model does not load: config.json implies a different shape for {tensors(saved.misshapen)}",
        "Set the trained sizes in model.config, and save again",
    )


def _nonfinite_weights(saved: Reloaded) -> Diagnosis | None:
    if not saved.nonfinite:
        return None
    return Diagnosis(
        f"Corrupt weights: there are NaN or infinite values in {tensors(saved.nonfinite)}",
        "Go back to an earlier checkpoint that passes trainguard verify",
    )


def _unmerged_adapter_layers(saved: Reloaded) -> Diagnosis | None:
    layers = tuple(name for name in saved.unused if ".base_layer." in name or ".lora_" in name)
    if saved.kind != "model" or not layers:
        return None
    return Diagnosis(
        f"The adapter was not merged before saving, so loading drops {tensors(layers)}",
        "Save the model that merge_and_unload() returns",
    )


def _unmatched_adapter_keys(saved: Reloaded) -> Diagnosis | None:
    if saved.kind != "adapter" or not saved.unused:
        return None
    if saved.unused[0].count("base_model.model.") > 1:
        return Diagnosis(
            f"The adapter does not load: the prefix `base_model.model.` is repeated, so its keys match nothing in "
            f"{saved.base}. Loading drops {tensors(saved.unused)}",
            "Remove the repeated `base_model.model.` from the keys. It appears when get_peft_model is applied twice",
        )
    message = (
        f"The adapter does not load: its keys match nothing in {saved.base}, so loading drops {tensors(saved.unused)}"
    )
    if saved.unloaded_adapter:
        message += f". Loading expects keys such as {saved.unloaded_adapter[0]}"
    return Diagnosis(
        message, "Load the adapter with the model class and the adapter_config.json that it was trained with"
    )


def _incomplete_adapter(saved: Reloaded) -> Diagnosis | None:
    if not saved.unloaded_adapter:
        return None
    return Diagnosis(
        f"Incomplete adapter: its file lacks {tensors(saved.unloaded_adapter)}, which loading leaves untrained",
        "Save the trained model with save_pretrained, without passing a filtered state_dict",
    )


def _unsaved_embedding(saved: Reloaded) -> Diagnosis | None:
    if (rows := saved.unsaved_rows) is None:
        return None
    return Diagnosis(
        f"The embeddings of the new tokens were not saved: {rows.name} was resized from {rows.before:,} to "
        f"{rows.now:,} rows, but is not in the adapter, so the new tokens get other embeddings at each load",
        "Save with model.save_pretrained(folder, save_embedding_layers=True). If the run has ended, train again",
    )


def _missing_weights(saved: Reloaded) -> Diagnosis | None:
    return missing_weights(saved, saved.unloaded) if saved.unloaded else None


def _untrained_adapter(saved: Reloaded) -> Diagnosis | None:
    if not saved.initial_adapter:
        return None
    return Diagnosis(
        "The adapter is untrained: every lora_B still has its initial values of zero, so the model equals its base",
        "Save the adapter after training, from the model that was trained",
    )


def _tokenizer_larger_than_embedding(saved: Reloaded) -> Diagnosis | None:
    if (rows := saved.beyond_embedding) is None:
        return None
    return Diagnosis(
        f"The embedding is too small for the tokenizer: the tokenizer has {rows.now:,} ids, but {rows.name} has only "
        f"{rows.before:,} rows",
        "Call model.resize_token_embeddings(len(tokenizer)) before training",
    )


_ALWAYS = (
    _missing_config,
    _wrapper_prefix,
    _embedding_size_mismatch,
    _load_failure,
    _shape_mismatch,
    _nonfinite_weights,
    _unmerged_adapter_layers,
    _unmatched_adapter_keys,
    _incomplete_adapter,
    _unsaved_embedding,
)
_WITHOUT_RECORD = (_missing_weights, _untrained_adapter, _tokenizer_larger_than_embedding)
"""With a record, the comparison shows whether these make the model differ from the trained one."""
