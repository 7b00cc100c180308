"""The probes and the trial evaluation run Transformers' own code in place of Liger's: `make test-frameworks-liger`."""

import pytest
import torch

import trainguard
from tests import kit
from tests.frameworks import fused
from tests.gpu import kit as gpu
from tests.gpu.test_experiments import PROBES

pytestmark = [pytest.mark.frameworks, pytest.mark.gpu]


@pytest.mark.parametrize("patched", ["instance", "classes", "cross-entropy"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_leak_and_a_broken_metric_are_named(tmp_path, monkeypatch, request, patched, is_large):
    liger = pytest.importorskip("liger_kernel.transformers")
    if is_large:
        request.getfixturevalue("too_large_to_copy")
    kind = "qwen2" if patched == "instance" else "mistral"
    gpu.saved(tmp_path, kind, **fused.SIZES)
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", torch.nn.functional.cross_entropy)
    if patched != "instance":
        is_fused = patched == "classes"
        liger.apply_liger_kernel_to_mistral(cross_entropy=not is_fused, fused_linear_cross_entropy=is_fused)
    net = gpu.loaded(tmp_path, kind)
    net.model.layers[0].self_attn.is_causal = False
    if patched == "instance":
        liger.apply_liger_kernel_to_qwen2(model=net)
    options = {"eval_dataset": fused.rows(2, seed=1), "compute_metrics": lambda result: result.logits}
    built = gpu.trainer(tmp_path, net, kit.rows(4, 6, 6), args={"bf16": True, "eval_strategy": "steps"}, **options)
    built.accelerator.prepare_model(net)  # Its autocast wraps Liger's `forward`.
    report = trainguard.check(built, ignore=["memory-would-not-fit"])
    assert [entry for entry in report.skipped if entry.rule in {*PROBES, "eval-would-fail"}] == []
    assert set(kit.loud(report)) == {"future-token-leak", "eval-would-fail"}
