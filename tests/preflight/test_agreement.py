"""Each config goes through `check` and through a program that really trains it, and both must end the same way.

The TRL recipes are trained by TRL's own scripts. The others are trained by the real Trainer, in stand-ins for
Transformers' example scripts, which cannot be installed: see `programs.py`. `check` is not told the dialect.
"""

import multiprocessing
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import pytest
import transformers

from tests import kit
from tests.preflight import jobs, programs
from tests.preflight.jobs import files, mixture
from tests.preflight.programs import classification, clm, dpo, glue, mlm, sft, summarization, translation

SHORT = {"max_steps": 2, "per_device_train_batch_size": 4, "do_train": True}
LOCAL = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
NO_METRIC = "`metric_for_best_model`.*not found"


@dataclass
class Case:
    program: Callable
    config: dict
    rule: str | None = None
    """The one rule that reports an error. None for a valid config."""
    raises: str = ""
    """A pattern for what the program raises, so that it is known to stop for the same reason."""


def causal(model="llama", rows="text", **keys):
    return files(model, rows, **{"block_size": 16} | keys)


def masked(**keys):
    return files("bert", "text", **{"max_seq_length": 16, "line_by_line": True, "mlm_probability": 0.9} | keys)


def labelled(rows="two", model="bert", **keys):
    return files(model, rows, **{"max_seq_length": 32} | keys)


def paired(rows="summaries", **keys):
    return files("t5", rows, **{"max_source_length": 16, "generation_max_length": 3} | keys)


def translated(**keys):
    return paired("translations", **{"source_lang": "en_XX", "target_lang": "ro"} | keys)


def best(metric, **keys):
    return BEST | {"metric_for_best_model": metric} | keys


def zero(stage=2, **sections):
    buckets = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    return {"zero_optimization": {"stage": stage, **buckets}, "train_micro_batch_size_per_gpu": "auto"} | sections


def warmup(kind="WarmupLR", **params):
    return zero(scheduler={"type": kind, "params": params})


def under_deepspeed(raises, settings, **keys):
    config = causal(deepspeed=settings, use_cpu=False, optim="adamw_torch", **keys)
    return Case(programs.clm_under_deepspeed, config, raises and CONFLICT, raises)


def under_fsdp(raises, settings, **keys):
    return Case(programs.clm_refused_under_fsdp, causal(fsdp=True, fsdp_config=settings, **keys), CONFLICT, raises)


CONFLICT, COLUMN, KEY, VALUE = "config-conflict", "column-missing", "unknown-config-key", "config-value-invalid"
EVAL, SAVE, FILE = "eval-would-fail", "save-would-fail", "data-file-unreadable"
# Transformers 5 saves a faulty generation config unless training has changed it, as by adding the tokenizer's end.
SAVE_ON_4 = SAVE if transformers.__version__.startswith("4.") else None
GENERATE = {"predict_with_generate": True}

CASES = {
    "clm": Case(clm, causal()),
    "clm-best-accuracy": Case(clm, causal(**best("accuracy"))),
    "clm-on-labelled-text": Case(clm, causal(rows="two")),
    "clm-sampling": Case(clm, causal("llama-sampling")),
    "clm-unused-metric": Case(clm, causal(metric_for_best_model="f1")),
    "clm-best-perplexity": Case(clm, causal(**best("perplexity")), EVAL, NO_METRIC),
    "clm-loss-only": Case(clm, causal(**best("accuracy", prediction_loss_only=True)), EVAL, NO_METRIC),
    "clm-temperature": Case(clm, causal("llama-greedy-temperature"), SAVE_ON_4, "temperature"),
    "clm-temperature-in-config": Case(clm, causal("llama-temperature-in-config"), SAVE_ON_4, "temperature"),
    "clm-temperature-and-other-end": Case(clm, causal("llama-other-end"), SAVE, "temperature"),
    "clm-temperature-at-last-save": Case(clm, causal("llama-other-end", save_strategy="no"), SAVE, "temperature"),
    "clm-long-blocks": Case(clm, causal("gpt2", block_size=40), "position-out-of-range", "IndexError"),
    "clm-typos": Case(clm, causal(lerning_rate=1e-3, do_evl=True), KEY, "not used"),
    "clm-schedule": Case(clm, causal(lr_scheduler_type="cosin"), VALUE, "cosin"),
    "clm-uneven-saves": Case(clm, causal(**BEST | {"save_steps": 3}), CONFLICT, "round multiple"),
    "clm-best-without-metric": Case(clm, causal(eval_strategy="epoch", save_strategy="best"), CONFLICT, "must be prov"),
    "clm-batched-metrics": Case(clm, causal(do_eval=True, batch_eval_metrics=True), CONFLICT, "compute_result"),
    "clm-broken-line": Case(clm, causal(train_file="broken.json"), FILE, "DatasetGenerationError"),
    "mlm-best-accuracy": Case(mlm, masked(**best("eval_accuracy"))),
    "mlm-on-labelled-text": Case(mlm, masked(train_file="two.json", validation_file="two-held.json")),
    "mlm-best-f1": Case(mlm, masked(**best("f1")), EVAL, NO_METRIC),
    "glue-best-accuracy": Case(glue, labelled(**best("accuracy"))),
    "glue-regression": Case(glue, labelled("scores", **best("mse"))),
    "glue-any-text-column": Case(glue, labelled("reviews", pad_to_max_length=False)),
    "glue-predicts": Case(glue, labelled(do_predict=True, test_file="two-held.json")),
    "glue-new-head": Case(glue, labelled("three", "bert-two-classes", ignore_mismatched_sizes=True)),
    "glue-same-head": Case(glue, labelled("two", "bert-two-classes")),
    "glue-other-head": Case(glue, labelled("three", "bert-two-classes"), CONFLICT, "mismatch"),
    "glue-best-f1": Case(glue, labelled(**best("f1")), EVAL, NO_METRIC),
    "glue-regression-accuracy": Case(glue, labelled("scores", **best("accuracy")), EVAL, NO_METRIC),
    "glue-unseen-label": Case(glue, labelled(validation_file="three-held.json"), "label-out-of-range", "'Yes'"),
    "glue-id-column": Case(glue, labelled("numbered"), CONFLICT, "text input must"),
    "glue-no-pad-token": Case(glue, labelled("two", "gpt2-no-pad"), CONFLICT, "padding token"),
    "glue-no-test-file": Case(glue, labelled(do_predict=True), CONFLICT, "go together"),
    "glue-idle-test-file": Case(glue, labelled(test_file="two-held.json"), CONFLICT, "go together"),
    "classification-best-f1": Case(classification, labelled(metric_name="f1", **best("f1"))),
    "classification-named-column": Case(classification, labelled("numbered", text_column_names="sentence")),
    "classification-new-label": Case(
        classification, labelled(validation_file="three-held.json", text_column_names="sentence", do_eval=True)
    ),
    "classification-no-sentence": Case(classification, labelled("reviews", metric_name="accuracy"), COLUMN, "sentence"),
    "classification-absent-test-file": Case(
        classification, labelled(metric_name="f1", do_predict=True, test_file="absent.json"), FILE, "FileNotFound"
    ),
    "summaries-best-rouge": Case(summarization, paired(**best("rougeL", **GENERATE))),
    "summaries-with-gaps": Case(summarization, paired("gaps")),
    "summaries-plain-keys": Case(summarization, files("t5", "summaries")),
    "summaries-without-generating": Case(summarization, paired(**best("rougeL")), EVAL, NO_METRIC),
    "summaries-best-bleu": Case(summarization, paired(**best("bleu", **GENERATE)), EVAL, NO_METRIC),
    "summaries-other-column": Case(summarization, paired(summary_column="abstract"), COLUMN, "abstract"),
    "summaries-no-test-file": Case(summarization, paired(do_predict=True), CONFLICT, "'test'"),
    "summaries-no-validation": Case(summarization, paired(do_eval=True, validation_file=None), CONFLICT, "validation"),
    "translation-best-bleu": Case(translation, translated(**best("bleu", **GENERATE))),
    "translation-other-language": Case(translation, translated(target_lang="de"), CONFLICT, "'de'"),
    "sft-chats": Case(sft, mixture("chats")),
    "sft-answers-lora": Case(sft, mixture("answers", use_peft=True, lora_target_modules=["q_proj", "v_proj"])),
    "sft-text-evaluated": Case(sft, mixture("text", test_split_size=0.25, **BEST)),
    "sft-other-columns": Case(sft, mixture("questions"), COLUMN, "text"),
    "sft-no-test-split": Case(sft, mixture("chats", eval_strategy="epoch"), CONFLICT, "'test'"),
    "sft-no-length-limit": Case(sft, mixture("chats", padding_free=True, max_length=None)),
    "sft-packing-without-length": Case(sft, mixture("chats", packing=True, max_length=None), CONFLICT, "max_length"),
    "sft-assistant-loss-on-text": Case(sft, mixture("text", assistant_only_loss=True), CONFLICT, "conversational"),
    "sft-renamed-key": Case(sft, mixture("chats", max_seq_length=32), KEY, "max_seq_length"),
    "sft-temperature": Case(sft, mixture("chats", "llama-other-end"), SAVE, "temperature"),
    "sft-temperature-under-lora": Case(sft, mixture("chats", "llama-other-end", use_peft=True)),
    "dpo": Case(dpo, mixture("pairs", beta=0.2)),
    "dpo-plain-keys-lora": Case(dpo, mixture("pairs", use_peft=True)),
    "dpo-on-chats": Case(dpo, mixture("chats", beta=0.2), COLUMN, "chosen|prompt"),
    "dpo-typo": Case(dpo, mixture("pairs", betta=0.2), KEY, "betta"),
    "fsdp-unknown-option": Case(clm, causal(fsdp="full_shards"), CONFLICT, "full_shards"),
}
# The default suite has time for about forty. These are close to one of them, or have a test of their own.
SLOW = {
    "clm-best-perplexity",
    "mlm-best-accuracy",
    "glue-regression",
    "translation-best-bleu",
    "clm-temperature-and-other-end",
    "classification-best-f1",
    "summaries-with-gaps",
    "clm-on-labelled-text",
    "glue-idle-test-file",
    "summaries-plain-keys",
    "sft-answers-lora",
    "dpo-typo",
    "clm",
    "clm-sampling",
    "clm-unused-metric",
    "clm-loss-only",
    "clm-temperature-in-config",
    "clm-schedule",
    "clm-uneven-saves",
    "clm-batched-metrics",
    "mlm-best-f1",
    "glue-any-text-column",
    "glue-same-head",
    "glue-regression-accuracy",
    "classification-named-column",
    "summaries-best-bleu",
    "summaries-no-validation",
    "sft-chats",
    "sft-temperature",
    "sft-temperature-under-lora",
    "sft-renamed-key",
    "dpo",
    "clm-temperature",
    "glue-new-head",
    "mlm-on-labelled-text",
}
FSDP_CASES = {
    "checkpoints-twice": under_fsdp("both be set", {"activation_checkpointing": True}, gradient_checkpointing=True),
    "only-model-and-best": under_fsdp("load_best_model_at_end", {}, save_only_model=True, **BEST),
    "only-model-in-shards": under_fsdp("SHARDED", {"state_dict_type": "SHARDED_STATE_DICT"}, save_only_model=True),
    "wrap-policy": under_fsdp("auto_wrap_policy", {"auto_wrap_policy": "BY_LAYER"}),
    "local-state-dict": under_fsdp("LOCAL_STATE_DICT", {"state_dict_type": "LOCAL_STATE_DICT"}),
}
DEEPSPEED_CASES = {
    "stage-2": under_deepspeed(None, zero(gradient_clipping="auto")),
    "same-warmup": under_deepspeed(None, warmup(warmup_num_steps=5), warmup_steps=5),
    "same-total": under_deepspeed(None, warmup("WarmupDecayLR", total_num_steps=2)),
    "only-model-and-best": under_deepspeed("save_only_model", zero(), save_only_model=True, **BEST),
    "stage-3-search": under_deepspeed("Zero-3", zero(3), auto_find_batch_size=True),
    "no-zero": under_deepspeed("ZeRO optimization config", {"gradient_clipping": "auto"}),
    "other-warmup": under_deepspeed("warmup_num_steps=9", warmup(warmup_num_steps=9), warmup_steps=5),
    "other-total": under_deepspeed("total_num_steps=9", warmup("WarmupDecayLR", total_num_steps=9)),
    "other-clipping": under_deepspeed("gradient_clipping=0.5", zero(gradient_clipping=0.5)),
}


def outcome_of(program, path):
    """What the program raises, or None. It runs in a child, as it leaves settings behind in its libraries."""

    def run(results):
        try:
            program(path)
            results.put(None)
        except (Exception, SystemExit) as error:
            results.put(repr(error)[:4000])

    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=run, args=(results,))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
    return results.get()


def assert_agreement(case, folder):
    report = jobs.check(SHORT | LOCAL | {"output_dir": str(folder)} | case.config)
    assert not folder.exists()
    error = outcome_of(case.program, "job.json")
    if case.rule is None:
        assert error is None and any(folder.glob("*.safetensors"))
        assert (report["verdict"], jobs.found(report, "error")) == ("pass", []), report
        assert report["coverage"]["batches"] > 0
        assert {CONFLICT, COLUMN, KEY, VALUE, FILE, SAVE} <= set(report["checked"])
    else:
        assert error is not None and re.search(case.raises, error), error
        assert (report["verdict"], set(jobs.found(report, "error"))) == ("fail", {case.rule}), report


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES])
def test_check_and_the_program_agree(name, in_jobs_folder, tmp_path):
    if CASES[name].program in (sft, dpo):
        pytest.importorskip(f"trl.scripts.{CASES[name].program.__name__}")
    assert_agreement(CASES[name], tmp_path / "out")


@kit.needs_transformers_5
@pytest.mark.parametrize("name", FSDP_CASES)
def test_check_and_trainer_refuse_the_same_under_fsdp(name, in_jobs_folder, tmp_path):
    assert_agreement(FSDP_CASES[name], tmp_path / "out")


@pytest.mark.slow
@pytest.mark.skipif(find_spec("deepspeed") is None, reason="DeepSpeed is not installed")
@pytest.mark.parametrize("name", DEEPSPEED_CASES)
def test_check_and_trainer_agree_under_deepspeed(name, in_jobs_folder, tmp_path):
    assert_agreement(DEEPSPEED_CASES[name], tmp_path / "out")
