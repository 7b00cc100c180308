"""The first save will raise, or the checkpoints will not fit on the disk.

Why: nothing is validated until it is written, so the run dies at its first checkpoint, or after its last step, and
takes its weights with it. This is an error if the Trainer or a config's script is going to save, and a warning if
only a final `save_model()` of yours would fail, or if the code that fails is your own. Preflight may run on another
machine, so there the folder and the disk are notes.

Example:
    model.generation_config.temperature = 0.6  # while do_sample is False

Fix: correct the part that the finding names, here with `model.generation_config.do_sample = True`.

Quiet for: tied weights that the model declares; the base model's configs under an adapter, which are not saved; a
trainer or model whose own saving code leaves the faulty part out, or writes it in another way.

Reports: https://github.com/huggingface/transformers/issues/29665, https://github.com/haotian-liu/LLaVA/issues/1144
"""

from trainguard.checks.run.facts.saving import DiskRoom, SaveFailure
from trainguard.core.findings import Severity
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", "note")

_FIXES = {
    "folder": "set output_dir to a folder that this process can write",
    "config": "keep only valid JSON values in model.config",
    "generation config": "correct model.generation_config, which is loaded from the model's generation_config.json: "
    "for sampling flags, set do_sample=True or unset them",
    "adapter config": "keep only JSON values in the adapter's config",
    "weights": "keep only dense tensors in the state dict, and each only once; a PreTrainedModel may instead "
    "declare shared ones in _tied_weights_keys",
    "tokenizer": "give the Trainer a processing_class whose save_pretrained works, with only JSON values as settings",
    "arguments": "keep lambdas, local classes and open handles out of the training arguments, which are pickled",
    "scheduler": "keep lambdas and local classes out of the scheduler's attributes, or set save_only_model=True",
    "state": "have each callback's state() return JSON values, and resume with the stateful callbacks that were saved",
}


def judge(failure: SaveFailure, setup: Setup) -> Findings:
    will_save = failure.scheduled or failure.saved_at_end
    severity: Severity = "error" if will_save and failure.certain else "warning"
    when = "the first checkpoint will fail" if failure.scheduled else "saving the trained model would fail"
    if failure.part == "folder" and not failure.live:
        severity, when = "note", "on this machine, saving would fail"
    yield RULE.finding(
        severity,
        f"{when}, because the {failure.part} cannot be written: {failure.error}",
        fix=_FIXES[failure.part],
        location=failure.location,
        evidence={"part": failure.part, "error": failure.error},
    )


def judge_room(room: DiskRoom, setup: Setup) -> Findings:
    if (needed := room.checkpoint * room.count) > room.free:
        yield RULE.finding(
            "warning" if room.live else "note",
            f"saving needs about {_size(needed)} ({room.count:,} x {_size(room.checkpoint)}), "
            f"and {_size(room.free)} are free under {room.folder}",
            fix="set save_total_limit, save less often, or put output_dir on a larger disk",
            location="args.output_dir",
            evidence={"needed_bytes": needed, "free_bytes": room.free, "checkpoints": room.count},
        )


def _size(count: int) -> str:
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"
