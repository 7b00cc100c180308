"""Each message and each threshold of the config rules, on hand-built facts."""

from dataclasses import replace

import numpy as np
import pytest

from tests.checks.judging import assert_quiet, found, judge
from trainguard.checks.config.facts import ConfigValues, Conflict, KeyProblem, Recipe, Sharding, WrongValue
from trainguard.core.facts.batch import Batch, Column
from trainguard.core.facts.setup import Hyperparameters, ModelFacts, Setup
from trainguard.core.facts.supervision import Supervision

KEY, INVALID = "unknown-config-key", "config-value-invalid"
CONFLICT, IMPLAUSIBLE = "config-conflict", "config-value-implausible"
DEFAULTS = {
    "eval_strategy": "no",
    "save_strategy": "steps",
    "logging_steps": 500,
    "save_steps": 500,
    "dataloader_num_workers": 0,
    "max_steps": -1,
    "max_grad_norm": 1.0,
    "gradient_accumulation_steps": 1,
    "use_peft": False,
}


def in_file(name, values, defaults=()):
    return ConfigValues(dict(defaults) | values, {key: f"{name}:{line}" for line, key in enumerate(values, 1)})


def recipe(launch=(), *, processes=None, sharding=None, **training):
    files = in_file("sft.yaml", training, DEFAULTS), in_file("launch.yaml", dict(launch))
    return Recipe(*files, processes=processes, sharding=sharding or Sharding())


@pytest.mark.parametrize(
    ("key", "kind", "other", "severity", "message"),
    [
        ("lora_rank", "misspelt", "lora_r", "error", "Unknown key 'lora_rank'. Did you mean 'lora_r'?"),
        ("max_seq_length", "renamed", "max_length", "error", "Outdated key 'max_seq_length': `trl sft` now calls it"),
        ("seed", "repeated", "sft.yaml:9", "error", "Duplicate key 'seed': it is set again at sft.yaml:9"),
        ("num_gpus", "refused", "", "error", "Unknown key 'num_gpus': `trl sft` rejects it"),
        ("logging_dir", "removed", "", "warning", "Outdated key 'logging_dir': `trl sft` no longer reads it"),
        ("notes", "unknown", "", "warning", "Unknown key 'notes': `trl sft` does not read it"),
        ("max_tokens", "unknown", "max_steps", "warning", "does not read it. The closest known key is 'max_steps'"),
        ("system_prompt", "own", "", "note", "is assumed to belong to your custom script"),
        ("warmup_ratio", "deprecated", "", "note", "Deprecated key 'warmup_ratio'"),
    ],
)
def test_a_key_that_is_not_read(key, kind, other, severity, message):
    finding = found(KEY, KeyProblem(key, "sft.yaml:3", kind, "`trl sft`", other))
    assert message in finding.message
    assert (finding.severity, finding.location) == (severity, "sft.yaml:3")
    assert finding.evidence.get("replacement") == (other if kind in ("misspelt", "renamed") else None)


def test_the_fix_of_a_renamed_key_has_its_advice():
    fact = KeyProblem("adafactor", "sft.yaml:3", "renamed", "`trl sft`", "optim", "and set its value to adafactor")
    assert found(KEY, fact).fix == "Rename it to optim (and set its value to adafactor)"


def test_an_invalid_value():
    problem, fix = "lr_scheduler_type must be one of linear, cosine, not 'cosin'", "Set lr_scheduler_type: cosine"
    finding = found(INVALID, WrongValue("lr_scheduler_type", "sft.yaml:3", problem, fix))
    assert (finding.severity, finding.message, finding.fix) == ("error", problem, fix)


@pytest.mark.parametrize("rule", [KEY, INVALID, CONFLICT])
def test_without_a_config_the_rule_is_not_applicable(rule):
    assert [entry.reason for entry in judge(rule).not_applicable] == ["no config file was checked"]


BEST = {"load_best_model_at_end": True, "eval_strategy": "steps"}
GPUS, DEEPSPEED, FSDP = ({"distributed_type": kind} for kind in ("MULTI_GPU", "DEEPSPEED", "FSDP"))
ALONE = {"distributed_type": "NO"}
MIN_LR = {"lr_scheduler_type": "cosine_with_min_lr"}
ZERO_FILE = DEEPSPEED | {"deepspeed_config.deepspeed_config_file": "zero2.json"}


@pytest.mark.parametrize(
    ("fact", "severity", "conclusion"),
    [
        (recipe(fp16=True, bf16=True), "error", "fp16 and bf16 cannot both be set"),
        (recipe(load_best_model_at_end=True), "error", "load_best_model_at_end needs the same strategy"),
        (recipe(**BEST, eval_steps=300), "error", "load_best_model_at_end needs an evaluation at every save"),
        (recipe(**BEST, eval_steps=0.1), "error", "load_best_model_at_end needs an evaluation at every save"),
        (recipe(lr_scheduler_type="greedy"), "error", "The greedy scheduler needs an evaluation metric"),
        (recipe(**MIN_LR), "error", "The cosine_with_min_lr scheduler needs exactly one"),
        (recipe(dataloader_prefetch_factor=2), "error", "dataloader_prefetch_factor needs dataloader workers"),
        (recipe(streaming=True), "error", "max_steps is missing"),
        (recipe(lora_r=16, lora_alpha=32), "warning", "The LoRA settings are ignored"),
        (recipe(load_in_4bit=True), "warning", "Quantized weights cannot be trained"),
        (recipe(dtype="float16", fp16=True), "error", "fp16 training (sft.yaml:2) cannot update float16 weights"),
        (recipe(FSDP, deepspeed="zero2.json"), "error", "DeepSpeed and FSDP cannot be combined"),
        (recipe(GPUS | {"mixed_precision": "fp16"}, bf16=True), "warning", "Conflicting precisions"),
        (recipe(ALONE | {"num_processes": 4}, processes=1), "warning", "Only one process will start"),
        (recipe(GPUS | {"num_processes": 8, "num_machines": 3}), "warning", "num_processes is not divisible"),
        (recipe(ZERO_FILE | {"mixed_precision": "bf16"}), "error", "mixed_precision cannot be set together with"),
        (recipe(DEEPSPEED | {"deepspeed_config.gradient_clipping": 0.5}), "warning", "Conflicting values"),
        (
            recipe(**BEST, save_only_model=True, sharding=Sharding("DeepSpeed")),
            "error",
            "save_only_model cannot be combined with load_best_model_at_end",
        ),
        (
            recipe(save_only_model=True, sharding=Sharding("FSDP", saves_shards=True)),
            "error",
            "save_only_model cannot be combined with FSDP's SHARDED_STATE_DICT",
        ),
        (
            recipe(auto_find_batch_size=True, sharding=Sharding("DeepSpeed", zero_stage=3)),
            "error",
            "auto_find_batch_size cannot be combined with DeepSpeed ZeRO stage 3",
        ),
        (recipe(ALONE, fsdp="full_shard", processes=1), "error", "fsdp (sft.yaml:1) needs a distributed launch"),
        (
            recipe(
                FSDP | {"fsdp_config.fsdp_activation_checkpointing": True},
                gradient_checkpointing=True,
                sharding=Sharding("FSDP"),
            ),
            "error",
            "FSDP and Trainer cannot both checkpoint activations",
        ),
        (
            Conflict(
                "do_eval", "sft.yaml:4", "Missing split 'validation': the dataset has only train", "Set validation_file"
            ),
            "error",
            "Missing split 'validation'",
        ),
    ],
)
def test_conflicting_settings(fact, severity, conclusion):
    finding = found(CONFLICT, fact)
    assert finding.message.startswith(conclusion) and finding.severity == severity
    assert finding.location is not None


@pytest.mark.parametrize(
    "fact",
    [
        recipe(bf16=True),
        recipe(**BEST, eval_steps=250),
        recipe(**BEST, eval_steps=0.1, save_steps=0.3),
        recipe(**MIN_LR, lr_scheduler_kwargs={"min_lr": 0}),
        recipe(streaming=True, max_steps=1),
        recipe(dtype="float16", fp16=True, use_peft=True, lora_r=16),
        recipe(GPUS | {"num_processes": 8, "num_machines": 2}),
        recipe(DEEPSPEED | {"deepspeed_config.gradient_clipping": "auto"}),
        recipe(auto_find_batch_size=True, sharding=Sharding("DeepSpeed", zero_stage=2)),
    ],
)
def test_compatible_settings(fact):
    assert_quiet(CONFLICT, fact)


def test_two_conflicts_on_one_line_are_one_finding():
    sharding = Sharding("FSDP", saves_shards=True)
    finding = found(CONFLICT, recipe(**BEST, save_only_model=True, sharding=sharding))
    assert len(finding.message.splitlines()) == len(finding.fix.splitlines()) == 2


def classified(*, integer_labels=True):
    """Two rows, of which the second is padded with id 0."""
    ids = np.array([[5, 6, 7], [8, 9, 0]])
    columns = {"input_ids": Column((2, 3), True, "ids"), "labels": Column((2,), integer_labels, "labels")}
    return Supervision(Batch(columns, {"input_ids": ids}, rows=(0, 1), number=1), ids, ids != 0, "rows")


def classifier(**changes):
    return Setup(replace(ModelFacts(stock=True, library=True, pools_by_pad=True, pad_id=0, classes=3), **changes))


@pytest.mark.parametrize(
    ("setup", "integer_labels", "conclusion"),
    [
        (classifier(pad_id=2), True, "The classifier reads a padding token"),
        (classifier(problem_type="regression"), True, "problem_type does not fit the labels: it is 'regression'"),
        (classifier(problem_type=""), False, "problem_type does not fit the labels: float labels"),
        (classifier(problem_type="single_label_classification", classes=1), True, "The loss is always 0"),
    ],
)
def test_a_classifier_that_conflicts_with_its_batches(setup, integer_labels, conclusion):
    assert found(CONFLICT, classified(integer_labels=integer_labels), setup=setup).message.startswith(conclusion)


def test_a_classifier_that_fits_its_batches():
    assert_quiet(CONFLICT, classified(), setup=classifier(problem_type="single_label_classification", classes=2))


def trained_with(**changes):
    usual = Hyperparameters(rate=2e-5, adam=True, epsilon=1e-8, steps=1000, warmup=100)
    return Setup(hyperparameters=replace(usual, **changes))


@pytest.mark.parametrize(
    ("implausible", "plausible", "conclusion"),
    [
        ({"rate": 0.5}, {"rate": 0.49}, "The learning rate is far too high"),
        ({"rate": 2e4}, {"rate": 1.0, "adam": False}, "The learning rate is far too high"),
        ({"rate": 1e-3, "decay": 100}, {"rate": 1e-3, "decay": 99}, "weight_decay is far too high"),
        ({"epsilon": 1}, {"epsilon": 0.9}, "adam_epsilon is far too high"),
        ({"half": ("model.embed_tokens.weight", "lm_head.weight")}, {}, "Adam will divide by zero"),
        ({"preference_beta": 0}, {"preference_beta": 0.01}, "The model cannot learn"),
        ({"lora_alpha": 0}, {"lora_alpha": 1}, "The LoRA adapter has no effect"),
        ({"smoothing": 0.9}, {"smoothing": 0.89}, "Label smoothing is far too high"),
        (
            {"dropout": (0.9, "classifier.dropout")},
            {"dropout": (0.89, "classifier.dropout")},
            "Dropout is far too high",
        ),
        ({"warmup": 1000}, {"warmup": 999}, "The warmup lasts for the whole run"),
    ],
)
def test_implausible_hyperparameters(implausible, plausible, conclusion):
    finding = found(IMPLAUSIBLE, trained_with(**implausible))
    assert finding.message.startswith(conclusion) and finding.severity == "warning"
    assert_quiet(IMPLAUSIBLE, trained_with(**plausible))


def test_a_long_warmup_in_a_trial_run_is_a_note():
    assert [found(IMPLAUSIBLE, trained_with(steps=steps)).severity for steps in (2, 15, 16)] == [
        "note",
        "note",
        "warning",
    ]
    assert_quiet(IMPLAUSIBLE, trained_with(steps=1))


def test_float16_weights_in_a_config():
    assert found(IMPLAUSIBLE, recipe(dtype="float16")).message.startswith("AdamW will divide by zero")
    for protection in ({"use_peft": True}, {"sharding": Sharding("FSDP")}, {"optim": "sgd"}):
        assert_quiet(IMPLAUSIBLE, recipe(dtype="float16", **protection))


def test_a_config_has_a_lower_limit_for_the_learning_rate():
    finding = found(IMPLAUSIBLE, recipe(learning_rate=0.1))
    assert finding.message.startswith("The learning rate is far too high") and finding.location == "sft.yaml:1"
    assert_quiet(IMPLAUSIBLE, recipe(learning_rate=0.09), recipe(learning_rate=0.1, optim="sgd"))


def test_the_fix_of_a_deprecated_key_quotes_its_help():
    fact = KeyProblem("old", "sft.yaml:3", "deprecated", "`trl sft`", advice="Deprecated. Use `new` instead.")
    assert (
        found(KEY, fact).fix == 'Replace old before you upgrade. Its help text says: "Deprecated. Use `new` instead."'
    )
