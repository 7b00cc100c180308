"""What the tests of Liger and Unsloth share. Triton's interpreter is slow, so everything is as small as it can be."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn import functional as F

from tests import kit
from tests.gpu import kit as gpu
from trainguard.core.catalogue import catalogue

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "head_dim": 16, "attention_dropout": 0.0, "max_position_embeddings": 64}
REALISTIC = {"max_steps": 20, "per_device_train_batch_size": 2, "eval_strategy": "steps", "eval_steps": 10}
REALISTIC |= {"save_strategy": "steps", "save_steps": 10}


def rows(count=8, seed=0):
    return kit.rows(count, 4, 7, seed)


def with_bad_id():
    data = rows()
    data[5]["input_ids"][2] = 999
    return data


def aliasing(features):
    batch = kit.padded(features)
    labels = batch["input_ids"]
    labels[labels == kit.PAD] = -100
    return batch | {"labels": labels}


def relabelled(change):
    return lambda features: (batch := kit.collate(features)) | {"labels": change(batch["labels"], batch["input_ids"])}


shifted = relabelled(lambda labels, ids: F.pad(labels[:, 1:], (0, 1), value=-100))
empty = relabelled(lambda labels, ids: torch.full_like(labels, -100))
bad_label = relabelled(lambda labels, ids: labels.index_fill(1, torch.tensor([2]), 999))
FAULTS = pytest.mark.parametrize(
    ("collator", "rule", "severity"),
    [
        (aliasing, "labels-alias-inputs", "warning"),
        (shifted, "label-shift", "error"),
        (relabelled(lambda labels, ids: ids.clone()), "padding-in-loss", "warning"),
    ],
    ids=["aliasing", "shifted", "padding"],
)


def assert_named(built, rule, severity):
    if severity == "error":
        assert (finding := kit.stopped(built, **gpu.UNTRAINED)).rule == rule, finding
    else:
        assert kit.loud(report := kit.train(built, **gpu.UNTRAINED)) == [rule], report.findings


@contextmanager
def launches():
    """The names of the Triton kernels that are launched, whether compiled or interpreted."""
    from triton.runtime import KernelInterface

    names, launcher = [], KernelInterface.__getitem__

    def noting(kernel, grid):
        function = kernel
        while not hasattr(function, "__name__"):
            function = function.fn
        names.append(function.__name__)
        return launcher(kernel, grid)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelInterface, "__getitem__", noting)
        yield names


def assert_stopped_before_any_kernel(built, rule):
    """The fault is in the first batch."""
    with launches() as names:
        finding = kit.stopped(built, **gpu.UNTRAINED)
    assert (finding.rule, names) == (rule, [])
    assert torch.ones(2, device="cuda").sum().item() == 2
    return finding


def assert_full_strength(checked, skipped):
    """`skipped` maps rules to reasons."""
    assert len(skipped) <= 2, skipped
    labels = {"label-shift", "padding-in-loss", "nothing-supervised", "stop-token-not-trained", "label-out-of-range"}
    assert {*labels, "token-id-out-of-range", "labels-alias-inputs", "nonfinite-update"} <= set(checked)
    assert not {catalogue()[rule].family for rule in skipped} & {"batch", "labels"}, skipped
