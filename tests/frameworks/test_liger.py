"""Liger's real kernels: `make test-frameworks-liger`. It patches Transformers for good, so these have a process."""

import datasets
import pytest
import transformers as hf

import trainguard
from tests import kit
from tests.frameworks import fused
from tests.gpu import kit as gpu

pytestmark = [pytest.mark.frameworks, pytest.mark.gpu]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    liger = pytest.importorskip("liger_kernel.transformers")
    gpu.saved(folder := tmp_path_factory.mktemp("liger"), **fused.SIZES)
    liger.apply_liger_kernel_to_llama(
        fused_linear_cross_entropy=False
    )  # Or the first model would differ from the rest.
    return folder


@pytest.fixture
def build(base, tmp_path, deterministic, too_large_to_copy):
    def build(collator=kit.collate, data=None, cls=hf.Trainer, **args):
        args = {"use_liger_kernel": True, "max_steps": 2} | args
        options = {"processing_class": kit.tokenizer(), "eval_dataset": fused.rows(2, seed=1), "cls": cls}
        return gpu.trainer(tmp_path, gpu.loaded(base), data or fused.rows(), collator, args=args, **options)

    return build


class Subclass(hf.Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


def test_a_healthy_run_is_unchanged_and_judged_in_full(build):
    with fused.launches() as names:
        report = kit.assert_unchanged(lambda: build(**fused.REALISTIC), **gpu.UNTRAINED)
    assert any("cross_entropy" in name for name in names)
    fused.assert_full_strength(report.checked, {entry.rule: entry.reason for entry in report.skipped})


@fused.FAULTS
def test_a_fault_in_the_labels_is_named(build, collator, rule, severity):
    fused.assert_named(build(collator), rule, severity)


def test_empty_labels_are_named_and_so_is_the_nan_that_they_lead_to(build):
    guard = kit.guard(built := build(fused.empty), **gpu.UNTRAINED)
    with pytest.raises(trainguard.TrainGuardError, match="all labels of this step are -100"):
        built.train()
    assert sorted(kit.loud(guard.report)) == ["nonfinite-update", "nothing-supervised"]


def test_a_bad_id_or_label_reaches_no_kernel(build):
    built = build(data=fused.with_bad_id(), per_device_train_batch_size=8)
    assert fused.assert_stopped_before_any_kernel(built, "token-id-out-of-range").rows == (5,)
    fused.assert_stopped_before_any_kernel(build(fused.bad_label), "label-out-of-range")


def test_under_a_trainer_with_its_own_loss(build):
    assert "label-shift" in kit.assert_unchanged(lambda: build(cls=Subclass), **gpu.UNTRAINED).checked
    fused.assert_named(build(fused.shifted, cls=Subclass), "label-shift", "warning")
    with fused.launches() as names:
        assert kit.stopped(build(fused.bad_label, cls=Subclass), **gpu.UNTRAINED).rule == "label-out-of-range"
    assert names and not any("cross_entropy" in name for name in names)


def test_under_trl(base, tmp_path, deterministic):
    trl = pytest.importorskip("trl")

    def build(collator=None):
        args = kit.arguments(tmp_path, trl.SFTConfig, use_cpu=False, use_liger_kernel=True, max_steps=2)
        data = datasets.Dataset.from_list(fused.rows())
        return trl.SFTTrainer(gpu.loaded(base), args, collator, data, processing_class=kit.tokenizer())

    assert "label-shift" in kit.assert_unchanged(build, **gpu.UNTRAINED).checked
    fused.assert_named(build(fused.shifted), "label-shift", "error")
    fused.assert_stopped_before_any_kernel(build(fused.bad_label), "label-out-of-range")


def test_a_check_leaves_a_trainer_that_trains(build):
    built = build()
    assert trainguard.check(built).verdict == "pass"
    assert built.train().global_step == 2
