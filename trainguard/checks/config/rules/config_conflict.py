"""Settings conflict with each other, with the launch config, or with the model or the data.

Why: each setting is valid alone. Together they stop the job on the cluster (an error), or one silently overrides the
other (a warning). A config that only an unmodified Transformers example script would reject is a note.

Errors include `fp16` with `bf16` or with float16 weights, `load_best_model_at_end` without an evaluation at every save,
`do_eval` without a validation split, and whatever Trainer, TRL or PEFT rejects. With DeepSpeed: a value that is neither
"auto" nor Trainer's value, no `zero_optimization`, and `auto_find_batch_size` at stage 3. With FSDP: an unknown option,
activation checkpointing by both FSDP and Trainer, `save_only_model` with sharded state dicts, a class to wrap that the
model lacks, and a launch that is not distributed. With either: `save_only_model` with `load_best_model_at_end`.
DeepSpeed's `total_num_steps` is compared only if `max_steps` or a launch config fixes the number of steps. What the
DeepSpeed engine itself rejects is not checked.

Two conflicts are also found during training, in the first batches: a classifier whose `pad_token_id` is not the id
that the batches are padded with, and a `problem_type` that does not fit the labels.

Example:
    dtype: float16
    fp16: true      # the gradient scaler rejects float16 gradients at the first step

Fix:
    dtype: float32
    fp16: true

Quiet for: limits of the machine that runs the check (bf16, flash attention, no GPU); "auto" in a DeepSpeed config;
float16 weights with an adapter, DeepSpeed or FSDP, which keep float32 copies of the trainable weights.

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

RULE = Rule(__name__, __doc__, "error", "warning", "note", commands=("check",), otherwise="no config file was checked")

# accelerate rejects these together with a `deepspeed_config_file`.
_SET_IN_DEEPSPEED_FILE = (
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
            fix = "\n".join(filter(None, [first.fix, finding.fix]))
            finding = replace(first, message=f"{first.message}\n{finding.message}", fix=fix)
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
        yield RULE.not_applicable("no config file was checked")
    elif len(pads := ids[~mask[:, -1], -1]) and model.pad_id not in pads:
        yield RULE.warning(
            f"The classifier reads a padding token instead of the last real token: the model config's pad_token_id is "
            f"{model.pad_id}, but the batches are padded with id {pads[0]}",
            fix="Set model.config.pad_token_id = tokenizer.pad_token_id",
            rows=supervision.rows(~mask[:, -1]),
            location="model.config.pad_token_id",
            evidence={"key": "pad_token_id"},
        )


def _problem_type(supervision: Supervision, setup: Setup) -> Findings:
    kind, classes, labels = setup.model.problem_type, setup.model.classes or 0, supervision.batch.columns.get("labels")
    if kind is None or labels is None or len(labels.shape) != 1:
        return
    if classes > 1 and (kind in ("multi_label_classification", "regression") or not (kind or labels.integer)):
        why = f"it is {kind!r}" if kind else "float labels make it multi-label"
        message = (
            f"problem_type does not fit the labels: {why}, which needs {classes} values per row, but each row has one"
        )
        fix = 'Use integer labels, and pass problem_type="single_label_classification" to from_pretrained'
    elif classes == 1 and kind == "single_label_classification":
        message = "The loss is always 0: num_labels is 1, so the cross-entropy has only one class to choose from"
        fix = "Set num_labels=2"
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
            message = f"{first} and {second} cannot both be set ({second} is at {given.where(second)})"
            yield _conflict(given, first, message, f"Remove either {first} or {second}")

    best, evaluating, saving = "load_best_model_at_end", given["eval_strategy"], given["save_strategy"]
    if given[best] and saving != "best" and saving != evaluating:
        both = f"{_stated(given, 'eval_strategy')} and {_stated(given, 'save_strategy')}"
        message = f"{best} needs the same strategy for evaluating and saving, but {both}"
        yield _conflict(given, best, message, "Set eval_strategy and save_strategy both to steps, or both to epoch")
    elif given[best] and saving == "steps":
        interval = "eval_steps" if given["eval_steps"] else "logging_steps"
        every, save = given[interval], given["save_steps"]
        scale = 1_000_000 if every and every < 1 else 1  # Trainer compares ratios at this scale.
        if every and save and ((every < 1) != (save < 1) or (save * scale) % (every * scale)):
            both = f"{_stated(given, 'save_steps')} and {_stated(given, interval)}"
            message = f"{best} needs an evaluation at every save, but {both}"
            yield _conflict(given, best, message, "Make save_steps a multiple of eval_steps")

    key = "lr_scheduler_type"
    if given[key] in ("reduce_lr_on_plateau", "greedy") and evaluating == "no":
        message = f"The {given[key]} scheduler needs an evaluation metric, but {_stated(given, 'eval_strategy')}"
        yield _conflict(given, key, message, "Set eval_strategy to steps or epoch")
    options = given["lr_scheduler_kwargs"] or {}
    if given[key] == "cosine_with_min_lr" and isinstance(options, dict):
        floors = [name for name in ("min_lr", "min_lr_rate") if options.get(name) is not None]
        if len(floors) != 1:
            message = "The cosine_with_min_lr scheduler needs exactly one of min_lr and min_lr_rate"
            yield _conflict(given, key, message, "Set lr_scheduler_kwargs: {min_lr_rate: 0.1}")

    for key in ("dataloader_prefetch_factor", "dataloader_persistent_workers"):
        if given[key] and given["dataloader_num_workers"] == 0:
            message = f"{key} needs dataloader workers, but {_stated(given, 'dataloader_num_workers')}"
            yield _conflict(given, key, message, "Set dataloader_num_workers to 1 or more")

    key = "dataset_streaming" if "dataset_streaming" in given.values and not given["datasets"] else "streaming"
    if given[key] and (given["max_steps"] or 0) <= 0:
        message = "max_steps is missing: a streaming dataset has no length, so the number of steps is unknown"
        yield _conflict(given, key, message, "Set max_steps")


def _weights(recipe: Recipe) -> Iterator[Finding]:
    given, launch = recipe.training, recipe.launch
    quantized = [key for key in ("load_in_4bit", "load_in_8bit") if given[key]]
    if given["use_peft"] is False:
        # Not errors: the model's folder may hold an adapter already.
        if lora := [key for key in given.places if key.startswith("lora_") and given[key]]:
            message = f"The LoRA settings are ignored, because use_peft is false: {', '.join(lora)}"
            yield _conflict(given, lora[0], message, "Set use_peft: true", "warning")
        elif quantized:
            message = (
                f"Quantized weights cannot be trained without an adapter: {quantized[0]} is set, but use_peft is false"
            )
            yield _conflict(given, quantized[0], message, "Set use_peft: true", "warning")

    key = "dtype" if given["dtype"] else "torch_dtype"
    scaled = given["fp16"] or (launch["mixed_precision"] == "fp16" and not given["bf16"])
    sharded = given["deepspeed"] or given["fsdp"] or launch["distributed_type"] in ("DEEPSPEED", "FSDP")
    if scaled and given[key] == "float16" and not (given["use_peft"] or quantized or sharded or given["use_cpu"]):
        place = given.where("fp16") if given["fp16"] else launch.where("mixed_precision")
        message = f"fp16 training ({place}) cannot update float16 weights: the gradient scaler rejects their gradients"
        yield _conflict(given, key, message, f"Set {key}: float32, or train in bf16")


def _launch(recipe: Recipe) -> Iterator[Finding]:
    given, launch = recipe.training, recipe.launch
    kind, precision = launch["distributed_type"], launch["mixed_precision"]
    for key, strategy in (("deepspeed", "FSDP"), ("fsdp", "DEEPSPEED")):
        if given[key] and kind == strategy:
            message = (
                f"DeepSpeed and FSDP cannot be combined: the training config sets {key} ({given.where(key)}), but "
                f"distributed_type is {strategy}"
            )
            yield _conflict(launch, "distributed_type", message, f"Remove {key}, or change distributed_type")

    other = {"fp16": "bf16", "bf16": "fp16"}.get(precision)
    if other and given[other]:
        message = (
            f"Conflicting precisions: the launch config's mixed_precision is {precision}, but {_stated(given, other)}"
        )
        yield _conflict(
            launch, "mixed_precision", message, f"Set mixed_precision: {other}, or remove {other}", "warning"
        )

    processes, machines = launch["num_processes"] or 1, launch["num_machines"] or 1
    if kind == "NO" and processes > 1 and recipe.processes == 1:
        message = f"Only one process will start: num_processes is {processes}, but distributed_type is NO"
        yield _conflict(launch, "num_processes", message, "Set distributed_type: MULTI_GPU", "warning")
    elif launch["num_processes"] and processes % machines:
        message = f"num_processes is not divisible by num_machines: {processes} processes on {machines} machines"
        yield _conflict(launch, "num_processes", message, "Set num_processes to the total over all machines", "warning")

    if kind != "DEEPSPEED":
        return
    if launch["deepspeed_config.deepspeed_config_file"]:
        for key in _SET_IN_DEEPSPEED_FILE:
            if launch[key] is not None:
                message = f"{key} cannot be set together with deepspeed_config_file: accelerate rejects the combination"
                yield _conflict(launch, key, message, f"Remove {key} here, and set it in the DeepSpeed file")
    elif not given["deepspeed"]:
        for name, key in (("gradient_accumulation_steps",) * 2, ("gradient_clipping", "max_grad_norm")):
            value = launch[f"deepspeed_config.{name}"]
            if isinstance(value, int | float) and value != given[key]:
                message = f"Conflicting values: the launch config's {name} is {value}, but {_stated(given, key)}"
                yield _conflict(launch, f"deepspeed_config.{name}", message, f"Set {name}: auto", "warning")


def _sharding(recipe: Recipe) -> Iterator[Finding]:
    """Trainer validates these only after it has started DeepSpeed or FSDP, so its validation is repeated here."""
    given, launch, sharding = recipe.training, recipe.launch, recipe.sharding
    yield from map(_finding, sharding.refusals)

    key = "save_only_model"
    if given[key] and sharding.kind and given["load_best_model_at_end"]:
        message = (
            f"{key} cannot be combined with load_best_model_at_end: {sharding.kind} needs full checkpoints for that"
        )
        yield _conflict(given, key, message, f"Remove {key} or load_best_model_at_end")
    if given[key] and sharding.saves_shards:
        message = f"{key} cannot be combined with FSDP's SHARDED_STATE_DICT"
        yield _conflict(given, key, message, f"Remove {key}, or set FSDP's state dict type to FULL_STATE_DICT")

    key = "auto_find_batch_size"
    if given[key] and sharding.zero_stage == 3:
        message = f"{key} cannot be combined with DeepSpeed ZeRO stage 3"
        yield _conflict(given, key, message, f"Remove {key}, or use ZeRO stage 2 or FSDP")

    if given["fsdp"] and launch["distributed_type"] == "NO" and recipe.processes == 1:
        message = f"fsdp ({given.where('fsdp')}) needs a distributed launch, but distributed_type is NO"
        yield _conflict(launch, "distributed_type", message, "Set distributed_type: MULTI_GPU, or remove fsdp")

    trainer_key = "gradient_checkpointing" if given["activation_checkpointing"] is None else "activation_checkpointing"
    if sharding.kind == "FSDP" and given[trainer_key]:
        message = (
            "FSDP and Trainer cannot both checkpoint activations: the FSDP config turns on activation checkpointing, "
            f"and {_stated(given, trainer_key)}"
        )
        fix = f"Set {trainer_key}: false in the training config"
        if sharding.checkpoints_activations:
            yield _conflict(given, "fsdp_config", message, fix)
        elif launch[key := "fsdp_config.fsdp_activation_checkpointing"] is True:
            yield _conflict(launch, key, message, fix)
