"""Settings cannot hold together, within the recipe or with its launch configs, its model or its data.

Why: each is valid alone. Together they stop the job on the cluster (an error), or one silently overrules the other
(a warning). What only an unchanged example script of Transformers would refuse is a note. A classifier that pools by
another `pad_token_id` than its batches have, or whose `problem_type` does not fit its labels, is found live too.

Example:
    dtype: float16
    fp16: true      # the gradient scaler refuses float16 gradients at the first step

Fix:
    dtype: float32
    fp16: true

Quiet for: limits of the checking machine (bf16, flash attention, no GPU); "auto" in a DeepSpeed config; float16 weights
under an adapter, DeepSpeed or FSDP, which keep float32 copies of what they train.

Reports: https://github.com/huggingface/transformers/issues/13402, https://github.com/zjunlp/DeepKE/issues/394
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from trainguard.checks.config.facts import EXCLUSIVE, ConfigValues, Conflict, Recipe
from trainguard.checks.labels.rules._tokens import is_past_first_rows
from trainguard.core.facts.supervision import Supervision
from trainguard.core.findings import Finding, Severity
from trainguard.core.rule import DONE, Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", "note", commands=("check",))

# accelerate refuses these beside a `deepspeed_config_file`.
_OWNED_BY_FILE = (
    "mixed_precision",
    "deepspeed_config.gradient_accumulation_steps",
    "deepspeed_config.gradient_clipping",
    "deepspeed_config.zero_stage",
    "deepspeed_config.offload_optimizer_device",
    "deepspeed_config.offload_param_device",
    "deepspeed_config.zero3_save_16bit_model",
)


def judge(recipe: Recipe, setup: Setup) -> Findings:
    by_place: dict[str | None, Finding] = {}  # A second finding at one place would be counted as a repeat.
    found = chain(_arguments(recipe.training), _weights(recipe), _launch(recipe), _sharding(recipe))
    for finding in sorted(found, key=lambda finding: finding.severity != "error"):
        if first := by_place.get(finding.location):
            finding = replace(first, message=f"{first.message}\n{finding.message}", fix=f"{first.fix}\n{finding.fix}")
        by_place[finding.location] = finding
    yield from by_place.values()


def judge_conflict(conflict: Conflict, setup: Setup) -> Findings:
    yield _finding(conflict)


def judge_batch(supervision: Supervision, setup: Setup) -> Findings:
    if is_past_first_rows(supervision):
        yield DONE
        return
    if setup.library_pass and supervision.batch.number == 1:
        yield from _problem_type(supervision, setup)
    model, ids, mask = setup.model, supervision.ids, supervision.mask
    if not (model.pools_by_pad and model.stock) or model.pad_id is None or ids is None or mask is None:
        yield RULE.not_applicable("it is judged before training, by `trainguard check`")
    elif len(pads := ids[~mask[:, -1], -1]) and model.pad_id not in pads:
        yield RULE.warning(
            f"the model classifies by the last token that is not its config's pad_token_id, {model.pad_id}, but the "
            f"batches are padded with id {pads[0]}, so it reads padding",
            fix="set model.config.pad_token_id = tokenizer.pad_token_id",
            rows=supervision.rows(~mask[:, -1]),
            location="model.config.pad_token_id",
            evidence={"key": "pad_token_id"},
        )


def _problem_type(supervision: Supervision, setup: Setup) -> Findings:
    kind, classes, labels = setup.model.problem_type, setup.model.classes or 0, supervision.batch.columns.get("labels")
    if kind is None or labels is None or len(labels.shape) != 1:
        return
    if classes > 1 and (kind in ("multi_label_classification", "regression") or not (kind or labels.integer)):
        why = f"problem_type is {kind!r}" if kind else "the labels are floats, so problem_type becomes multi-label"
        message = f"{why}, which needs {classes} values a row, and each row has one label"
        fix = 'give integer labels, and pass problem_type="single_label_classification" to from_pretrained'
    elif classes == 1 and kind == "single_label_classification":
        message, fix = "num_labels is 1, and the cross-entropy over one class is always 0", "set num_labels=2"
    else:
        return
    yield RULE.warning(message, fix=fix, location="model.config.problem_type", evidence={"key": "problem_type"})


def _finding(conflict: Conflict) -> Finding:
    place, evidence = conflict.where, {"key": conflict.key}
    return RULE.finding(conflict.severity, conflict.problem, fix=conflict.fix, location=place, evidence=evidence)


def _conflict(values: ConfigValues, key: str, message: str, fix: str, severity: Severity = "error") -> Finding:
    return RULE.finding(severity, message, fix=fix, location=values.where(key), evidence={"key": key})


def _stated(values: ConfigValues, key: str) -> str:
    return f"{key} is {values[key]} ({values.where(key) or 'the default'})"


def _arguments(given: ConfigValues) -> Iterator[Finding]:
    for first, second in (*EXCLUSIVE, ("load_in_8bit", "load_in_4bit")):
        if given[first] and given[second]:
            message = f"{first} and {second} ({given.where(second)}) cannot both be set"
            yield _conflict(given, first, message, "keep one of them")

    best, evaluating, saving = "load_best_model_at_end", given["eval_strategy"], given["save_strategy"]
    if given[best] and saving != "best" and saving != evaluating:
        both = f"{_stated(given, 'eval_strategy')} and {_stated(given, 'save_strategy')}"
        yield _conflict(given, best, f"{best} needs equal strategies, but {both}", "set both to steps, or to epoch")
    elif given[best] and saving == "steps":
        interval = "eval_steps" if given["eval_steps"] else "logging_steps"
        every, save = given[interval], given["save_steps"]
        scale = 1_000_000 if every and every < 1 else 1  # Shares of the run are compared as Trainer compares them.
        if every and save and ((every < 1) != (save < 1) or (save * scale) % (every * scale)):
            both = f"{_stated(given, 'save_steps')} and {_stated(given, interval)}"
            message = f"{best} needs an evaluation at every save, but {both}"
            yield _conflict(given, best, message, "make save_steps a multiple of eval_steps")

    key = "lr_scheduler_type"
    if given[key] in ("reduce_lr_on_plateau", "greedy") and evaluating == "no":
        message = f"the {given[key]} schedule follows a metric, but {_stated(given, 'eval_strategy')}"
        yield _conflict(given, key, message, "set eval_strategy to steps or epoch")
    options = given["lr_scheduler_kwargs"] or {}
    if given[key] == "cosine_with_min_lr" and isinstance(options, dict):
        floors = [name for name in ("min_lr", "min_lr_rate") if options.get(name) is not None]
        if len(floors) != 1:
            message = "the cosine_with_min_lr schedule needs exactly one of min_lr and min_lr_rate"
            yield _conflict(given, key, message, "write lr_scheduler_kwargs: {min_lr_rate: 0.1}")

    for key in ("dataloader_prefetch_factor", "dataloader_persistent_workers"):
        if given[key] and given["dataloader_num_workers"] == 0:
            message = f"{key} needs workers, but {_stated(given, 'dataloader_num_workers')}"
            yield _conflict(given, key, message, "set dataloader_num_workers to 1 or more")

    key = "dataset_streaming" if "dataset_streaming" in given.values and not given["datasets"] else "streaming"
    if given[key] and (given["max_steps"] or 0) <= 0:
        yield _conflict(given, key, "a stream has no length, so the schedule needs max_steps", "set max_steps")


def _weights(recipe: Recipe) -> Iterator[Finding]:
    given, launch = recipe.training, recipe.launch
    quantised = [key for key in ("load_in_4bit", "load_in_8bit") if given[key]]
    if given["use_peft"] is False:
        # Not errors: the model's folder may hold an adapter already.
        if lora := [key for key in given.places if key.startswith("lora_") and given[key]]:
            message = f"use_peft is off, so no adapter is made from {', '.join(lora)}"
            yield _conflict(given, lora[0], message, "set use_peft: true", "warning")
        elif quantised:
            message = "quantised weights cannot be trained, and use_peft is off"
            yield _conflict(given, quantised[0], message, "set use_peft: true", "warning")

    key = "dtype" if given["dtype"] else "torch_dtype"
    scaled = given["fp16"] or (launch["mixed_precision"] == "fp16" and not given["bf16"])
    sharded = given["deepspeed"] or given["fsdp"] or launch["distributed_type"] in ("DEEPSPEED", "FSDP")
    if scaled and given[key] == "float16" and not (given["use_peft"] or quantised or sharded or given["use_cpu"]):
        place = given.where("fp16") if given["fp16"] else launch.where("mixed_precision")
        message = f"the trained weights are float16, and the gradient scaler of fp16 ({place}) refuses their gradients"
        yield _conflict(given, key, message, f"set {key}: float32, or train in bf16")


def _launch(recipe: Recipe) -> Iterator[Finding]:
    given, launch = recipe.training, recipe.launch
    kind, precision = launch["distributed_type"], launch["mixed_precision"]
    for key, strategy in (("deepspeed", "FSDP"), ("fsdp", "DEEPSPEED")):
        if given[key] and kind == strategy:
            message = f"the recipe sets {key} ({given.where(key)}), but the launch is {strategy}"
            yield _conflict(launch, "distributed_type", message, "shard with DeepSpeed or with FSDP, not both")

    other = {"fp16": "bf16", "bf16": "fp16"}.get(precision)
    if other and given[other]:
        message = f"the launch asks for {precision}, but in the recipe {_stated(given, other)}"
        yield _conflict(launch, "mixed_precision", message, "name the same precision in both", "warning")

    processes, machines = launch["num_processes"] or 1, launch["num_machines"] or 1
    if kind == "NO" and processes > 1 and recipe.processes == 1:
        message = f"num_processes is {processes}, but with distributed_type NO only one process starts"
        yield _conflict(launch, "num_processes", message, "set distributed_type: MULTI_GPU", "warning")
    elif launch["num_processes"] and processes % machines:
        message = f"{processes} processes cannot be shared equally by {machines} machines"
        yield _conflict(launch, "num_processes", message, "give the total over all machines", "warning")

    if kind != "DEEPSPEED":
        return
    if launch["deepspeed_config.deepspeed_config_file"]:
        for key in _OWNED_BY_FILE:
            if launch[key] is not None:
                message = f"accelerate refuses {key} beside deepspeed_config_file"
                yield _conflict(launch, key, message, "set it in the DeepSpeed file only")
    elif not given["deepspeed"]:
        for name, key in (("gradient_accumulation_steps",) * 2, ("gradient_clipping", "max_grad_norm")):
            value = launch[f"deepspeed_config.{name}"]
            if isinstance(value, int | float) and value != given[key]:
                message = f"the launch sets {name} to {value}, but in the recipe {_stated(given, key)}"
                yield _conflict(launch, f"deepspeed_config.{name}", message, "write auto here", "warning")


def _sharding(recipe: Recipe) -> Iterator[Finding]:
    """Trainer makes these tests only once it has started DeepSpeed or FSDP, so they cannot be asked of it."""
    given, launch, sharding = recipe.training, recipe.launch, recipe.sharding
    yield from map(_finding, sharding.refusals)

    key = "save_only_model"
    if given[key] and sharding.kind and given["load_best_model_at_end"]:
        message = f"{sharding.kind} needs whole checkpoints for load_best_model_at_end, so Trainer refuses {key}"
        yield _conflict(given, key, message, f"remove {key} or load_best_model_at_end")
    if given[key] and sharding.saves_shards:
        message = f"Trainer refuses {key} where FSDP saves a SHARDED_STATE_DICT"
        yield _conflict(given, key, message, f"remove {key}, or set FSDP's state dict type to FULL_STATE_DICT")

    key = "auto_find_batch_size"
    if given[key] and sharding.zero_stage == 3:
        yield _conflict(given, key, f"Trainer refuses {key} under ZeRO stage 3", "remove it, or use stage 2 or FSDP")

    if given["fsdp"] and launch["distributed_type"] == "NO" and recipe.processes == 1:
        message = f"fsdp ({given.where('fsdp')}) needs a distributed launch, and distributed_type is NO"
        yield _conflict(launch, "distributed_type", message, "set distributed_type: MULTI_GPU, or remove fsdp")

    ours = "gradient_checkpointing" if given["activation_checkpointing"] is None else "activation_checkpointing"
    if sharding.kind == "FSDP" and given[ours]:
        message = f"FSDP checkpoints activations, and Trainer refuses to do so too, but {_stated(given, ours)}"
        fix = f"set {ours}: false in the recipe"
        if sharding.checkpoints_activations:
            yield _conflict(given, "fsdp_config", message, fix)
        elif launch[key := "fsdp_config.fsdp_activation_checkpointing"] is True:
            yield _conflict(launch, key, message, fix)
