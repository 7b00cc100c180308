"""A saved model, adapter or checkpoint does not load, or is not the model that was trained.

Why: loading only logs the weights that it could not find, and fills them with random values. A merge or a tie can
drop what was trained without any message, and a final save that never happened leaves an earlier run's weights in
place. `trainguard verify` loads the folder, and compares its weights and its outputs on a few real rows with the record
that a guarded run keeps. Without a record, it looks for weights that are missing or not finite, an adapter at its
initial values, and a tokenizer that is larger than the embedding. The weights of an earlier step, stored weights that
the model does not use, and config values that changed no output are a note.

Example:
    model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig())
    model.save_pretrained("adapter", save_embedding_layers=False)

Fix: the finding names the cause. Save again, or go back to a checkpoint that verifies.

Quiet for: rounding to the saved dtype; another device or attention kernel; a merged adapter; a quantised base, within
its tolerance; the best checkpoint, loaded at the end; a head that is saved in a file of its own.
"""

from collections.abc import Iterator, Sequence

from trainguard.checks.saved.facts import Change, Comparison, OtherStep, Reloaded, Stale
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT, some

RULE = Rule(__name__, __doc__, "error", "warning", "note", commands=("verify",))

_Cause = tuple[str, str] | None
_Remark = tuple[Severity, str, str]
_NAMES = ("unloaded", "unused", "unloaded_adapter", "misshapen", "nonfinite")
_COMPARED = ("absent", "changed", "changed_frozen", "changed_buffers", "not_merged_into", "mismerged")


def judge(saved: Reloaded, setup: Setup) -> Findings:
    compared = saved.comparison
    cause = _in_the_files(saved) or (_without_record(saved) if compared is None else _against_record(saved, compared))
    lists = {name: getattr(saved, name) for name in _NAMES} | {name: getattr(compared, name, ()) for name in _COMPARED}
    evidence: dict[str, object] = {name: list(names[:KEPT]) for name, names in lists.items() if names}
    if saved.stale and (cause is None or saved.stale.origin is None):
        severity, message, fix = _stale(saved.stale)
        yield RULE.finding(severity, message + _passed_over(saved), fix=fix, location=saved.folder, evidence=evidence)
    elif cause is not None:
        message, fix = cause
        if saved.holds_step is not None:
            message = f"the checkpoint holds the weights of step {saved.holds_step:,}: {message}"
        if compared is not None and compared.distance is not None:
            evidence |= {"distance": compared.distance, "tolerance": compared.tolerance}
            if compared.outputs_differ and compared.distance < float("inf"):
                message += (
                    f"; its outputs are off by {compared.distance:.2g} of their scale, where {compared.precision} "
                    f"rounding explains {compared.tolerance:g}"
                )
        yield RULE.error(message + _passed_over(saved), fix=fix, location=saved.folder, evidence=evidence)
    elif remarks := list(_remarks(saved)):
        severity = "warning" if any(level == "warning" for level, _, _ in remarks) else "note"
        if saved.other_step:
            evidence |= {"step": saved.other_step.step, "final_step": saved.other_step.final}
        message, fix = ("; ".join(texts) for texts in list(zip(*remarks, strict=True))[1:])
        yield RULE.finding(severity, message, fix=fix, location=saved.folder, evidence=evidence)


def _remarks(saved: Reloaded) -> Iterator[_Remark]:
    compared = saved.comparison
    if saved.other_step:
        yield _other_step(saved.other_step)
    if saved.shadowed and (
        saved.other_step or (compared is None and saved.shadowed[1].endswith("safetensors.index.json"))
    ):
        yield "warning", _passed_over(saved).removeprefix("; "), "delete the weights that you do not want"
    if unused := saved.unused if compared is None else compared.left_in_file:
        yield (
            "note",
            f"the model that the config names does not use {_tensors(unused)}",
            "if you need them, load the folder with the class that has them",
        )
    if compared is not None and compared.renamed:
        yield (
            "note",
            f"the trained values of {_tensors(compared.renamed)} are stored under other names",
            "load them with code that expects those names",
        )
    if compared is not None and (
        settings := [each for each in compared.settings if not each.name.endswith("_token_id")]
    ):
        seen = "no outputs were compared" if compared.distance is None else "the outputs on short rows are the run's"
        yield "note", f"{_listed(settings)}; {seen}", "if you did not mean it, write the run's value into the config"


def _other_step(other: OtherStep) -> _Remark:
    held = "an earlier step" if other.step is None else f"step {other.step:,}"
    final = "its last step" if other.final is None else f"step {other.final:,}"
    return (
        "note" if other.is_expected else "warning",
        f"this is {held}, not {final}, whose weights the run ended with",
        "if you want the final model, save or merge that one",
    )


def _stale(stale: Stale) -> _Remark:
    whose = f"those of {stale.origin}" if stale.origin else "from before the run"
    message = (
        f"the weights are {whose}: they were written at {stale.written}, and the last run into that output folder "
        f"began at {stale.began}"
    )
    if not stale.has_ended:
        message += " and has not ended"
    if stale.place == "output folder" or (stale.place == "inside" and not stale.saved_nearby):
        return (
            "error",
            message,
            "save the model after training, with trainer.save_model(), or use a checkpoint of that run",
        )
    is_in_doubt = stale.place == "checkpoint" or (stale.has_ended and not stale.saved_nearby)
    severity: Severity = "warning" if is_in_doubt else "note"
    return severity, message, "if you want the last run's model, use what that run saved"


def _passed_over(saved: Reloaded) -> str:
    return "; loading reads {}, and passes over the newer {}".format(*saved.shadowed) if saved.shadowed else ""


def _listed(settings: Sequence[Change]) -> str:
    return some([f"{name} was {before!r} in the run and is {now!r}" for name, before, now in settings])


def _tensors(names: tuple[str, ...]) -> str:
    return names[0] if len(names) == 1 else f"{len(names):,} tensors ({some(names)})"


def _in_the_files(saved: Reloaded) -> _Cause:
    if saved.lacks_config:
        return (
            f"config.json is missing or names no model, so from_pretrained cannot build the run's {saved.lacks_config}",
            "save with model.save_pretrained(folder), or add the config with model.config.save_pretrained(folder)",
        )
    if saved.prefix:
        return (
            f"the stored names have a wrapper's `{saved.prefix}` in them, so loading does not find those weights",
            f"save the model inside the wrapper: accelerator.unwrap_model(model, keep_torch_compile=False); to rescue "
            f"this folder, remove `{saved.prefix}` from its keys",
        )
    if rows := saved.saved_rows:
        return (
            f"the adapter has {rows.name} with {rows.now:,} rows, and loading {saved.base} gives {rows.before:,}",
            f"call base.resize_token_embeddings({rows.now}) before PeftModel.from_pretrained, or save a merged model",
        )
    if saved.failure:
        return f"the folder does not load: {saved.failure}", "save it again with the trained model's save_pretrained"
    if saved.misshapen:
        return (
            f"the folder does not load: config.json gives another shape for {_tensors(saved.misshapen)}",
            "put the trained sizes into model.config, and save again",
        )
    if saved.nonfinite:
        return (
            f"there are NaN or infinite values in {_tensors(saved.nonfinite)}",
            "go back to a checkpoint that verifies",
        )
    if saved.kind == "model" and (layers := tuple(n for n in saved.unused if ".base_layer." in n or ".lora_" in n)):
        return (
            f"the model was saved with its adapter's layers in place, and loading drops {_tensors(layers)}",
            "save what merge_and_unload() returns",
        )
    if saved.kind == "adapter" and saved.unused:
        return (
            f"the adapter's keys match nothing in {saved.base}, so loading drops {_tensors(saved.unused)}"
            + (f"; it looks for {saved.unloaded_adapter[0]}" if saved.unloaded_adapter else ""),
            "rename the keys to that form; they double their prefix when get_peft_model is applied twice"
            if saved.unused[0].count("base_model.model.") > 1
            else "load the adapter on the class and with the adapter_config.json that it was trained with",
        )
    if saved.unloaded_adapter:
        return (
            f"the adapter's file lacks {_tensors(saved.unloaded_adapter)}, which loading leaves at initial values",
            "save it with the trained model's save_pretrained, and give that no filtered state_dict",
        )
    if rows := saved.unsaved_rows:
        return (
            f"{rows.name} was resized from {rows.before:,} to {rows.now:,} rows and is not in the adapter, so the "
            "loaded model does not have the run's rows for the new tokens",
            "save with model.save_pretrained(folder, save_embedding_layers=True)",
        )
    return None


def _not_saved(saved: Reloaded, names: tuple[str, ...]) -> _Cause:
    if saved.kind == "adapter":
        return (
            f"the adapter lacks {_tensors(names)}, and so does {saved.base}, so each load draws new values",
            f"train with modules_to_save={_layers(names)} in the adapter's config",
        )
    return f"the folder lacks {_tensors(names)}, so each load draws new values", "save the whole trained model"


def _layers(names: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(name.split(".")[-2:][0] for name in names))[:KEPT]


def _without_record(saved: Reloaded) -> _Cause:
    if saved.unloaded:
        return _not_saved(saved, saved.unloaded)
    if saved.initial_adapter:
        return (
            "the adapter is at its initial values: every lora_B is zero, so the model is its base",
            "save the adapter that was trained, after training",
        )
    if rows := saved.beyond_embedding:
        return (
            f"the tokenizer has {rows.now:,} ids, and {rows.name} only {rows.before:,} rows",
            "call model.resize_token_embeddings(len(tokenizer)) before training",
        )
    return None


def _against_record(saved: Reloaded, compared: Comparison) -> _Cause:
    if not compared.differs:
        return None
    unequal = {*compared.changed, *compared.changed_frozen, *compared.changed_buffers}
    unequal |= {*compared.altered, *(change.name for change in compared.reshaped)}
    if lost := tuple(name for name in saved.unloaded if name in unequal):
        return _not_saved(saved, lost)
    if saved.beside_adapter:
        return (
            "the folder holds a whole model and an adapter, and from_pretrained applies that adapter to it",
            "save each model and each adapter into a folder of its own",
        )
    if compared.not_merged_into:
        return (
            f"the adapter is lost: {_tensors(compared.not_merged_into)} had one, and the folder has the base's values",
            "merge the trained adapter: PeftModel.from_pretrained(base, adapter).merge_and_unload(), in float32",
        )
    if compared.tied:
        return (
            "{} was trained apart from {}, and loading ties the two".format(*compared.tied),
            "set tie_word_embeddings to false in the model's config, and save again",
        )
    return _other_weights(saved, compared) or _other_outputs(compared)


def _other_weights(saved: Reloaded, compared: Comparison) -> _Cause:
    if compared.reshaped:
        name, before, now = compared.reshaped[0]
        more = f", and {len(compared.reshaped) - 1:,} more shapes differ" if len(compared.reshaped) > 1 else ""
        return f"{name} was {before} in the run, and is {now} after loading{more}", "save the model that was trained"
    if compared.other_names:
        return (
            f"no stored tensor has the name or the trained values of {_tensors(compared.absent)}",
            "save the trained model's own tensors, after training",
        )
    if compared.absent:
        where = (
            f"the folder holds only `{compared.part}` of the run's model, and" if compared.part else "the loaded model"
        )
        return (
            f"{where} lacks what was trained in {_tensors(compared.absent)}",
            "save the whole trained model, under a class that has these layers",
        )
    if outside := compared.outside_adapter:
        return (
            f"the run changed {_tensors(outside)} outside the adapter, where it is not saved",
            f"train with modules_to_save={_layers(outside)} in the adapter's config",
        )
    if compared.changed:
        return (
            f"{len(compared.changed):,} of {compared.trained:,} trained tensors have other values than in the run: "
            f"{some(compared.changed)}",
            "save the trained model itself, before anything else changes its weights",
        )
    if compared.mismerged:
        return (
            f"{len(compared.mismerged):,} of {compared.merged_layers:,} merged layers are not the run's base plus its "
            f"adapter, at any recorded step: {some(compared.mismerged)}",
            "merge the trained adapter once, into a float32 copy of the base that it was trained on",
        )
    if untrained := compared.changed_frozen + compared.changed_buffers:
        return (
            f"the run had other values in {_tensors(untrained)}, which it did not train",
            f"use the base that was trained on{f' in place of {saved.base}' if saved.base else ''}",
        )
    return None


def _other_outputs(compared: Comparison) -> _Cause:
    if compared.settings:
        return _listed(compared.settings), "write the run's value into the saved config"
    if compared.failure:
        return f"the loaded model fails on a training row: {compared.failure}", "save the model that was trained"
    if compared.own_code:
        return (
            f"the weights are the run's, but its forward pass had code that is not loaded ({compared.own_code})",
            "apply that code to the model after loading",
        )
    if compared.merged:
        return (
            "the merged layers do not compute what the base and the trained adapter did",
            "merge the trained adapter once, into a float32 copy of the base that it was trained on",
        )
    return (
        "the sampled weights and the config are the run's, but the model computes something else",
        "compare its state_dict and buffers with those of the trained model",
    )
