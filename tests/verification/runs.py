"""Tiny guarded runs that save, and what the tests ask of a verification."""

import re

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import trainguard
from tests import kit

MODEL, INFERENCE = "saved-model-differs", "inference-differs"
SAVING = {"save_strategy": "steps", "save_steps": 2}
# They cost most of a tiny run's time, and have no part in its record.
OTHER_RULES = ["layout", "update", "run", "labels"]


def trained(folder, net=None, data=None, *, tokenizer=None, args=None, report_dir=None, save=True, **kwargs):
    """A guarded run that saves into its output_dir."""
    args = {"learning_rate": 1e-2, **(args or {})}
    built = kit.trainer(folder, net, data, processing_class=tokenizer or kit.tokenizer(), args=args, **kwargs)
    assert kit.train(built, ignore=OTHER_RULES, report_dir=report_dir).verdict == "pass"
    if save:
        built.save_model()
    return built


def base(folder, auto=hf.AutoModelForCausalLM, net=None, **loading):
    (net or kit.model()).save_pretrained(folder)
    kit.tokenizer().save_pretrained(folder)
    return auto.from_pretrained(folder, **loading)


def lora(net, **settings):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(net, peft.LoraConfig(**{"task_type": "CAUSAL_LM", **settings}))


def rewrite(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors), file, {"format": "pt"})


def prefixed(prefix):
    return lambda tensors: {prefix + name: tensor for name, tensor in tensors.items()}


def clean(folder, rules=(MODEL, INFERENCE), *, outputs=True, **settings):
    report = trainguard.verify(folder, **settings)
    assert (report.verdict, kit.loud(report)) == ("pass", []), report
    assert set(rules) <= set(report.checked), report
    assert ("outputs" in report._summary) == outputs, report
    return report


def named(folder, rule=MODEL, verdict=None, **settings):
    """The one finding, as its message and its fix."""
    report = trainguard.verify(folder, **settings)
    assert kit.loud(report) == [rule], report
    assert report.verdict == (verdict or ("fail" if rule == MODEL else "pass")), report
    finding = kit.only(report, rule)
    return f"{finding.message} | {finding.fix}"


def failed(folder):
    report = trainguard.verify(folder)
    assert (report.verdict, kit.loud(report)) == ("fail", [MODEL]), report
    return report


def undecided(folder, rule=MODEL, **settings):
    """Why the verdict is `incomplete`."""
    report = trainguard.verify(folder, **settings)
    assert (report.verdict, kit.loud(report)) == ("incomplete", []), report
    return "; ".join(entry.reason for entry in report.skipped if entry.rule == rule)


def last_line(report):
    return repr(report).splitlines()[-1]


def step_in(report):
    return int(re.search(r"; weights from step (\d+)", last_line(report))[1])


def classified(count=16, classes=3):
    return [{**row, "label": number % classes} for number, row in enumerate(kit.rows(count))]


def with_classes(rows):
    return {**kit.padded(rows), "labels": torch.tensor([row["label"] for row in rows])}
