"""What a classifier is trained on: its classes, its inputs, and the token that it pools."""

import datasets
import pytest
import torch
import transformers as hf
from torch import nn

from tests import kit
from tests.checks.labels.runs import only_the_faulty_run_is_reported

NAMES_RULE = "label-names-disagree"
NAMES = ["ask", "greet", "thank"]


def job(folder, net=None, rows=None, collator=kit.labelled, args=None, **kwargs):
    args = {"per_device_train_batch_size": 16} | (args or {})
    return kit.trainer(folder, net or kit.classifier(), rows or kit.topics(), collator, args=args, **kwargs)


def named(rows, names=NAMES):
    return datasets.Dataset.from_list(rows).cast_column("labels", datasets.ClassLabel(names=names))


@kit.both_ways
@pytest.mark.parametrize(
    ("held_out", "config", "said"),
    [
        (NAMES, NAMES, None),
        (NAMES, ["negative", "neutral", "positive"], None),
        (["ask", "thank", "greet"], NAMES, "id 1 in training and id 2 in eval"),
        (NAMES, ["THANK", "GREET", "ASK"], "id 0 in the dataset and id 2 in the model's"),
    ],
)
def test_class_names(tmp_path, mode, held_out, config, said):
    net, held = kit.classifier(id2label=dict(enumerate(config))), named(kit.topics(12, seed=1), held_out)
    report = kit.judged(job(tmp_path, net, named(kit.topics()), eval_dataset=held), mode)
    if said is None:
        kit.quiet(report, NAMES_RULE)
    else:
        assert said in kit.only(report, NAMES_RULE).message


def test_unnamed_classes_in_the_config_are_a_note(tmp_path):
    assert kit.only(kit.train(job(tmp_path, rows=named(kit.topics()))), NAMES_RULE).severity == "note"


def test_a_class_that_only_the_evaluation_has(tmp_path):
    report = kit.train(job(tmp_path, rows=kit.topics(120, classes=2), eval_dataset=kit.topics(30, seed=1)))
    assert kit.only(report, NAMES_RULE).evidence == {"classes": [2]}


@kit.both_ways
@pytest.mark.parametrize("others", [0, 1])
def test_one_class_only(tmp_path, mode, others):
    rows = [row | {"labels": int(i < others)} for i, row in enumerate(kit.topics())]
    report = kit.judged(job(tmp_path, rows=rows), mode)
    assert (kit.loud(report), "labels-degenerate" in report.checked) == (["labels-degenerate"] * (not others), True)


@pytest.mark.parametrize("ignored", [0, -100])
def test_a_loss_that_ignores_a_class(tmp_path, ignored):
    def loss(outputs, labels, num_items_in_batch=None):
        return nn.functional.cross_entropy(outputs.logits, labels, ignore_index=ignored)

    report = kit.train(job(tmp_path, compute_loss_func=loss))
    assert (kit.loud(report), "labels-degenerate" in report.checked) == (["labels-degenerate"] * (ignored == 0), True)


IMAGES = {
    "healthy": (lambda image, i: (image - 0.5) / 0.5, None),
    "a few dark": (lambda image, i: image * (i % 4 > 0), None),
    "rescaled twice": (lambda image, i: (image / 255 - torch.tensor([0.48, 0.45, 0.4])[:, None, None]) / 0.22, "twice"),
    "not rescaled": (lambda image, i: image * 255, "not rescaled"),
    "all one": (lambda image, i: torch.linspace(0, 1, 192).view(3, 8, 8), "identical"),
}


def images(folder, change):
    torch.manual_seed(0)
    rows = [{"pixel_values": change(torch.rand(3, 8, 8), i), "labels": i % 3} for i in range(32)]
    net = kit.model("vit", hf.AutoModelForImageClassification, image_size=8, patch_size=4, num_labels=3)
    return job(folder, net, rows, hf.default_data_collator)


@kit.both_ways
@pytest.mark.parametrize("name", IMAGES)
def test_images(tmp_path, mode, name):
    change, said = IMAGES[name]
    report = kit.judged(images(tmp_path, change), mode)
    if said is None:
        kit.quiet(report, "inputs-degenerate")
    else:
        assert said in kit.only(report, "inputs-degenerate").message


def test_a_check_sees_inputs_that_are_not_finite(tmp_path):
    assert "NaN" in kit.only(kit.judged(images(tmp_path, lambda x, i: x / 0), "check"), "inputs-degenerate").message


@pytest.mark.parametrize("keeps", [4, 9])
def test_a_limit_that_keeps_only_the_shared_instruction(tmp_path, keeps):
    rows = [row | {"input_ids": [50, 51, 52, 53, *row["input_ids"]][:keeps]} for row in kit.topics()]
    report = kit.train(job(tmp_path, rows=rows))
    assert (kit.loud(report), "inputs-degenerate" in report.checked) == (["inputs-degenerate"] * (keeps == 4), True)


@kit.both_ways
@pytest.mark.parametrize(("pad", "aligned"), [(kit.PAD, False), (kit.EOS, False), (kit.EOS, True)])
def test_a_classifier_that_pools_by_another_pad_token(tmp_path, mode, pad, aligned):
    given = {"processing_class": kit.tokenizer()} if aligned else {}
    report = kit.judged(job(tmp_path, kit.classifier("llama", pad_token_id=pad), **given), mode)
    assert ("config-conflict" in kit.loud(report)) == (pad != kit.PAD and not aligned)
    assert "config-conflict" in report.checked


def test_a_problem_type_that_does_not_fit_the_labels(tmp_path):
    finding = kit.warned(job(tmp_path, kit.classifier(problem_type="multi_label_classification")), "config-conflict")
    assert "single_label_classification" in finding.fix


FAULTY_OR_NOT = {
    NAMES_RULE: lambda folder, faulty: job(
        folder, kit.classifier(id2label=dict(enumerate(sorted(NAMES, reverse=faulty)))), named(kit.topics())
    ),
    "labels-degenerate": lambda folder, faulty: job(folder, rows=kit.topics(classes=1 if faulty else 3)),
    "inputs-degenerate": lambda folder, faulty: images(folder, IMAGES["rescaled twice" if faulty else "healthy"][0]),
}


@pytest.mark.quick
@pytest.mark.parametrize("rule", FAULTY_OR_NOT)
def test_each_rule_alone(tmp_path, rule):
    only_the_faulty_run_is_reported(rule, *(FAULTY_OR_NOT[rule](tmp_path, faulty) for faulty in (True, False)))
