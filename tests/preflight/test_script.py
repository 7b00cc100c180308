import textwrap
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers

from tests import kit
from trainguard.core.findings import Report
from trainguard.core.settings import CheckOptions, listed
from trainguard.engine.bad_input import BadInput, Reported
from trainguard.preflight.private_view import check_in_private_view
from trainguard.preflight.script import check_script
from trainguard.preflight.script_settings import command_settings

with suppress(ImportError):  # Or each worker would import them.
    from trl import DPOTrainer, SFTTrainer  # noqa: F401

HEAD = """\
import pickle, sys, torch, transformers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaForCausalLM, Trainer, TrainingArguments
from tests import kit
def build(model, cls=Trainer, data=None, callbacks=None, **args):
    args = TrainingArguments("runs/out", **args)
    return cls(model, args, kit.collate, data or kit.rows(), kit.rows(seed=1), callbacks=callbacks)
"""
LOAD = "model = AutoModelForCausalLM.from_pretrained('model')\n"
BAD_ROWS = "[*kit.rows(), {'input_ids': [5, 6, 64, 2]}]"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # PEFT asks the hub whether a local adapter has a tokenizer.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    kit.model(architectures=["LlamaForCausalLM"]).config.save_pretrained("model")  # No weights: loading any would fail.


def check(body, *arguments, head=HEAD, load_weights=False, select=None, ignore=None):
    Path("train.py").write_text(head + textwrap.dedent(body))
    report = Report()

    def job(reporter):
        check_script("train.py", arguments, False, reporter, None, load_weights)

    try:
        check_in_private_view(
            job, command_settings(listed(select), listed(ignore), CheckOptions()), report, "the check stopped", None
        )
    except BadInput as problem:
        problem.report = report
        raise
    return report


def test_a_gpu_script_passes_and_leaves_nothing():
    before = transformers.Trainer.train, vars(transformers.PreTrainedModel)["from_pretrained"], torch.Tensor.to
    report = check("""
        model = LlamaForCausalLM.from_pretrained(
            "model", device_map={"": torch.cuda.current_device()}, attn_implementation="flash_attention_2",
            attention_dropout=0.25, low_cpu_mem_usage=True,
        ).to("cuda").cuda().to(device="cuda:1", dtype=torch.float32)
        assert model.config.attention_dropout == 0.25
        model.resize_token_embeddings(70)
        model.generate(torch.tensor([[5, 6]]).to("cuda"))[0].tolist()
        trainer = build(model, bf16=True, tf32=True, deepspeed="zero.json", report_to="wandb", push_to_hub=True)
        print(f"{trainer.evaluate()['eval_accuracy']:.2f}")
        pickle.dumps(trainer.evaluate())
        trainer.save_model("runs/out")
        trainer.save_state()
        model.save_pretrained("runs/out")
        trainer.train()
        open("after", "w")
    """)
    assert (report.verdict, kit.loud(report)) == ("pass", [])
    assert report.coverage.rows == 32
    assert sorted(path.name for path in Path().iterdir()) == ["model", "train.py"]
    (off,) = [entry.reason for entry in report.skipped if entry.rule == "script"]
    assert all(name in off for name in ("device_map", "attn_implementation", "tf32", "deepspeed"))
    assert before == (
        transformers.Trainer.train,
        vars(transformers.PreTrainedModel)["from_pretrained"],
        torch.Tensor.to,
    )


def test_an_8_bit_optimizer_does_not_keep_a_custom_step_from_being_run():
    pytest.importorskip("bitsandbytes")
    own = """
class Own(Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)
build(model, Own, optim="adamw_bnb_8bit").train()
"""
    report = check(LOAD + own)
    assert report.verdict == "pass" and "noncontiguous-view" in report.checked, report.skipped


def test_a_custom_train_method_is_not_run(capfd):
    report = check(f"""
        class Own(Trainer):
            def train(self):
                print("TRAINED")
        {LOAD}
        build(model, Own, {BAD_ROWS}).train()
    """)
    assert kit.only(report, "token-id-out-of-range").rows == (16,)
    assert "TRAINED" not in capfd.readouterr().err


def test_the_script_sees_its_own_output_folder():
    own = "trainer = build(model)\nassert trainer.args.output_dir == 'runs/out' and os.path.isdir('runs/out')\n"
    assert check(f"import os\n{LOAD}{own}trainer.train()").verdict == "pass"


@pytest.mark.parametrize("call", ["'old/checkpoint-5'", "resume_from_checkpoint=Path('old/checkpoint-5')", "True"])
def test_the_checkpoint_that_train_is_given_is_judged(call):
    for folder in ("old", "runs/out"):
        Path(folder, "checkpoint-5").mkdir(parents=True)
        Path(folder, "checkpoint-5/model.safetensors").write_text("cut off")
    report = check(f"from pathlib import Path\n{LOAD}build(model).train({call})")
    assert "checkpoint-5" in kit.only(report, "checkpoint-not-resumable").message


def test_a_checkpoint_that_train_is_not_given_is_not_resumed():
    report = check(f"{LOAD}build(model, resume_from_checkpoint='absent').train()")
    assert report.verdict == "pass" and "resume-mismatch" in [entry.rule for entry in report.not_applicable]


@pytest.mark.parametrize(("kind", "bits", "layer"), [("llama", 4, "Linear4bit"), ("gpt2", 8, "Linear8bitLt")])
def test_lora_targets_can_be_picked_by_their_quantized_class(kind, bits, layer):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")
    kit.model(kind).config.save_pretrained("model")
    expected = {"llama": "down_proj gate_proj k_proj o_proj q_proj up_proj v_proj", "gpt2": "c_attn c_fc c_proj"}
    report = check(f"""
        import bitsandbytes as bnb, peft
        quantization = BitsAndBytesConfig(load_in_{bits}bit=True)
        model = AutoModelForCausalLM.from_pretrained("model", quantization_config=quantization)
        layers = [name for name, each in model.named_modules() if isinstance(each, bnb.nn.{layer})]
        names = sorted({{name.split(".")[-1] for name in layers}})
        assert names == {expected[kind].split()}, names
        model = peft.prepare_model_for_kbit_training(model)
        build(peft.get_peft_model(model, peft.LoraConfig(target_modules=names, task_type="CAUSAL_LM"))).train()
    """)
    assert (report.verdict, kit.loud(report)) == ("pass", [])
    assert "noncontiguous-view" in report.checked


def test_the_scripts_own_guard_settings_hold():
    script = (
        LOAD
        + f"import trainguard\nbuild(model, data={BAD_ROWS}, callbacks=[trainguard.TrainGuardCallback(%s)]).train()"
    )
    assert "token-id-out-of-range" in kit.loud(check(script % ""))
    assert "token-id-out-of-range" not in kit.loud(
        check(script % "ignore=['token-id-out-of-range']", ignore=["update"])
    )
    assert check(script % "severity={'token-id-out-of-range': 'note'}").findings[0].severity == "note"
    assert "token-id-out-of-range" not in kit.loud(check(script % "ignore=[]", ignore=["batch"]))


def test_the_scripts_own_guard_settings_come_before_pyproject():
    Path("pyproject.toml").write_text("[tool.trainguard]\nignore = ['batch']\nseverity.token-id-out-of-range = 'note'")
    guard = "trainguard.TrainGuardCallback(ignore=[], severity={'token-id-out-of-range': 'warning'})"
    report = check(LOAD + f"import trainguard\nbuild(model, data={BAD_ROWS}, callbacks=[{guard}]).train()")
    assert kit.only(report, "token-id-out-of-range").severity == "warning"


def test_the_flags_reach_a_custom_rule_of_the_scripts_guard():
    script = f"""
        import trainguard
        rules = [trainguard.rule(name)(lambda context: "Found") for name in ("team/one", "team/two")]
        {LOAD}
        build(model, callbacks=[trainguard.TrainGuardCallback(rules=rules)]).train()
    """
    assert set(kit.loud(check(script, ignore=["team/one"]))) == {"team/two"}
    assert set(kit.loud(check(script, select=["team/one"]))) == {"team/one"}


RANGE = "token-id-out-of-range"


@pytest.mark.parametrize(
    ("stored", "guard", "select", "verdict"),
    [
        ("", f"select=['{RANGE}']", None, "fail"),
        ("select = ['config']", f"select=['{RANGE}']", None, "fail"),
        ("", "select=['config']", [RANGE], "fail"),
        ("", "rules=[always]", ["config"], "pass"),
        ("", f"ignore=['{RANGE}']", [RANGE], "incomplete"),
    ],
)
def test_select_with_the_scripts_guard(stored, guard, select, verdict):
    Path("pyproject.toml").write_text(f"[tool.trainguard]\n{stored}")
    script = f"""
        import trainguard
        @trainguard.rule("team/always", on="batch")
        def always(batch):
            yield trainguard.Finding(message="Found")
        {LOAD}
        build(model, data={BAD_ROWS}, callbacks=[trainguard.TrainGuardCallback({guard})]).train()
    """
    report = check(script, select=select)
    assert (report.verdict, kit.loud(report)) == (verdict, [RANGE] if verdict == "fail" else [])


@pytest.mark.parametrize(
    "load",
    [
        "peft.get_peft_model(peft.prepare_model_for_kbit_training(base), peft.LoraConfig(task_type='CAUSAL_LM'))",
        "peft.PeftModel.from_pretrained(base, 'adapter', is_trainable=True)",
        "peft.AutoPeftModelForCausalLM.from_pretrained('adapter', is_trainable=True)",
        "base; base.load_adapter('adapter', is_trainable=True)",
    ],
)
def test_quantised_models_and_adapters(load):
    peft = pytest.importorskip("peft")
    peft.LoraConfig(task_type="CAUSAL_LM", base_model_name_or_path="model", target_modules=["q_proj"]).save_pretrained(
        "adapter"
    )
    report = check(f"""
        import peft
        quantised = BitsAndBytesConfig(load_in_4bit=True)
        base = AutoModelForCausalLM.from_pretrained("model", quantization_config=quantised, dtype=torch.bfloat16)
        model = {load}
        assert all(("lora" in name) == weight.requires_grad for name, weight in model.named_parameters())
        build(model.to("cuda")).train()
    """)
    assert report.verdict == "pass", report


@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "LlamaForCausalLM"])
def test_an_adapter_folder_loads_as_it_does_with_weights(loader):
    peft = pytest.importorskip("peft")
    kit.model().save_pretrained("model")
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained("adapter")
    real = getattr(transformers, loader).from_pretrained("adapter")
    check(f"""
        model = {loader}.from_pretrained("adapter")
        found = {{name: weight.requires_grad for name, weight in model.named_parameters()}}
        assert found == { ({name: weight.requires_grad for name, weight in real.named_parameters()}) }
        build(model).train()
    """)


def test_a_trl_trainer_precomputes_nothing():
    pytest.importorskip("trl")
    kit.tokenizer().save_pretrained("model")
    report = check("""
        import datasets, trl
        pairs = {"prompt": kit.texts(), "chosen": kit.texts(seed=1), "rejected": kit.texts(seed=2)}
        pairs["prompt"] = [text + " " for text in pairs["prompt"]]
        args = trl.DPOConfig("runs/out", precompute_ref_log_probs=True, max_length=32)
        trl.DPOTrainer("model", args=args, train_dataset=datasets.Dataset.from_dict(pairs)).train()
    """)
    assert report.verdict == "pass", report
    assert not Path("runs").exists()


def test_weights_are_loaded_on_request():
    kit.model().save_pretrained("model")
    script = LOAD + "model.lm_head.weight.sum().item()\nbuild(model.cuda()).train()"
    with pytest.raises(BadInput, match=r"train.py:8: .*--load-weights"):
        check(script)
    assert check(script, load_weights=True).verdict == "pass"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = 1", "train.py: the script never trains: .* built no Trainer"),
        ("import sys\nsys.exit(3)", "train.py:2: .* exited with status 3"),
        ("import argparse\nargparse.ArgumentParser().parse_args(['-x'])", "train.py:2: .* status 2"),
        ("import json\n\njson.loads('{')", "train.py:3: .*JSONDecodeError"),
        ("x = 1\ndef f(:", "train.py:2: .*SyntaxError"),
        ("import absent_package", "train.py:1: .*No module named 'absent_package'"),
    ],
)
def test_a_script_that_does_not_train_is_explained(body, message):
    with pytest.raises(BadInput, match=message):
        check(body, head="")


def test_a_missing_torch_symbol_is_a_stale_extension():
    with pytest.raises(Reported) as raised:
        check("raise ImportError('/x/fused.so: undefined symbol: _ZN3c104cuda9SetDeviceEi')", head="")
    assert kit.only(raised.value.report, "stale-extension").location == "train.py:1"


def test_packing_is_not_blamed_for_the_kernel_that_was_switched_off():
    script = """
        model = AutoModelForCausalLM.from_pretrained("model", attn_implementation=%r)
        trainer = build(model, per_device_train_batch_size=2)
        flattening = transformers.DataCollatorWithFlattening
        trainer.data_collator = flattening(return_position_ids=False, return_flash_attn_kwargs=True)
        trainer.train()
    """
    assert "packed-sample-leak" in kit.loud(check(script % "eager"))
    report = check(script % "flash_attention_2")
    assert "packed-sample-leak" not in kit.loud(report)
    assert "packed-sample-leak" in [entry.rule for entry in report.skipped]


def test_activation_offloading_is_switched_off():
    pytest.importorskip("trl")
    kit.tokenizer().save_pretrained("model")
    report = check("""
        import datasets, trl
        args = trl.SFTConfig("runs/out", activation_offloading=True, max_length=32)
        trl.SFTTrainer("model", args, train_dataset=datasets.Dataset.from_dict({"text": kit.texts()})).train()
    """)
    assert report.verdict == "pass", report
    assert any("activation_offloading" in entry.reason for entry in report.skipped)


def test_the_folder_that_is_judged_is_the_scripts_own():
    Path("runs").write_text("a file")
    assert "runs/out" in kit.only(check(LOAD + "build(model).train()"), "save-would-fail").message
