"""The first evaluation, or the selection of the best model after it, will raise an exception.

Why: evaluation uses different data and a different code path, and first runs long after the start, just before the
checkpoint that would have saved the work. In a live run, the first 64 rows of each evaluation set are collated before
the first update, and the first batch goes through the model in a dry run. In `check`, the batch rules read all
evaluation rows and report the bad ones themselves. It is an error if the failure follows from stored rows and library
code, and a warning if custom code might behave differently by then.

`compute_metrics` is called on up to 8 batches (2 for a large model), padded and concatenated as Trainer does it. The
size of the outputs that Trainer would keep for it is compared with the free GPU memory, and with the host's memory.
Failures inside `generate` are not found.

Example:
    TrainingArguments(eval_strategy="epoch", metric_for_best_model="accuracy")  # and no compute_metrics

Fix: correct the rows or the code that the finding names, or choose a metric that the evaluation reports.

Quiet for: metric names that `compute_metrics`, a callback or a Trainer subclass may add; in a config, the metrics that
its script computes; runs with no scheduled evaluation; metrics that fail only on a small sample; `batch_eval_metrics`.
Streamed evaluation sets and custom `evaluate` methods are listed as skipped.

Reports: https://github.com/hiyouga/LlamaFactory/issues/7906, https://github.com/urchade/GLiNER/issues/140
"""

from trainguard.checks.run.facts.evaluation import (
    BestMetric,
    EvalFailure,
    KeptOutputs,
    MetricsFailure,
    MetricsReturned,
    ScriptMetrics,
    UnseenLabelColumn,
)
from trainguard.core.rule import DONE, Findings, Rule, Setup
from trainguard.core.wording import in_bytes, some

RULE = Rule(__name__, __doc__, "error", "warning")

_ALWAYS_REPORTED = (
    "runtime",
    "samples_per_second",
    "steps_per_second",
    "model_preparation_time",
    "jit_compilation",
    "mem_",
)
_CAUSES = {
    "ignore index": (
        ". Labels are padded with -100, and so are predictions when batches differ in length",
        "Replace -100 in predictions and labels first: np.where(ids != -100, ids, tokenizer.pad_token_id)",
    ),
    "tuple": (
        ". This model's predictions are a tuple that starts with the logits",
        "Use predictions[0] in compute_metrics",
    ),
    None: ("", "Correct compute_metrics so that it runs on these predictions and labels, and returns a dict"),
}


def judge(failure: EvalFailure, setup: Setup) -> Findings:
    fix = "Preprocess the evaluation data like the training data"
    if failure.location:
        fix += f", or correct the code at {failure.location}"
    yield RULE.finding(
        "error" if failure.certain else "warning",
        f"The first evaluation {'will' if failure.certain else 'is likely to'} fail: {failure.error}",
        fix=failure.fix or fix,
        split=failure.split,
        rows=failure.rows,
        location=failure.location,
        evidence={"error": failure.error, "rule": failure.rule},
    )


def judge_metric(metric: BestMetric, setup: Setup) -> Findings:
    name = metric.name if metric.name.startswith("eval_") else f"eval_{metric.name}"
    if metric.trainer_adds_metrics and name != "eval_loss":
        yield RULE.skipped(f"whether this trainer reports {name!r} is known only after an evaluation")
        return
    owners = [prefix for prefix in metric.labelled if name.startswith(f"{prefix}_")]
    if any(_may_exist(metric, prefix, name.removeprefix(f"{prefix}_")) for prefix in owners):
        return
    if not owners:
        reason = f"each evaluation set reports under its own prefix ({', '.join(metric.labelled)})"
        fix = f'Set metric_for_best_model="{next(iter(metric.labelled))}_{name.removeprefix("eval_")}"'
    elif all(metric.labelled[prefix] is False for prefix in owners):
        reason = (
            f"no evaluation batch has the labels that the Trainer looks for ({list(metric.label_names)}), "
            "so neither a loss nor any metric is computed"
        )
        fix = "Add labels to the evaluation rows, and list their columns in TrainingArguments(label_names=[...])"
    else:
        reason = "there is no compute_metrics, so only the loss is reported"
        fix = f'Give the Trainer a compute_metrics that returns it, or set metric_for_best_model="{owners[0]}_loss"'
    yield RULE.error(
        f"The first evaluation will end in a KeyError: metric_for_best_model asks for {name!r}, but {reason}",
        fix=fix,
        location="args.metric_for_best_model",
        evidence={"metric": name},
    )


def judge_script_metrics(metrics: ScriptMetrics, setup: Setup) -> Findings:
    key = metrics.name.removeprefix("eval_")
    if key == "loss" or key.startswith(_ALWAYS_REPORTED):
        return
    if metrics.computed is None:
        yield RULE.skipped(f"whether the metric of {metrics.script} reports {key!r} is known only after an evaluation")
        return
    reported = ("loss",) if metrics.switch else ("loss", *metrics.computed)
    if key in reported:
        return
    fix = f"Choose one of those metrics. If your script computes {key!r}, run trainguard check SCRIPT.py ARGS"
    yield RULE.error(
        f"The first evaluation will end in a KeyError: metric_for_best_model asks for {metrics.name!r}, "
        f"but with this config {metrics.script} reports only {', '.join(reported)}",
        fix=f"Set {metrics.switch}" if key in metrics.computed else fix,
        location=metrics.where,
        evidence={"metric": f"eval_{key}"},
    )


def judge_labels(unseen: UnseenLabelColumn, setup: Setup) -> Findings:
    yield RULE.warning(
        f"Evaluation will report no loss or metrics: the labels are in {unseen.column!r}, but Trainer's label_names "
        f"are {list(unseen.label_names)}",
        fix=f"Set label_names=[{unseen.column!r}] in the training arguments",
        location="args.label_names",
        evidence={"column": unseen.column},
    )


def judge_metrics(failure: MetricsFailure, setup: Setup) -> Findings:
    cause, fix = _CAUSES[failure.cause]
    yield RULE.warning(
        f"The first evaluation is likely to fail in compute_metrics: {failure.error}{cause}",
        fix=fix,
        location=failure.location,
        evidence={"error": failure.error},
    )


def judge_names(returned: MetricsReturned, setup: Setup) -> Findings:
    key, names = (returned.wanted or "loss").removeprefix("eval_"), [n.removeprefix("eval_") for n in returned.names]
    if names and key not in ("loss", *names) and not key.startswith(_ALWAYS_REPORTED):
        yield RULE.warning(
            f"The first evaluation is likely to end in a KeyError: metric_for_best_model asks for {key!r}, but "
            f"compute_metrics returns {some(names, 8)}",
            fix="Set metric_for_best_model to one of those",
            location="args.metric_for_best_model",
            evidence={"metric": f"eval_{key}"},
        )


def judge_outputs(kept: KeptOutputs, setup: Setup) -> Findings:
    if kept.size * (2 if kept.is_joined else 1) <= kept.memory:
        return
    size = in_bytes(kept.size) + (", twice that while concatenating" if kept.is_joined else "")
    fix = "Pass preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1) to the Trainer"
    if kept.on_device:
        available = f"the GPU has {in_bytes(max(kept.memory, 0))} left for them"
        fix += ", or set eval_accumulation_steps=1 to move them to the CPU"
    else:
        available = f"this machine has {in_bytes(kept.memory)}"
    yield RULE.warning(
        f"The first evaluation is likely to run out of memory: it keeps all logits for compute_metrics (about {size}), "
        f"but {available}",
        fix=fix,
        location="compute_metrics",
        evidence={"bytes": kept.size},
    )
    yield DONE


def _may_exist(metric: BestMetric, prefix: str, key: str) -> bool:
    measured = metric.labelled[prefix] is not False and (key == "loss" or metric.computes_metrics)
    return measured or key.startswith(_ALWAYS_REPORTED)
