"""Counting predictions costs no sync and no device memory."""

import pytest
import torch

from tests import kit
from tests.checks.results import runs
from tests.gpu import devices

pytestmark = pytest.mark.gpu

RESULTS = ["no-better-than-baseline", "worse-than-before", "metric-disagrees"]
ON_DEVICE = {"use_cpu": False, "max_steps": 4, "eval_steps": 2, "gradient_accumulation_steps": 2}


def cross_entropy(outputs, labels):
    return torch.nn.functional.cross_entropy(outputs.logits.flatten(0, -2), labels.flatten())


@pytest.mark.parametrize(
    ("task", "args", "options"),
    [
        ("classification", {"fp16": True}, {}),
        ("tagging", {"bf16": True}, {"cls": runs.with_loss(cross_entropy)}),
        ("language modeling", {"label_smoothing_factor": 0.1}, {}),
    ],
)
def test_counting_adds_no_sync_and_no_byte(tmp_path, task, args, options):
    def measured(**settings):
        built, reports = runs.trainer(tmp_path, task, args=ON_DEVICE | args, **options), []
        built.eval_dataset = built.eval_dataset[:24]
        with devices.counting_syncs() as syncs:
            peak = devices.peak_of(lambda: reports.append(kit.train(built, **settings)))
            return reports[0], (syncs(), peak, kit.outcome(built))

    (report, cost), (_, without) = measured(), measured(ignore=RESULTS)
    assert cost[:2] == without[:2] and cost[2] == without[2]
    assert {(each.split, each.score.task) for each in runs.counted(report)} == {("train", task), ("eval", task)}
