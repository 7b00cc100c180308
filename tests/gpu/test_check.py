"""`check` beside a CUDA device, which its forked process cannot use."""

import json
import re

import datasets
import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.gpu import devices
from tests.gpu import kit as gpu
from tests.recipes.parts import trl_trainer

peft, trl = pytest.importorskip("peft"), pytest.importorskip("trl")
pytestmark = pytest.mark.gpu
slow = pytest.mark.slow

SPLIT = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
SPLIT |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}


def lora(net, **options):
    return peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def four_bits(folder):
    pytest.importorskip("bitsandbytes")
    packing = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    return gpu.loaded(folder, quantization_config=packing, dtype=torch.bfloat16)


def plain(folder, net=None, data=None, collator=kit.collate, args=None, **parts):
    evaluated = {"eval_dataset": kit.rows(8, seed=1), "compute_metrics": lambda outputs: {"score": 0}}
    args = {"bf16": True, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 2} | (args or {})
    return gpu.trainer(folder, net, data, collator, args=args, processing_class=kit.tokenizer(), **evaluated | parts)


def of_trl(folder, method, net, **parts):
    texts = kit.texts()
    pairs = [{"prompt": text, "chosen": " w7 w8 </s>", "rejected": " w9 </s>"} for text in texts]
    data = pairs if method == "DPO" else [{"text": f"{text} </s>"} for text in texts]
    kinds = getattr(trl, f"{method}Trainer"), getattr(trl, f"{method}Config")
    args = {"use_cpu": False, "bf16": True, "max_steps": 2}
    return trl_trainer(folder / "run", *kinds, data, net, args=args, **parts)


JOBS = {
    "full": plain,
    "lora": lambda folder: plain(folder, lora(gpu.loaded(folder))),
    "fp16": lambda folder: plain(folder, args={"bf16": False, "fp16": True, "optim": "adamw_torch"}),
    "qlora": lambda folder: plain(folder, lora(four_bits(folder))),
    "flash": lambda folder: plain(
        folder, gpu.loaded(folder, attn_implementation="flash_attention_2", dtype="bfloat16")
    ),
    "sft": lambda folder: of_trl(folder, "SFT", str(gpu.saved(folder)), peft_config=peft.LoraConfig()),
    "sft qlora": lambda folder: of_trl(folder, "SFT", four_bits(folder), peft_config=peft.LoraConfig()),
    "dpo": lambda folder: of_trl(folder, "DPO", gpu.loaded(folder), ref_model=gpu.loaded(folder)),
    "dpo lora": lambda folder: of_trl(folder, "DPO", gpu.loaded(folder), peft_config=peft.LoraConfig()),
    "split": lambda folder: plain(folder, gpu.loaded(folder, device_map=SPLIT)),
    "split lora": lambda folder: plain(folder, lora(gpu.loaded(folder, device_map=SPLIT))),
}
IGNORED = {"ignore": ["first-loss-at-chance", "low-precision-updates-lost"]}


def assert_passes(built):
    before, held = kit.outcome(built), torch.cuda.memory_allocated()
    report = trainguard.check(built, **IGNORED)
    assert (report.verdict, kit.loud(report)) == ("pass", []), report
    assert {entry.rule for entry in set(report.skipped) - report._accounts.live_only} <= {"answers-truncated"}, report
    assert {"memory-would-not-fit", "future-token-leak"} <= set(report.checked)
    assert (kit.outcome(built), torch.cuda.memory_allocated()) == (before, held)
    return report._data.plan


@pytest.mark.parametrize("is_large", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize("name", [name if name == "lora" else pytest.param(name, marks=slow) for name in JOBS])
def test_a_healthy_trainer_passes_before_and_after_training(tmp_path, request, deterministic, name, is_large):
    for fixture in ["too_large_to_copy"] * is_large + ["two_devices"] * ("split" in name):
        request.getfixturevalue(fixture)
    unchecked = JOBS[name](tmp_path)
    unchecked.train()
    expected = kit.outcome(unchecked)
    first = assert_passes(built := JOBS[name](tmp_path))
    built.train()
    assert kit.outcome(built) == expected
    assert assert_passes(built).memory.peak == pytest.approx(first.memory.peak, rel=0.02)
    assert any("hub kernels" in each for each in first.assumed)


def with_frozen_new_token(folder):
    net, tokenizer = gpu.loaded(folder), kit.tokenizer()
    tokenizer.add_tokens([hf.AddedToken("w63", special=True)])
    net.get_input_embeddings().weight.data[63] = 0
    data = [{"input_ids": [63, *row["input_ids"]]} for row in kit.rows()]
    return gpu.trainer(folder, lora(net), data, processing_class=tokenizer)


def with_another_reference(folder):
    reference = gpu.loaded(folder)
    reference.get_input_embeddings().weight.data += 1
    return of_trl(folder, "DPO", gpu.loaded(folder), ref_model=reference)


def with_untrained_adapter(folder):
    lora(gpu.loaded(folder)).save_pretrained(folder / "adapter")
    return plain(folder, peft.PeftModel.from_pretrained(gpu.loaded(folder), folder / "adapter", is_trainable=True))


def never_loaded(folder):
    return plain(folder, hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(gpu.saved(folder))))


def shifting(rows):
    batch = kit.collate(rows)
    return batch | {"labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


FAULTS = {
    "new-tokens-frozen": with_frozen_new_token,
    "reference-mismatch": with_another_reference,
    "adapter-not-loaded": with_untrained_adapter,
    "weights-not-loaded": never_loaded,
    "token-id-out-of-range": lambda folder: plain(folder, lora(four_bits(folder)), kit.bad_rows()),
    "label-shift": lambda folder: plain(folder, collator=shifting),
    "eval-would-fail": lambda folder: plain(folder, compute_metrics=lambda outputs: outputs.logits),
}


@pytest.mark.parametrize("rule", [rule if "new" in rule else pytest.param(rule, marks=slow) for rule in FAULTS])
def test_a_fault_is_found(tmp_path, too_large_to_copy, rule):
    report = trainguard.check(FAULTS[rule](tmp_path), **IGNORED)
    assert rule in [finding.rule for finding in report.findings] and report.verdict != "incomplete", report
    devices.assert_usable()


def test_rows_and_class_weights_that_are_on_the_device(tmp_path, too_large_to_copy):
    weights = torch.ones(kit.VOCAB, device="cuda")

    def loss(outputs, labels, num_items_in_batch=None):
        logits = outputs.logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:], weights * torch.ones(1, device="cuda"))

    def collate(rows):
        return {key: value.cuda() for key, value in kit.collate(rows).items()}

    data = [{"input_ids": torch.tensor(row["input_ids"], device="cuda")} for row in kit.rows(300)]
    assert_passes(plain(tmp_path, None, data, collate, compute_loss_func=loss))
    assert weights.is_cuda and data[0]["input_ids"].is_cuda


@slow
def test_a_collator_that_runs_a_model_on_the_device_is_not_blamed(tmp_path):
    teacher = torch.nn.Embedding(kit.VOCAB, 1, device="cuda")

    def collate(rows):
        batch = kit.collate(rows)
        teacher.weight.sum().item()
        return batch

    report = trainguard.check(gpu.trainer(tmp_path, None, None, collate))
    assert (report.verdict, kit.loud(report)) == ("incomplete", []), report
    assert any("a separate process" in entry.reason for entry in report.skipped)


@slow
def test_reward_functions_are_tried(tmp_path, too_large_to_copy):
    args = {"use_cpu": False, "bf16": True, "num_generations": 2, "max_completion_length": 8}
    data, parts = [{"prompt": text} for text in kit.texts()], {"reward_funcs": lambda completions, answer, **_: answer}
    built = trl_trainer(
        tmp_path / "run", trl.GRPOTrainer, trl.GRPOConfig, data, gpu.loaded(tmp_path), None, args, **parts
    )
    assert "answer" in kit.only(report := trainguard.check(built), "reward-function-fails").message
    assert "hub kernels are on" in report._data.plan.assumed[0] and built.model.use_kernels


SCRIPT = """
import torch, transformers as hf, peft
from tests import kit
model = hf.AutoModelForCausalLM.from_pretrained({base!r}, device_map="auto").to("cuda")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
weights = torch.ones(kit.VOCAB).cuda()

def loss(outputs, labels, num_items_in_batch=None):
    return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:].cuda(), weights)

args = hf.TrainingArguments("out", bf16=torch.cuda.is_bf16_supported(), report_to="none")
hf.Trainer(model, args, kit.collate, kit.{rows}(), processing_class=kit.tokenizer(), compute_loss_func=loss).train()
"""


@slow
@pytest.mark.parametrize("target", ["rows.py", "bad_rows.py", "job.json"])
def test_the_command_on_a_machine_with_a_device(tmp_path, target):
    base, path = str(gpu.saved(tmp_path)), tmp_path / target
    if target.endswith(".py"):
        path.write_text(SCRIPT.format(base=base, rows=path.stem))
    else:
        datasets.Dataset.from_dict({"text": kit.texts()}).to_json(tmp_path / "rows.json")
        data = [{"path": "json", "data_files": str(tmp_path / "rows.json")}]
        path.write_text(json.dumps({"model_name_or_path": base, "datasets": data, "use_peft": True}))
    report = json.loads(gpu.in_fresh_process("-m", "trainguard", "check", "--format", "json", path).stdout)
    loud = [each["rule"] for each in report["findings"] if each["severity"] != "note"]
    assert loud == ["token-id-out-of-range"] * ("bad" in target), report
    if not loud:
        assert report["verdict"] == "pass" and "memory-would-not-fit" in report["checked"]
        assert not [each for each in report["skipped"] if re.search("CUDA|accelerator|dry run", each["reason"])]
        assert report["plan"]["memory"]["device_bytes"] == pytest.approx(torch.cuda.mem_get_info()[1], rel=0.03)


@slow
def test_the_sharding_that_accelerate_launches_is_counted(tmp_path, two_devices):
    gpu.saved(tmp_path)
    ended = gpu.launch("-m", "tests.gpu.check_ranks", tmp_path, options=(*gpu.FSDP2, "--fsdp_offload_params=true"))
    assert ended.returncode == 0, ended.stdout
    verdict, text, plan = json.loads((tmp_path / "plan.json").read_text())
    assert verdict == "pass" and "on one GPU of 2 under FSDP" in text, text
    assert plan["memory"]["optimizer_bytes"] == 0 and "FSDP offloads" in plan["memory"]["assumed"][0]
