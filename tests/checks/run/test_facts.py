"""Every message and threshold of the run family, on hand-built facts."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.checks.judging import assert_quiet, found, judge
from trainguard.checks.run.facts.ending import Ending, LoopEnding
from trainguard.checks.run.facts.evaluation import (
    BestMetric,
    EvalFailure,
    GenerationLength,
    KeptOutputs,
    MetricChoice,
    MetricsFailure,
    MetricsReturned,
    ScriptMetrics,
    UnseenLabelColumn,
)
from trainguard.checks.run.facts.memory import MemoryNeed, OutOfMemory, Suggestion
from trainguard.checks.run.facts.resuming import Restart, Resumability, Resume, StepSize, UnusableCheckpoint
from trainguard.checks.run.facts.saving import Checkpoint, DiskRoom, SavedCheckpoint, SaveFailure
from trainguard.core.facts.setup import Setup
from trainguard.core.report_data import MemoryUse

GIB = 1 << 30
FOLDER = "out/checkpoint-500"
HEAD = ("lm_head.weight",)


def assert_reports(rule, fact, severity, opening, *fragments, setup=None):
    finding = found(rule, fact, setup=setup)
    assert finding.severity == severity
    assert finding.message.startswith(opening), finding.message
    assert finding.fix[0].isupper() and not finding.fix.endswith(".") and not finding.message.endswith(".")
    assert [each for each in fragments if each not in f"{finding.message} | {finding.fix}"] == [], finding


BEST = "best-metric-reversed"
WORST_KEPT = "The worst checkpoint will be kept as the best: "
SELECTS = Setup(args=SimpleNamespace(metric_for_best_model="set"))


@pytest.mark.parametrize(
    "name",
    [
        *("wer", "wer_score", "brier_score", "test_cer", "wer_ortho", "word_error_rate", "error_rate", "top_1_error"),
        *("mean_squared_error", "log_loss", "perplexity", "edit_distance", "fid_score", "librispeech/WER"),
    ],
)
def test_known_metrics_where_lower_is_better(name):
    fact = MetricChoice(name, True, ())
    assert_reports(BEST, fact, "warning", f"{WORST_KEPT}lower is better", "greater_is_better=False", setup=SELECTS)
    assert_quiet(BEST, replace(fact, greater=False), setup=SELECTS)


@pytest.mark.parametrize("name", ["accuracy", "f1_macro", "f1_score", "rougeL", "recall@10", "error_detection_f1"])
def test_known_metrics_where_higher_is_better(name):
    fact = MetricChoice(name, False, ())
    assert_reports(BEST, fact, "warning", f"{WORST_KEPT}higher is better", "greater_is_better=True", setup=SELECTS)
    assert_quiet(BEST, replace(fact, greater=True), setup=SELECTS)


@pytest.mark.parametrize("greater", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        *("error_recovery_rate", "error_free_rate", "recovered_errors", "wer_reduction", "accuracy_drop", "score"),
        *("neg_mse", "1-wer", "one_minus_cer", "inverse_perplexity", "distance_correlation", "reward_per_token"),
        *("answer_score", "power", "cluster"),
    ],
)
def test_a_name_that_only_resembles_a_known_metric(name, greater):
    assert_quiet(BEST, MetricChoice(name, greater, ()), setup=SELECTS)


def test_an_unknown_metric_is_judged_by_how_it_moves_with_the_loss():
    falling = MetricChoice("slot_misses", True, ((2.0, 0.8), (1.4, 0.7), (0.99, 0.59)))
    assert_reports(BEST, falling, "warning", WORST_KEPT, "from 0.8 to 0.59", "from 2 to 0.99", setup=SELECTS)
    assert_quiet(BEST, replace(falling, greater=False), setup=SELECTS)
    rising = MetricChoice("error_recovery_rate", False, ((2.0, 0.2), (1.4, 0.5), (0.9, 0.7)))
    assert_reports(BEST, rising, "warning", WORST_KEPT, "greater_is_better=True", setup=SELECTS)
    assert_quiet(BEST, replace(rising, greater=True), setup=SELECTS)
    assert_quiet(BEST, replace(falling, name="accuracy"), setup=SELECTS)
    assert found(BEST, falling, falling, setup=SELECTS).count == 1


@pytest.mark.parametrize(
    "history",
    [
        pytest.param(((2.0, 0.8), (0.9, 0.4)), id="two evaluations"),
        pytest.param(((2.0, 0.8), (1.4, 0.6), (1.01, 0.4)), id="the loss has not halved"),
        pytest.param(((2.0, 0.8), (1.4, 0.7), (0.9, 0.61)), id="worse by less than 25%"),
        pytest.param(((2.0, 0.8), (1.4, 0.9), (0.9, 0.4)), id="it has improved once"),
    ],
)
def test_too_little_evidence_about_an_unknown_metric(history):
    assert_quiet(BEST, MetricChoice("slot_misses", True, history), setup=SELECTS)


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (BEST, "metric_for_best_model is not set"),
        ("checkpoint-incomplete", "no Trainer wrote a checkpoint"),
        ("checkpoint-not-resumable", "no Trainer wrote a full checkpoint"),
        ("resume-mismatch", "does not resume"),
        ("eval-generation-cut", "no evaluation generated text"),
    ],
)
def test_a_job_to_which_the_rule_does_not_apply(rule, reason):
    assert reason in next(entry.reason for entry in judge(rule).not_applicable if entry.rule == rule)


COMPLETE = Checkpoint(FOLDER, 129, (), (), None, None, has_shards=False)
DAMAGED = replace(COMPLETE, damage="model.safetensors (SafetensorError: incomplete metadata)")
TRUNCATED = ("optimizer.pt is truncated or damaged",)


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (DAMAGED, ("error", "Damaged checkpoint", "save_on_each_node")),
        (replace(DAMAGED, has_shards=True), ("warning", "Damaged checkpoint", "same output_dir")),
        (replace(COMPLETE, empty=HEAD), ("error", "Weights were not saved", "empty tensors: lm_head.weight")),
        (replace(COMPLETE, missing=HEAD), ("error", "Trained weights were not saved", "1 of 129", "modules_to_save")),
        (replace(COMPLETE, missing=HEAD, custom="train.py:40"), ("warning", "Trained weights were not saved")),
        (SavedCheckpoint(FOLDER, TRUNCATED, certain=True), ("error", "Incomplete checkpoint", "optimizer.pt")),
        (SavedCheckpoint(FOLDER, TRUNCATED, certain=False), ("warning", "Incomplete checkpoint")),
    ],
)
def test_checkpoint_incomplete(fact, expected):
    assert_reports("checkpoint-incomplete", fact, *expected)


RESUMABLE = Resumability(FOLDER, adapter_in_plain_model=False, renamed=(), refused={})
UNUSABLE = UnusableCheckpoint(True, "out", FOLDER, ("trainer_state.json is missing",), "out/checkpoint-250")
ABSENT = replace(UNUSABLE, folder=None, faults=(), whole=None)
CANNOT_RESUME, NO_CHECKPOINT = f"Trainer cannot resume from {FOLDER}", "No checkpoint to resume"
EXPERTS = ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj")


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (
            replace(RESUMABLE, faults=("DeepSpeed's file 'latest' is missing",)),
            ("warning", CANNOT_RESUME, "same output_dir"),
        ),
        (replace(RESUMABLE, misshapen=EXPERTS, planned=True), ("error", CANNOT_RESUME, "different size")),
        (replace(RESUMABLE, adapter_in_plain_model=True), ("warning", CANNOT_RESUME, "get_peft_model")),
        (replace(RESUMABLE, renamed=EXPERTS), ("warning", CANNOT_RESUME, "renamed 2 trained tensors")),
        (replace(RESUMABLE, refused={"scheduler.pt": ("train.Warmup",)}), ("warning", CANNOT_RESUME, "weights_only")),
        (UNUSABLE, ("error", CANNOT_RESUME, "Resume from out/checkpoint-250, or move")),
        (ABSENT, ("error", NO_CHECKPOINT, "out has none", "Set output_dir")),
        (replace(ABSENT, asked="True"), ("error", NO_CHECKPOINT, "true is read as a folder name")),
        (replace(ABSENT, asked="last", certain=False), ("warning", NO_CHECKPOINT, "no such folder")),
    ],
)
def test_checkpoint_not_resumable(fact, expected):
    assert_reports("checkpoint-not-resumable", fact, *expected)


@pytest.mark.parametrize(("median", "severity"), [(21, "note"), (45, "note"), (46, "warning")])
def test_eval_generation_cut(median, severity):
    fact = GenerationLength(20, (12, median, 90))
    assert_reports("eval-generation-cut", fact, severity, "Evaluation truncates", "generation_max_length=90")


EVAL = "eval-would-fail"
ACCURACY = BestMetric("accuracy", {"eval": True}, ("labels",), computes_metrics=False, trainer_adds_metrics=False)
SCRIPT = ScriptMetrics("f1", "job.yaml:7", "run_clm.py", ("accuracy",))
ROUGE = ScriptMetrics("rougeL", "job.yaml:7", "run_summarization.py", ("rougeL",), "predict_with_generate: true")
KEY_ERROR = "The first evaluation will end in a KeyError"
IN_METRICS = "The first evaluation is likely to fail in compute_metrics"
NO_MEMORY = "The first evaluation is likely to run out of memory"


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (EvalFailure("eval", "KeyError: 'input_ids'", certain=True), ("error", "The first evaluation will fail")),
        (EvalFailure("eval", "KeyError: 'input_ids'"), ("warning", "The first evaluation is likely to fail")),
        (ACCURACY, ("error", KEY_ERROR, "no compute_metrics")),
        (replace(ACCURACY, name="loss", labelled={"eval_wiki": True}), ("error", KEY_ERROR, '="eval_wiki_loss"')),
        (replace(ACCURACY, labelled={"eval": False}), ("error", KEY_ERROR, "label_names")),
        (SCRIPT, ("error", KEY_ERROR, "reports only loss, accuracy")),
        (ROUGE, ("error", KEY_ERROR, "Set predict_with_generate: true")),
        (UnseenLabelColumn("labels", ()), ("warning", "Evaluation will report no loss", "label_names=['labels']")),
        (
            MetricsFailure("it raises OverflowError: out of range", "ignore index", None),
            ("warning", IN_METRICS, "-100"),
        ),
        (
            MetricsFailure("it raises AttributeError: 'tuple' object has no attribute 'argmax'", "tuple", None),
            ("warning", IN_METRICS, "predictions[0]"),
        ),
        (MetricsFailure("it returns a float instead of a dict", None, None), ("warning", IN_METRICS)),
        (
            MetricsReturned(("accuracy",), "f1", None),
            ("warning", "The first evaluation is likely to end in a KeyError", "returns accuracy"),
        ),
        (KeptOutputs(65 * GIB, 64 * GIB), ("warning", NO_MEMORY, "this machine has 64.0 GiB")),
        (KeptOutputs(9 * GIB, 16 * GIB, True, True), ("warning", NO_MEMORY, "twice", "eval_accumulation_steps=1")),
    ],
)
def test_eval_would_fail(fact, expected):
    assert_reports(EVAL, fact, *expected)


@pytest.mark.parametrize("fact", [replace(ACCURACY, trainer_adds_metrics=True), replace(SCRIPT, computed=None)])
def test_a_metric_that_only_an_evaluation_can_confirm_is_skipped(fact):
    report = judge(EVAL, fact)
    assert (report.findings, [entry.rule for entry in report.skipped]) == ([], [EVAL])


def test_outputs_that_do_not_fit_are_reported_once():
    assert found(EVAL, KeptOutputs(65 * GIB, 64 * GIB), KeptOutputs(65 * GIB, 8 * GIB, on_device=True)).count == 1


def need(peak, weights=10, **changes):
    memory = MemoryUse(int(peak * GIB), int(weights * GIB), 0, 0, "a batch of 8 x 2,048")
    return MemoryNeed(memory, 24 * GIB, 21 * GIB, **changes)


SUGGESTIONS = (Suggestion("gradient_checkpointing=True", 15 * GIB), Suggestion("use_liger_kernel=True", 19 * GIB))
TOO_LARGE = "Not enough memory: the job needs about"
CRASH = OutOfMemory(
    "CUDA out of memory", (), (8, 767), 512, 6 * GIB, 6 * GIB, 9 * GIB, 24 * GIB, False, False, 8, 1, False
)
SMALLEST = replace(CRASH, batch_size=1, shape=(1, 512), checkpointing=True)


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (
            need(21.1, ways=SUGGESTIONS),
            ("warning", TOO_LARGE, "CUDA context", "Use gradient_checkpointing=True (about"),
        ),
        (need(30, 21, place="GPU 1"), ("warning", TOO_LARGE, "on GPU 1", "Shorten the rows")),
        (need(30, 24), ("warning", TOO_LARGE, "| Use a larger device")),
        (need(30, 24.1), ("error", TOO_LARGE, "state alone take 24.1 GiB", "| Use a larger device")),
        (need(30, 25, more_gpus_would_do=True), ("warning", TOO_LARGE, "assumes one GPU", "| Use more or larger GPUs")),
        (need(20, untrained=3 * GIB), ("warning", "Not enough memory: device_map offloads 3.0 GiB")),
        (need(30, untrained=3 * GIB), ("warning", TOO_LARGE, "Also, device_map offloads", "| Use more")),
        (CRASH, ("error", "Out of memory with a batch of 8 x 767", "| Set per_device_train_batch_size: 4 with")),
        (
            replace(CRASH, shape=(8, 768)),
            ("error", "Out of memory", "| Truncate or remove the rows of 768 tokens or more"),
        ),
        (replace(CRASH, in_evaluation=True), ("error", "Out of memory", "| Lower per_device_eval_batch_size")),
        (replace(SMALLEST, in_float32=True), ("error", "Out of memory", "| Load the model with dtype", "LoRA")),
        (
            replace(SMALLEST, adapter=True),
            ("error", "Out of memory with a batch of 1 x 512. In", "| Load the model in 4 bits"),
        ),
    ],
)
def test_memory_would_not_fit(fact, expected):
    assert_reports("memory-would-not-fit", fact, *expected)


RESUME = Resume(FOLDER, 500, True, (), StepSize(8, 2, 1), StepSize(8, 2, 1), skips_data=True)


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (replace(RESUME, optimizer_restored=False), ("The optimizer and the learning rate schedule restart",)),
        (replace(RESUME, unloaded=EXPERTS), ("Some weights are not restored", "2 trainable tensors")),
        (replace(RESUME, now=StepSize(8, 2, 2)), ("The data resumes at the wrong row", "16,000 rows although 8,000")),
        (Restart(FOLDER, 500, 2000), ("Training restarts instead of resuming", "resume_from_checkpoint=")),
    ],
)
def test_resume_mismatch(fact, expected):
    assert_reports("resume-mismatch", fact, "warning", *expected)


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (Ending(250, 1000, stop_asked=False, empty_epoch=True), ("warning", "Training ended early", "__iter__")),
        (Ending(999, 1000, stop_asked=False, empty_epoch=False), ("warning", "Training ended early", "__len__")),
        (LoopEnding(500, 1000, evaluated=False), ("warning", "The learning rate did not finish its decay")),
        (LoopEnding(500, 1000, evaluated=True), ("note", "The learning rate did not finish its decay")),
    ],
)
def test_run_ended_early(fact, expected):
    assert_reports("run-ended-early", fact, *expected)


SAVE = "save-would-fail"
FIRST_FAILS = "The first checkpoint will fail"
SAMPLING = SaveFailure("generation config", "`temperature` is set, but `do_sample` is False", "model", True, True)
READ_ONLY = SaveFailure("folder", "/data/out (Permission denied)", "args.output_dir", scheduled=True, live=True)


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        (SAMPLING, ("error", FIRST_FAILS, "do_sample=True")),
        (replace(SAMPLING, certain=False), ("warning", FIRST_FAILS)),
        (replace(SAMPLING, scheduled=False), ("warning", "Saving the trained model would fail")),
        (replace(SAMPLING, scheduled=False, saved_at_end=True), ("error", "Saving the trained model would fail")),
        (READ_ONLY, ("error", FIRST_FAILS, "Set output_dir")),
        (replace(READ_ONLY, live=False), ("note", "Saving would fail on this machine")),
        (DiskRoom("out", 299 * 10**9, 30 * 10**9, 10, live=True), ("warning", "Not enough disk space", "10 x 30.0 GB")),
        (DiskRoom("out", 299 * 10**9, 30 * 10**9, 10, live=False), ("note", "Not enough disk space")),
    ],
)
def test_save_would_fail(fact, expected):
    assert_reports(SAVE, fact, *expected)


@pytest.mark.parametrize(
    ("part", "error", "fix"),
    [
        ("config", "TypeError: Object of type Tensor is not JSON serializable", "model.config"),
        ("adapter config", "TypeError: Object of type dtype is not JSON serializable", "adapter's config"),
        ("weights", "embed.weight and head.weight share memory", "_tied_weights_keys"),
        ("tokenizer", "TypeError: Object of type dtype is not JSON serializable", "processing_class"),
        ("arguments", "AttributeError: Can't pickle local object 'main.<locals>.<lambda>'", "training arguments"),
        ("scheduler", "AttributeError: Can't pickle local object 'main.<locals>.Warmup'", "save_only_model"),
        ("state", "TypeError: Object of type Tensor is not JSON serializable", "state()"),
    ],
)
def test_each_part_that_cannot_be_saved_has_a_fix(part, error, fix):
    opening = f"{FIRST_FAILS}, because the {'Trainer state' if part == 'state' else part}"
    assert_reports(SAVE, replace(SAMPLING, part=part, error=error), "error", opening, fix)


@pytest.mark.parametrize(
    ("rule", "fact"),
    [
        ("checkpoint-incomplete", COMPLETE),
        ("checkpoint-incomplete", SavedCheckpoint(FOLDER, (), certain=True)),
        ("checkpoint-not-resumable", RESUMABLE),
        ("eval-generation-cut", GenerationLength(20, (12, 20, 90))),
        ("eval-generation-cut", GenerationLength(None, (200, 300))),
        (EVAL, replace(ACCURACY, computes_metrics=True)),
        (EVAL, replace(ACCURACY, name="runtime")),
        (EVAL, replace(SCRIPT, name="eval_accuracy")),
        (EVAL, MetricsReturned(("accuracy",), "eval_accuracy", None)),
        (EVAL, KeptOutputs(64 * GIB, 64 * GIB)),
        (EVAL, KeptOutputs(8 * GIB, 16 * GIB, is_joined=True)),
        ("memory-would-not-fit", need(21)),
        ("resume-mismatch", replace(RESUME, now=StepSize(4, 4, 1))),
        ("resume-mismatch", replace(RESUME, now=StepSize(8, 2, 2), skips_data=False)),
        ("run-ended-early", Ending(1000, 1000, stop_asked=False, empty_epoch=False)),
        ("run-ended-early", Ending(250, 1000, stop_asked=True, empty_epoch=False)),
        ("run-ended-early", LoopEnding(501, 1000, evaluated=False)),
        (SAVE, DiskRoom("out", 300 * 10**9, 30 * 10**9, 10, live=True)),
    ],
)
def test_healthy_facts(rule, fact):
    assert_quiet(rule, fact)
