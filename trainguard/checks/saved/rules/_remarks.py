"""What is worth saying about a folder that loads correctly, but may not be the model that the user expects."""

from trainguard.checks.saved.facts import Reloaded, Stale
from trainguard.checks.saved.rules._diagnosis import Diagnosis, config_changes, tensors


def combined(saved: Reloaded) -> Diagnosis | None:
    """All remarks that apply, as one."""
    if not (remarks := list(filter(None, (remark(saved) for remark in _REMARKS)))):
        return None
    return Diagnosis(
        ". ".join(remark.message for remark in remarks),
        ". ".join(remark.fix for remark in remarks),
        "warning" if any(remark.severity == "warning" for remark in remarks) else "note",
    )


def stale_weights(stale: Stale) -> Diagnosis:
    origin = f"from {stale.origin}" if stale.origin else "older than the run"
    message = (
        f"Stale weights: they are {origin}. They were saved at {stale.written}, but the last run with this output "
        f"folder began at {stale.began}{'' if stale.has_ended else ' and has not ended'}"
    )
    if stale.place == "output folder" or (stale.place == "inside" and not stale.saved_nearby):
        return Diagnosis(message, "Call trainer.save_model() after training, or use a checkpoint of the last run")
    is_suspect = stale.place == "checkpoint" or (stale.has_ended and not stale.saved_nearby)
    fix = "Use the folder that the last run saved, unless you want this older model"
    return Diagnosis(message, fix, "warning" if is_suspect else "note")


def shadowed_file(loaded: str, newer: str) -> Diagnosis:
    old = f"{loaded}, the other old shards and their index" if "-of-" in loaded else loaded
    return Diagnosis(
        f"Old weights hide newer ones: loading reads {loaded}, and ignores the newer {newer}",
        f"To load the newer weights, move {old} out of the folder",
        "warning",
    )


def _earlier_step(saved: Reloaded) -> Diagnosis | None:
    if (other := saved.other_step) is None:
        return None
    step = "an earlier step" if other.step is None else f"step {other.step:,}"
    final = "the last step" if other.final is None else f"step {other.final:,}"
    return Diagnosis(
        f"Not the final model: this is {step}, not {final}",
        f"Save or merge the weights of {final}, unless you want the earlier ones",
        "note" if other.is_expected else "warning",
    )


def _shadowed_weights(saved: Reloaded) -> Diagnosis | None:
    if saved.shadowed is None:
        return None
    hides_shards = saved.comparison is None and saved.shadowed[1].endswith("safetensors.index.json")
    return shadowed_file(*saved.shadowed) if saved.other_step or hides_shards else None


def _unused_weights(saved: Reloaded) -> Diagnosis | None:
    if not (unused := saved.unused if saved.comparison is None else saved.comparison.left_in_file):
        return None
    return Diagnosis(
        f"Some saved weights are not loaded: the model class in config.json does not use {tensors(unused)}",
        "Load the folder with a class that has these layers, if you need them",
        "note",
    )


def _renamed_weights(saved: Reloaded) -> Diagnosis | None:
    if saved.comparison is None or not saved.comparison.renamed:
        return None
    return Diagnosis(
        f"Renamed weights: the file has the trained values of {tensors(saved.comparison.renamed)}, but under other "
        "names, so load_state_dict on the trained model's class would not find them",
        "Nothing to do if your loading code expects the file's names. Otherwise, save model.state_dict() without "
        "renaming its keys",
        "note",
    )


def _changed_config(saved: Reloaded) -> Diagnosis | None:
    if (compared := saved.comparison) is None:
        return None
    if not (settings := [change for change in compared.settings if not change.name.endswith("_token_id")]):
        return None
    outputs = "No outputs were compared" if compared.distance is None else "The outputs on short rows still match"
    return Diagnosis(
        f"The config has changed: {config_changes(settings)}. {outputs}",
        "Restore the run's value in the saved config, unless the change is deliberate",
        "note",
    )


_REMARKS = (_earlier_step, _shadowed_weights, _unused_weights, _renamed_weights, _changed_config)
