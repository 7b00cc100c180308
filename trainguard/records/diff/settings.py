"""Compares the library versions, the arguments, and what the optimizers really used."""

import os
from math import isclose
from typing import Any

from trainguard.core.differences import Difference
from trainguard.records.diff.values import Found, changed_values, flattened, same
from trainguard.records.record import Record
from trainguard.records.sections import RunInfo

LIBRARIES = ("transformers", "trl", "peft", "tokenizers", "accelerate", "datasets", "torch")
SEEDS = ("seed", "data_seed")
_LENGTH_OF_RUN = (
    "max_steps",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "world size",
    "train rows",
)
_NAMES_AND_PLACES = (
    *("output_dir", "overwrite_output_dir", "logging_dir", "cache_dir", "run_name", "project"),
    *("hub_", "push_to_hub", "trackio_", "local_rank", "vllm_server_", "_"),
)
_WITHOUT_EFFECT = (
    *("logging_", "log_", "report_to", "disable_tqdm", "skip_memory_metrics", "include_num_input_tokens_seen"),
    *("save_", "do_", "eval_s", "eval_delay", "eval_on_start", "eval_accumulation_steps", "per_device_eval_"),
    *("dataloader_pin_memory", "dataset_num_proc", "ddp_timeout", "torch_empty_cache_steps", "resume_from_checkpoint"),
)
_UNSET: tuple[Any, ...] = (None, False, "", "no", "none", [], {})
"""Libraries change how they spell that a feature is off."""


def is_minor(difference: Difference) -> bool:
    """Whether it leaves the updates as they are."""
    if difference.section == "versions":
        return difference.name == "trainguard"
    return difference.section == "settings" and difference.name.startswith(_WITHOUT_EFFECT)


def compare_versions(a: Record, b: Record, found: Found) -> None:
    if a.run is None or b.run is None:
        return
    changed = changed_values(a.run.versions, b.run.versions)
    for name, old, new in sorted(changed, key=lambda each: (*LIBRARIES, each[0]).index(each[0])):
        found.add("versions", name, old, new)
    if a.run.git_commit and b.run.git_commit:
        found.add("versions", "git commit", a.run.git_commit, b.run.git_commit)


def compare_arguments(a: Record, b: Record, found: Found) -> None:
    if a.run is None or b.run is None or not all(run.arguments or run.optimizer for run in (a.run, b.run)):
        return
    one, other, upgrade = a.run, b.run, found.cause(*LIBRARIES)
    found.add("settings", "trainer", *(run.code.get("trainer") or "a custom loop" for run in (one, other)))
    old, new = flattened(one.arguments), flattened(other.arguments)
    for name in old | new:
        before, now, top = old.get(name), new.get(name), name.partition(".")[0]
        is_shared = name in old and name in new
        if same(before, now) or name.startswith(_NAMES_AND_PLACES) or _is_same_place(before, now, one, other):
            continue
        if (upgrade or not is_shared) and before in _UNSET and now in _UNSET:
            continue
        holders = [run for run in (one, other) if top in run.arguments]
        is_default = all(top in run.defaults for run in holders)
        if len(holders) == 1:
            if not (is_default or found.cause("trainer")):
                found.add("settings", name, before, now, "only one run has this argument", after=upgrade)
        elif name == "do_eval" and _follows_strategy(old, new):
            found.add("settings", name, before, now, after="eval_strategy")
        elif is_default:
            found.add("settings", name, before, now, "the default has changed", after=upgrade or found.cause("trainer"))
        else:
            found.add("settings", name, before, now, _unused(name, one, other), after=None if is_shared else upgrade)
    found.add("settings", "world size", one.world_size, other.world_size)
    if one.device and other.device:
        found.add("settings", "device", one.device, other.device, after=found.cause("use_cpu"))
    for name, before, now in changed_values(one.code, other.code):
        if name != "trainer" and not _is_same_place(before, now, one, other):
            after = found.cause("trainer", name.partition(".")[0], name.rpartition(".")[2]) or upgrade
            found.add("settings", name, before, now, after=after or _source_of_callbacks(name, found))


def compare_optimizers(a: Record, b: Record, found: Found) -> None:
    """An optimizer or a scheduler that the script builds need not follow the arguments."""
    if a.run is None or b.run is None:
        return
    old, new = a.run.optimizer, b.run.optimizer
    for name in sorted(old | new, key=lambda name: name not in ("optimizer", "scheduler")) if old and new else ():
        if not found.cause(name):
            note = "as the optimizer has it" * (name in a.run.arguments)
            after = found.cause("trainer", *_optimizer_causes(name, is_shared=name in old and name in new))
            found.add("settings", name, old.get(name), new.get(name), note, after=after)
    if a.history is None or b.history is None or found.cause(*_LENGTH_OF_RUN):
        return
    if not any(each.section == "settings" and not is_minor(each) for each in found):
        rates = dict(b.history.rates)
        for step, rate in a.history.rates:
            if step in rates and not isclose(rate, rates[step], rel_tol=1e-4, abs_tol=1e-12):
                after = found.cause(*LIBRARIES)
                found.add("settings", "learning rate schedule", rate, rates[step], f"at step {step:,}", after=after)
                break


def _follows_strategy(*arguments: dict[str, Any]) -> bool:
    """`TrainingArguments` turns `do_eval` on for any `eval_strategy`."""
    return all(bool(each.get("do_eval")) == (each.get("eval_strategy") not in _UNSET) for each in arguments)


def _optimizer_causes(name: str, *, is_shared: bool) -> tuple[str, ...]:
    if name.startswith("scheduler."):
        return "scheduler", *(_LENGTH_OF_RUN if name.endswith(("steps", "_max", "_iters")) else ())
    if name == "optimizer.learning_rates":
        return "learning_rate", "trained parameters"
    return ("optim", "optimizer") if name == "optimizer" or not is_shared else ()


def _unused(name: str, one: RunInfo, other: RunInfo) -> str:
    used = one.optimizer.get(name)
    is_unused = isinstance(used, float) and used == other.optimizer.get(name)
    return f"without effect: both optimizers have {used:g}" if is_unused else ""


def _source_of_callbacks(name: str, found: Found) -> str | None:
    return found.cause("report_to", "disable_tqdm") if name == "callbacks" else None


def _is_same_place(before: Any, now: Any, one: RunInfo, other: RunInfo) -> bool:
    """Whether two paths are the same as seen from each run's output folder, as they are in a moved project."""
    if not (isinstance(before, str) and isinstance(now, str) and one.output_dir and other.output_dir):
        return False
    if not (os.path.isabs(before) and os.path.isabs(now)):  # noqa: PTH117
        return False
    try:
        return os.path.relpath(before, one.output_dir) == os.path.relpath(now, other.output_dir)
    except (OSError, ValueError):  # They are on different drives.
        return False
