"""The first evaluation, or the choice of the best model after it, will raise.

Why: evaluation has its own data and its own path through the loss, and first runs long after the start, just before
the checkpoint that would have kept the work. Live, its opening batches get a dry run before the first update. In
preflight the batch rules read all evaluation rows and name the bad ones themselves. It is an error where the failure
follows from stored rows and the libraries' code, and a warning where your own code may behave differently by then.
`compute_metrics` is tried on a few batches, padded and joined as Trainer does it, and the outputs that would be kept
for it are held against the GPU's free memory, or the host's where `eval_accumulation_steps` moves them there.

Example:
    TrainingArguments(eval_strategy="epoch", metric_for_best_model="accuracy")  # and no compute_metrics

Fix: repair the rows or the code that the finding names; name a metric that the evaluation reports.

Quiet for: names that `compute_metrics`, a callback or a trainer subclass may add; in a config, the names that its
script computes; runs that schedule no evaluation; metrics that fail only on few rows; `batch_eval_metrics`.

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
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import in_bytes, some

RULE = Rule(__name__, __doc__, "error", "warning")

_ALWAYS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time", "jit_compilation", "mem_")
_CAUSES = {
    "ignore index": (
        ". Labels are padded with -100, and so are predictions where batches differ in width",
        "replace it first: np.where(ids != -100, ids, tokenizer.pad_token_id), in predictions and in labels",
    ),
    "tuple": (". This model's predictions are a tuple, of which the logits are the first", "take predictions[0]"),
    None: ("", "correct the code at this line"),
}


def judge(failure: EvalFailure, setup: Setup) -> Findings:
    yield RULE.finding(
        "error" if failure.certain else "warning",
        f"the first evaluation {'will' if failure.certain else 'is likely to'} fail: {failure.error}",
        fix=failure.fix or "prepare the evaluation data as the training data was, or correct the code at this line",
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
        fix = f'set metric_for_best_model="{next(iter(metric.labelled))}_{name.removeprefix("eval_")}"'
    elif all(metric.labelled[prefix] is False for prefix in owners):
        reason = (
            f"no evaluation batch has the labels that the Trainer looks for ({list(metric.label_names)}), "
            "so neither a loss nor any metric is computed"
        )
        fix = "give the evaluation rows labels, and list their columns in TrainingArguments(label_names=[...])"
    else:
        reason = "no compute_metrics will run, so the loss is all that is measured"
        fix = f'give the Trainer a compute_metrics that returns it, or set metric_for_best_model="{owners[0]}_loss"'
    yield RULE.error(
        f"the first evaluation will end in a KeyError: metric_for_best_model asks for {name!r}, but {reason}",
        fix=fix,
        location="args.metric_for_best_model",
        evidence={"metric": name},
    )


def judge_script_metrics(metrics: ScriptMetrics, setup: Setup) -> Findings:
    key = metrics.name.removeprefix("eval_")
    if key == "loss" or key.startswith(_ALWAYS):
        return
    if metrics.computed is None:
        yield RULE.skipped(f"whether the metric of {metrics.script} reports {key!r} is known only after an evaluation")
        return
    reported = ("loss",) if metrics.switch else ("loss", *metrics.computed)
    if key in reported:
        return
    fix = f"name one of those; if your copy of the script computes {key!r}, use trainguard check SCRIPT.py ARGS"
    yield RULE.error(
        f"the first evaluation will end in a KeyError: metric_for_best_model asks for {metrics.name!r}, "
        f"but with this config {metrics.script} reports only {', '.join(reported)}",
        fix=f"set {metrics.switch}" if key in metrics.computed else fix,
        location=metrics.where,
        evidence={"metric": f"eval_{key}"},
    )


def judge_labels(unseen: UnseenLabelColumn, setup: Setup) -> Findings:
    yield RULE.warning(
        f"evaluation will report no loss and no metric: Trainer's label_names are {list(unseen.label_names)}, and the "
        f"batches have their labels in {unseen.column!r}",
        fix=f"set label_names=[{unseen.column!r}] in the training arguments",
        location="args.label_names",
        evidence={"column": unseen.column},
    )


def judge_metrics(failure: MetricsFailure, setup: Setup) -> Findings:
    cause, fix = _CAUSES[failure.cause]
    yield RULE.warning(
        f"the first evaluation is likely to fail in compute_metrics: {failure.error}{cause}",
        fix=fix,
        location=failure.location,
        evidence={"error": failure.error},
    )


def judge_names(returned: MetricsReturned, setup: Setup) -> Findings:
    key, names = (returned.wanted or "loss").removeprefix("eval_"), [n.removeprefix("eval_") for n in returned.names]
    if names and key not in ("loss", *names) and not key.startswith(_ALWAYS):
        yield RULE.warning(
            f"the first evaluation is likely to end in a KeyError: metric_for_best_model asks for {key!r}, but "
            f"compute_metrics returns {some(names, 8)}",
            fix="set metric_for_best_model to one of those",
            location="args.metric_for_best_model",
            evidence={"metric": f"eval_{key}"},
        )


def judge_outputs(kept: KeptOutputs, setup: Setup) -> Findings:
    if kept.size * (2 if kept.is_joined else 1) <= kept.memory:
        return
    size = in_bytes(kept.size) + " and twice that while it joins them" * kept.is_joined
    fix = "pass preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)"
    if kept.on_device:
        room = f"the GPU has {in_bytes(max(kept.memory, 0))} left for them"
        fix += ", or set eval_accumulation_steps=1 to keep them on the host"
    else:
        room = f"this machine has {in_bytes(kept.memory)}"
    yield RULE.warning(
        f"the first evaluation is likely to run out of memory: it keeps all logits for compute_metrics, about {size}, "
        f"and {room}",
        fix=fix,
        location="compute_metrics",
        evidence={"bytes": kept.size},
    )


def _may_exist(metric: BestMetric, prefix: str, key: str) -> bool:
    measured = metric.labelled[prefix] is not False and (key == "loss" or metric.computes_metrics)
    return measured or key.startswith(_ALWAYS)
