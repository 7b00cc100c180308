"""The real Unsloth: `make test-frameworks-unsloth`. It patches Transformers, PEFT and TRL for good."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.frameworks import fused
from tests.gpu import kit as gpu
from trainguard.compat.ownership import is_library_model

pytestmark = [pytest.mark.frameworks, pytest.mark.gpu]

SCRIPT = Path(__file__).with_name("unsloth_script.py")
OFFLINE = {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_DISABLE_AUTO_UPDATES": "1", "UNSLOTH_AUTO_INSTALL": "0"}
# Unsloth has code of its own for the first, and generates a changed copy of Transformers' for the second.
KINDS = ("llama", "olmo2")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    if not find_spec("unsloth"):
        pytest.skip("needs Unsloth")
    os.environ.update(OFFLINE)
    return {kind: str(gpu.saved(tmp_path_factory.mktemp(kind), kind, **fused.SIZES)) for kind in KINDS}


@pytest.fixture(scope="module")
def unsloth(bases):
    """The checkpoints are built before it patches the classes."""
    return import_module("unsloth")


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, timeout=1200)
    return done.returncode, done.stdout + done.stderr


def test_an_unedited_script_is_guarded_unchanged_and_verified(bases, tmp_path):
    plain, guarded = tmp_path / "plain", tmp_path / "guarded"
    program = ("tests.emulated_cuda", SCRIPT, bases["llama"])
    status, output = command(*program, plain)
    assert status == 0, output
    status, output = command("trainguard", "run", "--ignore", "first-loss-at-chance", "-m", *program, guarded)
    assert status == 0 and "trainguard pass: no findings" in output, output
    assert "should be imported before" not in output
    files = [{path.relative_to(folder) for path in folder.rglob("*")} for folder in (plain, guarded)]
    assert files[0] == files[1]
    assert len({(folder / "adapter_model.safetensors").read_bytes() for folder in (plain, guarded)}) == 1
    report = kit.saved_report(guarded)
    fused.assert_full_strength(report["checked"], {entry["rule"]: entry["reason"] for entry in report["skipped"]})
    status, output = command("trainguard", "verify", guarded)
    assert status == 0 and "the outputs on 1 row" in output, output


def test_a_check_of_the_script_says_what_to_do_instead(bases, tmp_path):
    status, output = command("trainguard", "check", SCRIPT, bases["llama"], tmp_path)
    assert status == 2 and "Traceback" not in output, output
    assert "unsloth_script.py:3: a script that uses Unsloth cannot be checked" in output and "trainguard run" in output


def test_a_script_that_can_do_without_it_is_checked_without(bases, tmp_path):
    lines = ("import contextlib", "with contextlib.suppress(ImportError): import unsloth", "from tests import kit")
    (script := tmp_path / "train.py").write_text("\n".join([*lines, "kit.trainer('out').train()"]))
    status, output = command("trainguard", "check", "--format", "json", script)
    assert status == 0 and "the check ran without them: Unsloth" in output, output


@pytest.fixture
def load(unsloth, bases, deterministic, too_large_to_copy):
    def load(kind="llama", **options):
        options = {"max_seq_length": 64, "dtype": torch.float16, "load_in_4bit": False} | options
        model, tokenizer = unsloth.FastLanguageModel.from_pretrained(bases[kind], **options)
        return unsloth.FastLanguageModel.get_peft_model(model, r=8), tokenizer

    return load


@pytest.fixture
def build(load, tmp_path):
    def build(collator=None, data=None, kind="llama", options=None, **args):
        trl, (model, tokenizer) = import_module("trl"), load(kind, **options or {})
        usual = {"use_cpu": False, "fp16": True, "optim": "adamw_torch", "max_steps": 2, "dataset_num_proc": 1}
        args = kit.arguments(
            tmp_path, trl.SFTConfig, **usual | {"gradient_accumulation_steps": 1, "warmup_steps": 0} | args
        )
        train, test = map(datasets.Dataset.from_list, (data or fused.rows(), fused.rows(2, seed=1)))
        return trl.SFTTrainer(model, args, collator, train, test, tokenizer)

    return build


@pytest.mark.parametrize("collator", [None, kit.collate], ids=["padding-free", "padded"])
def test_a_healthy_run_is_unchanged(build, collator):
    args = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "eval_strategy": "steps"}
    with fused.launches() as names:
        report = kit.assert_unchanged(lambda: build(collator, eval_steps=2, **args), **gpu.UNTRAINED)
    assert names and {"label-shift", "nothing-supervised", "eval-would-fail"} <= set(report.checked), report.skipped


@fused.FAULTS
def test_a_fault_in_the_labels_is_named(build, collator, rule, severity):
    fused.assert_named(build(collator), rule, severity)


def test_empty_labels_are_named(build):
    assert kit.stopped(build(fused.empty), **gpu.UNTRAINED).rule == "nothing-supervised"


def test_a_bad_id_or_label_reaches_no_kernel(build):
    built = build(data=fused.with_bad_id(), per_device_train_batch_size=8)
    assert fused.assert_stopped_before_any_kernel(built, "token-id-out-of-range").rows == (5,)
    fused.assert_stopped_before_any_kernel(build(fused.bad_label), "label-out-of-range")


def test_the_callback_in_a_plain_trainer(load, tmp_path):
    guard = trainguard.TrainGuardCallback(**gpu.UNTRAINED)
    built = gpu.trainer(tmp_path, load()[0], fused.rows(), fused.shifted, args={"fp16": True}, callbacks=[guard])
    assert isinstance(built, hf.Trainer)
    with pytest.raises(trainguard.TrainGuardError, match=r"error\[label-shift\]"):
        built.train()


def test_a_check_of_the_trainer(build):
    report = trainguard.check(build(fused.shifted))
    assert (report.verdict, kit.loud(report)) == ("fail", ["label-shift"]), report.skipped
    report = trainguard.check(built := build())
    assert (report.verdict, kit.loud(report)) == ("pass", []), report.skipped
    assert built.train().global_step == 2


def test_four_bit_weights(build):
    kit.assert_unchanged(lambda: build(options={"load_in_4bit": True}), **gpu.UNTRAINED)


def test_a_model_that_it_generates_code_for(build):
    """It comes last, as this patches torch's own layers."""
    built = build(fused.shifted, kind="olmo2")
    assert is_library_model(built.model)
    assert any("unsloth_compiled_module" in type(each).forward.__code__.co_filename for each in built.model.modules())
    fused.assert_named(built, "label-shift", "error")
    wide = {"options": {"dtype": torch.float32}, "fp16": False}  # Its first steps overflow float16, and are skipped.
    kit.assert_unchanged(lambda: build(kit.collate, kind="olmo2", **wide), **gpu.UNTRAINED)
    fused.assert_stopped_before_any_kernel(build(fused.bad_label, kind="olmo2"), "label-out-of-range")
