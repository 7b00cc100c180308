"""Explains why a loaded model differs from the run's record. The first diagnosis that applies is reported."""

from trainguard.checks.saved.facts import Comparison, Reloaded
from trainguard.checks.saved.rules._diagnosis import (
    Diagnosis,
    add_to_modules_to_save,
    config_changes,
    missing_weights,
    tensors,
)
from trainguard.core.wording import some

_MERGE_AGAIN = "Merge the trained adapter once, into a float32 copy of the base model that it was trained on"
_UNEXPLAINED = Diagnosis(
    "The outputs differ from those of the trained model, although the sampled weights and the config match",
    "Compare the saved model's state_dict and buffers with those of the trained model",
)


def diagnose(saved: Reloaded) -> Diagnosis | None:
    if (compared := saved.comparison) is None or not compared.differs:
        return None
    return next(filter(None, (diagnosis(saved, compared) for diagnosis in _DIAGNOSES)), _UNEXPLAINED)


def _missing_weights(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    unequal = {*compared.changed, *compared.changed_frozen, *compared.changed_buffers, *compared.altered}
    unequal |= {change.name for change in compared.reshaped}
    lost = tuple(name for name in saved.unloaded if name in unequal)
    return missing_weights(saved, lost) if lost else None


def _stray_adapter(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not saved.beside_adapter:
        return None
    return Diagnosis(
        "A stray adapter changes the model: the folder contains both a full model and an adapter, and from_pretrained "
        "applies the adapter to the model",
        "Save each model and each adapter to a separate folder",
    )


def _adapter_not_merged(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.not_merged_into:
        return None
    return Diagnosis(
        f"The adapter is lost: the folder has the base model's values in {tensors(compared.not_merged_into)}, where "
        "the adapter should have been merged",
        "Merge the trained adapter in float32: PeftModel.from_pretrained(base, adapter).merge_and_unload()",
    )


def _retied_head(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if compared.tied is None:
        return None
    head, embedding = compared.tied
    return Diagnosis(
        f"Loading overwrites a trained layer: {head} was trained separately from {embedding}, but loading ties them",
        "Set tie_word_embeddings to false in the model's config, and save again",
    )


def _wrong_shapes(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.reshaped:
        return None
    (name, before, now), *others = compared.reshaped
    more = f", and {len(others):,} more shapes differ" if others else ""
    return Diagnosis(
        f"Not the trained model: {name} had shape {before} in the run, but has {now} after loading{more}",
        "Save the model that was trained",
    )


def _other_names_and_values(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.other_names:
        return None
    return Diagnosis(
        f"Not the trained model: the folder lacks {tensors(compared.absent)}. Renaming keys will not help, because "
        "the trained values were not found under other names",
        "Save the trained model's state_dict after training",
    )


def _missing_trained_layers(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.absent:
        return None
    subject = f"the folder has only `{compared.part}` of the run's model, and" if compared.part else "the loaded model"
    return Diagnosis(
        f"Trained weights are missing: {subject} lacks {tensors(compared.absent)}",
        "Save the whole trained model, with a model class that has these layers",
    )


def _trained_outside_adapter(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.outside_adapter:
        return None
    return Diagnosis(
        f"Trained weights were not saved: the run changed {tensors(compared.outside_adapter)} outside the adapter",
        add_to_modules_to_save(compared.outside_adapter),
    )


def _wrong_trained_values(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.changed:
        return None
    return Diagnosis(
        f"Not the trained weights: {len(compared.changed):,} of {compared.trained:,} trained tensors differ from those "
        f"of the run ({some(compared.changed)})",
        "Save the model that was trained, right after training and before any code changes its weights",
    )


def _wrong_base(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    """An adapter's frozen tensors all come from its base. In a full model, a few may simply be damaged."""
    names = compared.changed_frozen + compared.changed_buffers
    if not names or not (saved.kind == "adapter" or compared.other_base):
        return None
    if saved.kind != "adapter":
        fix = f"Merge or copy the trained weights into {compared.trained_base or 'the base model'}, as used in training"
    elif compared.trained_base:
        fix = f"Set base_model_name_or_path in adapter_config.json to {compared.trained_base}, not {saved.base}"
    else:
        fix = f"Restore the version of {saved.base!r} that was used in training, as its weights have changed since"
    return Diagnosis(f"Wrong base model: {_frozen_tensors_differ(names)}", fix)


def _wrong_merge(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.mismerged:
        return None
    return Diagnosis(
        f"Wrong merge: {len(compared.mismerged):,} of {compared.merged_layers:,} merged layers are not the base model "
        f"plus the adapter of any recorded step ({some(compared.mismerged)})",
        _MERGE_AGAIN,
    )


def _wrong_frozen_values(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not (names := compared.changed_frozen + compared.changed_buffers):
        return None
    return Diagnosis(
        f"Frozen weights have changed: {_frozen_tensors_differ(names)}",
        "Save the trained model again, with the frozen weights and buffers that it had in training",
    )


def _changed_config(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.settings:
        return None
    return Diagnosis(
        f"Wrong config: {config_changes(compared.settings)}", "Restore the run's value in the saved config"
    )


def _forward_fails(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.failure:
        return None
    return Diagnosis(
        f"The loaded model fails on a row that worked in training: {compared.failure}",
        "Compare the folder's config.json with the trained model's config, then save the trained model again",
    )


def _custom_code_not_loaded(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.own_code:
        return None
    return Diagnosis(
        "The outputs differ from those of the trained model: the weights match, but training used custom code in the "
        f"forward pass that is not saved ({compared.own_code})",
        "Apply that code to the model again after loading",
    )


def _merged_outputs_differ(saved: Reloaded, compared: Comparison) -> Diagnosis | None:
    if not compared.merged:
        return None
    return Diagnosis(
        "Wrong merge: the outputs differ from those of the base model with the trained adapter", _MERGE_AGAIN
    )


def _frozen_tensors_differ(names: tuple[str, ...]) -> str:
    if len(names) == 1:
        return f"the frozen tensor {names[0]} differs from that of the run"
    return f"{len(names):,} frozen tensors differ from those of the run ({some(names)})"


_DIAGNOSES = (
    _missing_weights,
    _stray_adapter,
    _adapter_not_merged,
    _retied_head,
    _wrong_shapes,
    _other_names_and_values,
    _missing_trained_layers,
    _trained_outside_adapter,
    _wrong_trained_values,
    _wrong_base,
    _wrong_merge,
    _wrong_frozen_values,
    _changed_config,
    _forward_fails,
    _custom_code_not_loaded,
    _merged_outputs_differ,
)
