"""The first save will raise an exception, or the checkpoints will not fit on the disk.

Why: nothing is validated until it is written, so the run crashes at its first checkpoint or after its last step, and
the trained weights are lost. The configs, the tokenizer and the Trainer state are therefore saved in a dry run before
the first step. It is an error if Trainer or a config's script is going to save. It is a warning if only your own call
of `save_model()` would fail, or if the failing code is custom. `check` may run on a different machine, so there the
folder and the disk space give notes.

The disk estimate is the weights (or the adapter) plus the state of torch's AdamW, times the number of checkpoints that
`save_total_limit` lets exist together. Quotas and Hub uploads are not checked.

Example:
    model.generation_config.temperature = 0.6  # while do_sample is False

Fix: correct the part that the finding names, here with `model.generation_config.do_sample = True`.

Quiet for: tied weights that the model declares; the base model's configs under an adapter, which are not saved; a
trainer or model whose custom saving code leaves the faulty part out, or writes it differently.

Reports: https://github.com/huggingface/transformers/issues/29665, https://github.com/haotian-liu/LLaVA/issues/1144
"""

from trainguard.checks.run.facts.saving import DiskRoom, SaveFailure
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", "note")

_FIXES = {
    "folder": "Set output_dir to a folder that this process can write to",
    "config": "Keep only JSON-serializable values in model.config",
    "generation config": "Correct model.generation_config, which is loaded from the model's generation_config.json. "
    "For sampling flags, set do_sample=True or unset them",
    "adapter config": "Keep only JSON-serializable values in the adapter's config",
    "weights": "Keep only dense, contiguous, unshared tensors in the state dict. A PreTrainedModel can instead "
    "declare shared tensors in _tied_weights_keys",
    "tokenizer": "Give the Trainer a processing_class whose save_pretrained works, with only JSON values as settings",
    "arguments": "Remove lambdas, local classes and open files from the training arguments, which are pickled",
    "scheduler": "Remove lambdas and local classes from the scheduler's attributes, or set save_only_model=True",
    "state": "Make each callback's state() return only JSON-serializable values. When resuming, add no stateful "
    "callback that the saved run did not have",
}


def judge(failure: SaveFailure, setup: Setup) -> Findings:
    will_save = failure.scheduled or failure.saved_at_end
    severity: Severity = "error" if will_save and failure.certain else "warning"
    when = "The first checkpoint will fail" if failure.scheduled else "Saving the trained model would fail"
    if failure.part == "folder" and not failure.live:
        severity, when = "note", "Saving would fail on this machine"
    part = "Trainer state" if failure.part == "state" else failure.part
    yield RULE.finding(
        severity,
        f"{when}, because the {part} cannot be written: {failure.error}",
        fix=_FIXES[failure.part],
        location=failure.location,
        evidence={"part": failure.part, "error": failure.error},
    )


def judge_room(room: DiskRoom, setup: Setup) -> Findings:
    if (needed := room.checkpoint * room.count) > room.free:
        yield RULE.finding(
            "warning" if room.live else "note",
            f"Not enough disk space: saving needs about {_size(needed)} ({room.count:,} x {_size(room.checkpoint)}), "
            f"but {_size(room.free)} are free under {room.folder}",
            fix="Set save_total_limit, save less often, or put output_dir on a larger disk",
            location="args.output_dir",
            evidence={"needed_bytes": needed, "free_bytes": room.free, "checkpoints": room.count},
        )


def _size(count: int) -> str:
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"
