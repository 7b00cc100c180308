"""What `compute_metrics` is given and returns, and how the best checkpoint is chosen by it."""

import os

import numpy as np
import pytest
import transformers as hf

from tests import kit

EVERY = {"eval_strategy": "steps", "eval_steps": 4}


def accuracy(given):
    return {"accuracy": float((given.predictions.argmax(-1) == given.label_ids).mean())}


def classify(folder, metrics, held=12, net=None, **args):
    held_out = kit.topics(held, seed=1)
    net, args = net or kit.classifier(), EVERY | args
    return kit.trainer(
        folder, net, kit.topics(), kit.labelled, args=args, eval_dataset=held_out, compute_metrics=metrics
    )


def translate(folder, metrics, lengths=(3, 12), **args):
    tokenizer = kit.tokenizer()
    train, held = ([row | {"labels": row["input_ids"]} for row in kit.rows(12, *lengths, seed=s)] for s in (0, 1))
    args = kit.arguments(folder, hf.Seq2SeqTrainingArguments, predict_with_generate=True, **EVERY | args)
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    return hf.Seq2SeqTrainer(
        kit.model("t5", hf.AutoModelForSeq2SeqLM), args, collator, train, held, tokenizer, compute_metrics=metrics
    )


def decodes(clean):
    return lambda given: {"size": len(kit.tokenizer().batch_decode(clean(given.label_ids)))}


def test_metrics_that_decode_the_ignore_index(tmp_path):
    finding = kit.warned(translate(tmp_path, decodes(np.asarray)), "eval-would-fail")
    assert (finding.step, "-100" in finding.message) == (1, True)
    assert kit.loud(kit.judged(translate(tmp_path, decodes(np.asarray)), "check")) == ["eval-would-fail"]
    kit.quiet(kit.train(translate(tmp_path, decodes(lambda ids: ids.clip(0)))), "eval-would-fail")


def test_predictions_that_are_a_tuple(tmp_path):
    built = classify(tmp_path, accuracy, net=kit.classifier(output_hidden_states=True))
    assert kit.warned(built, "eval-would-fail").fix == "Use predictions[0] in compute_metrics"


def test_a_metric_that_is_not_returned(tmp_path):
    built = classify(tmp_path, accuracy, metric_for_best_model="f1", save_strategy="steps", save_steps=4)
    assert "returns accuracy" in kit.warned(built, "eval-would-fail").message


def test_metrics_that_need_all_rows_are_skipped_and_called_no_more_often(tmp_path):
    calls, weights = [], np.ones(200)

    def weighted(given):
        calls.append(1)
        return {"score": float(given.label_ids @ weights)}

    report = kit.train(classify(tmp_path, weighted, held=200))
    assert (kit.loud(report), calls) == ([], [1])
    assert "on a few rows" in next(entry.reason for entry in report.skipped if entry.rule == "eval-would-fail")


@pytest.mark.parametrize("reduced", [False, True])
def test_logits_that_will_not_fit_in_memory(tmp_path, reduced):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    class Endless:
        def __len__(self):
            return memory // 256

        def __getitem__(self, index):
            return kit.rows(1, 8, 8, seed=index)[0]

    given = {"preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)} if reduced else {}
    built = kit.trainer(tmp_path, eval_dataset=Endless(), compute_metrics=lambda given: {}, **given)
    report = kit.train(built)
    assert (kit.loud(report), "eval-would-fail" in report.checked) == (["eval-would-fail"] * (not reduced), True)


@pytest.mark.parametrize("mode", [pytest.param("live", marks=pytest.mark.quick), "check"])
@pytest.mark.parametrize("given", [None, 8])
def test_generation_that_is_cut_by_default(tmp_path, mode, given):
    built = translate(tmp_path, lambda given: {}, (50, 70), generation_max_length=given)
    report = kit.judged(built, mode)
    assert (kit.loud(report), "eval-generation-cut" in report.checked) == (["eval-generation-cut"] * (not given), True)


@pytest.mark.parametrize("mode", [pytest.param("live", marks=pytest.mark.quick), "check"])
@pytest.mark.parametrize(
    ("name", "greater", "fires"),
    [("wer_score", None, True), ("wer", False, False), ("error_recovery_rate", None, False), ("f1", False, True)],
)
def test_the_direction_of_a_named_metric(tmp_path, mode, name, greater, fires):
    built = classify(tmp_path, lambda given: {name: 0.5}, metric_for_best_model=name, greater_is_better=greater)
    report = kit.judged(built, mode)
    assert (kit.loud(report), "best-metric-reversed" in report.checked) == (["best-metric-reversed"] * fires, True)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_direction_of_an_unknown_metric_follows_from_the_loss(tmp_path, sign):
    def misses(given):
        return {"x": -sign * float(given.predictions[np.arange(12), given.label_ids].mean())}

    args = {"max_steps": 48, "eval_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 48}
    report = kit.train(classify(tmp_path, misses, metric_for_best_model="x", **args))
    assert (kit.loud(report), "best-metric-reversed" in report.checked) == (
        ["best-metric-reversed"] * (sign == 1),
        True,
    )


@kit.both_ways
def test_labels_that_are_not_in_label_names(tmp_path, mode):
    report = kit.judged(classify(tmp_path, accuracy, label_names=["targets"], remove_unused_columns=False), mode)
    assert kit.only(report, "eval-would-fail").fix.startswith("Set label_names=['labels']")
