"""A saved model, adapter or checkpoint does not load, or is not the model that was trained.

Why: loading only logs the weights that it cannot find, and initializes them randomly. Merging or tying weights can drop
what was trained without any message, and if the final save never happened, an earlier run's weights stay in the folder.
`trainguard verify` loads the folder, and compares its weights and its outputs on a few training rows with the record
that a guarded run keeps. Without a record, it looks for missing or non-finite weights, an untrained adapter, and a
tokenizer that is larger than the embedding.

The record has 16 values of each tensor. They must be equal to 1 part in a million, or 1 in 128 if either side is in 16
bits. A merged LoRA layer must equal the base plus the adapter, within that rounding and 2 to 5% of what the adapter
adds. The mean difference of the outputs, relative to their root mean square, may be 0.001 in float32, 0.2 in 16 bits
and 0.5 for a quantized model. Autocast counts as 16 bits, and so does float32 on a GPU, which may be TF32.

Weights from an earlier step, stored weights that the model does not use, and changed config values that change no
output are a note. An earlier run's weights are an error in the output folder, and a warning or a note elsewhere.
Weights that you change after training, for example by averaging, are reported as different.

Example:
    model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig())
    model.save_pretrained("adapter", save_embedding_layers=False)

Fix: the finding names the cause. Save again, or go back to a checkpoint that passes `verify`.

Quiet for: rounding to the saved dtype; a different device or attention kernel; a merged adapter; a quantized base,
within its tolerance; the best checkpoint, loaded at the end; a head that is saved in a separate file; an unsaved
embedding row for a new pad token.
"""

from trainguard.checks.saved.facts import Reloaded
from trainguard.checks.saved.rules import _file_faults, _record_faults, _remarks
from trainguard.checks.saved.rules._diagnosis import Diagnosis
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import KEPT

RULE = Rule(__name__, __doc__, "error", "warning", "note", commands=("verify",))

_LOADING_EVIDENCE = ("unloaded", "unused", "unloaded_adapter", "misshapen", "nonfinite")
_COMPARISON_EVIDENCE = ("absent", "changed", "changed_frozen", "changed_buffers", "not_merged_into", "mismerged")


def judge(saved: Reloaded, setup: Setup) -> Findings:
    compared, evidence = saved.comparison, _evidence(saved)
    fault = _file_faults.diagnose(saved) or _record_faults.diagnose(saved)
    if saved.stale and (fault is None or saved.stale.origin is None):
        found = _with_shadowed_file(_remarks.stale_weights(saved.stale), saved)
    elif fault is not None:
        found = _with_shadowed_file(_with_actual_step(fault, saved), saved)
        if compared is not None and compared.distance is not None:
            evidence |= {"distance": compared.distance, "tolerance": compared.tolerance}
    elif remark := _remarks.combined(saved):
        found = remark
        if saved.other_step:
            evidence |= {"step": saved.other_step.step, "final_step": saved.other_step.final}
    else:
        return
    yield RULE.finding(found.severity, found.message, fix=found.fix, location=saved.folder, evidence=evidence)


def _evidence(saved: Reloaded) -> dict[str, object]:
    lists = {name: getattr(saved, name) for name in _LOADING_EVIDENCE}
    lists |= {name: getattr(saved.comparison, name, ()) for name in _COMPARISON_EVIDENCE}
    return {name: list(tensors[:KEPT]) for name, tensors in lists.items() if tensors}


def _with_actual_step(fault: Diagnosis, saved: Reloaded) -> Diagnosis:
    if saved.holds_step is None:
        return fault
    step, compared = f"step {saved.holds_step:,}", saved.comparison
    message = f"The checkpoint has the weights of {step}, not those of the step in its name"
    if compared is not None and compared.changed:
        message += f": {len(compared.changed):,} of {compared.trained:,} trained tensors differ"
    fix = f"Use it only as the model of {step}, and do not resume from it. Look for code that overwrites checkpoints"
    return fault._replace(message=message, fix=fix)


def _with_shadowed_file(fault: Diagnosis, saved: Reloaded) -> Diagnosis:
    if saved.shadowed is None:
        return fault
    shadowed = _remarks.shadowed_file(*saved.shadowed)
    fix = f"{shadowed.fix}. If that does not help, {fault.fix[0].lower()}{fault.fix[1:]}"
    return fault._replace(message=f"{fault.message}. {shadowed.message}", fix=fix)
