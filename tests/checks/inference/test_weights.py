"""model-not-as-trained, on real runs and loads."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import trainguard
from tests import kit
from tests.checks.inference import runs
from tests.checks.inference.runs import MODEL, assert_quiet, causal, generate, only, program

Classifier = hf.AutoModelForSequenceClassification


@pytest.fixture(scope="module", autouse=True)
def _runs():
    runs.chat_model("lora", lora={})
    runs.classifier("sentiment")
    runs.classifier("rater", runs.Rater())


def adapter(base="base", **options):
    return PeftModel.from_pretrained(causal(base, **options), "lora")


def used(load):
    with program() as outcome:
        generate(load(), hf.AutoTokenizer.from_pretrained("base"))
    return outcome


def classified(load):
    with program() as outcome:
        load()(**hf.AutoTokenizer.from_pretrained("sentiment")("w20 w21", return_tensors="pt"))
    return outcome


def moved_merge(folder, dtype=torch.float32):
    adapter(dtype=dtype).merge_and_unload().save_pretrained(folder)
    return causal(folder, dtype=torch.float32)


def merged_in_place():
    (model := adapter()).merge_adapter()
    return model


WAYS = {
    "adapter": lambda folder: adapter(),
    "bfloat16": lambda folder: adapter(dtype=torch.bfloat16),
    "by transformers": lambda folder: causal("lora"),
    "merged": lambda folder: adapter().merge_and_unload(),
    "merged in place": lambda folder: merged_in_place(),
    "moved merge": moved_merge,
    "moved merge in bfloat16": lambda folder: moved_merge(folder, torch.bfloat16),
}


@pytest.mark.parametrize("way", [pytest.param(way, marks=[pytest.mark.quick] * (way == "adapter")) for way in WAYS])
def test_a_faithful_load_is_recognized_and_quiet(way, tmp_path):
    outcome = used(lambda: WAYS[way](tmp_path))
    assert_quiet(outcome.report)
    assert "compares this LlamaForCausalLM with the run 'lora' (step 8)" in outcome.text


@pytest.mark.quick
def test_the_base_without_its_adapter():
    finding = only(used(lambda: causal("base")).report, MODEL)
    assert finding.message.startswith("The trained adapter is not loaded")
    assert "PeftModel.from_pretrained(base_model, 'lora')" in finding.fix
    assert finding.location.endswith(kit.line_of(runs.generate, "model.generate"))


def test_a_new_adapter_in_place_of_the_trained_one():
    outcome = used(lambda: get_peft_model(causal("base"), LoraConfig.from_pretrained("lora")).eval())
    assert only(outcome.report, MODEL).message.startswith("The adapter is new and untrained")


@pytest.mark.parametrize("calls", [1, 6, 40])
@pytest.mark.parametrize("way", ["loaded later", "loaded before", "disabled"])
def test_the_base_beside_the_trained_model_is_quiet(way, calls):
    with program() as outcome, torch.no_grad():
        tok, base = hf.AutoTokenizer.from_pretrained("lora"), causal("base")
        inputs = runs.encoded(tok, [runs.chat(tok, "w20")])
        tuned = None if way == "loaded later" else adapter()
        with tuned.disable_adapter() if way == "disabled" else torch.no_grad():
            for _ in range(calls):
                (tuned if way == "disabled" else base)(**inputs)
        (tuned or PeftModel.from_pretrained(base, "lora"))(**inputs)
    assert_quiet(outcome.report, [runs.SETUP] if calls == 40 else runs.RULES)


def test_the_base_in_use_while_the_trained_model_is_only_loaded():
    with program() as outcome:
        unused = adapter()
        generate(causal("base"), hf.AutoTokenizer.from_pretrained("lora"))
    assert "adapter is not loaded" in only(outcome.report, MODEL).message and unused is not None


def test_the_base_with_other_prompts_is_a_note():
    with program() as outcome:
        generate(causal("base"), hf.AutoTokenizer.from_pretrained("base"), ["<s> w20 w21"])
    assert [(each.rule, each.severity) for each in outcome.report.findings] == [(MODEL, "note")]


def test_another_base(tmp_path):
    other = kit.model(eos_token_id=[kit.EOS, runs.END])
    for weight in other.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    other.save_pretrained(tmp_path)
    assert only(used(lambda: adapter(tmp_path)).report, MODEL).message.startswith(
        "Wrong base model: the run 'lora' was trained"
    )


def test_another_config_shows_in_the_outputs():
    message = only(used(lambda: adapter(rms_norm_eps=0.1)).report, MODEL).message
    assert "rms_norm_eps is 0.1, and was 1e-06" in message and "its outputs differ by" in message


def test_an_edited_scale(tmp_path):
    shutil.copytree("lora", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 64}))
    outcome = used(lambda: PeftModel.from_pretrained(causal("base"), tmp_path))
    assert "lora_alpha is 64, and was 8" in only(outcome.report, MODEL).message


def test_an_adapter_file_without_its_weights(tmp_path):
    shutil.copytree("lora", tmp_path, dirs_exist_ok=True)
    save_file({}, tmp_path / "adapter_model.safetensors")
    outcome = used(lambda: PeftModel.from_pretrained(causal("base"), tmp_path))
    assert "missing from the saved file" in only(outcome.report, MODEL).message


def test_an_unrelated_model_gets_the_checks_that_need_no_record(tmp_path):
    kit.model("gpt2").save_pretrained(tmp_path)
    outcome = used(lambda: causal(tmp_path))
    assert_quiet(outcome.report, [runs.SETUP])
    assert "only the checks that need no record" in outcome.text
    assert {each.rule for each in outcome.report.skipped} == {MODEL, runs.INPUTS}


def test_the_base_of_two_runs_is_not_guessed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.chat_model("first", lora={})
    runs.chat_model("second")
    outcome = used(lambda: causal("base"))
    assert_quiet(outcome.report, [runs.SETUP])
    assert "base model of several runs (second, first)" in outcome.text
    with program() as outcome:
        generate(causal("base"), hf.AutoTokenizer.from_pretrained("first"))
    assert "fine-tuned model of the run 'first'" in only(outcome.report, MODEL).message


@pytest.mark.parametrize("lora", [None, {"use_dora": True}], ids=["full", "dora"])
def test_checkpoints_and_merges_of_other_runs(tmp_path, monkeypatch, lora):
    monkeypatch.chdir(tmp_path)
    runs.chat_model("out", lora=lora, save_strategy="steps", save_steps=2)
    load = (lambda source: PeftModel.from_pretrained(causal("base"), source)) if lora else causal
    reports = {step: used(partial(load, f"out/checkpoint-{step}")).report for step in (2, 6, 8)}
    severities = {step: [each.severity for each in report.findings] for step, report in reports.items()}
    assert severities == {2: ["warning"], 6: ["note"], 8: []}, reports
    shutil.copytree("out/checkpoint-6", "copy")
    assert "from step 6 of 8" in only(used(lambda: load("copy")).report, MODEL).message
    assert (
        "instead of the fine-tuned model of the run 'out'" in only(used(lambda: causal("base")).report, MODEL).message
    )
    if lora:
        outcome = used(lambda: load("out").merge_and_unload())
        assert_quiet(outcome.report, [runs.INPUTS, runs.SETUP])


@pytest.mark.parametrize("resumes", [True, False])
def test_a_saved_model_that_later_training_did_not_replace(tmp_path, monkeypatch, resumes):
    monkeypatch.chdir(tmp_path)
    runs.chat_model("out", save_strategy="steps", save_steps=8)
    runs.chat_model("out", max_steps=16, saves=False, resumes=resumes)
    words = "from step 8 of 16 of the run 'out'" if resumes else "The weights in out are from an earlier run"
    assert words in only(used(lambda: causal("out")).report, MODEL).message


def test_an_adapter_on_its_own_merge(tmp_path):
    moved_merge(tmp_path)
    assert only(used(lambda: adapter(tmp_path)).report, MODEL).message.startswith("The adapter is applied twice")


def test_a_batch_of_mixed_adapters_is_quiet():
    with program() as outcome:
        generate(adapter(), hf.AutoTokenizer.from_pretrained("lora"), adapter_names=["__base__", "default"])
    assert_quiet(outcome.report)


def test_a_head_of_the_same_shape_for_another_task():
    outcome = classified(lambda: hf.AutoModelForTokenClassification.from_pretrained("sentiment"))
    assert only(outcome.report, MODEL).message.startswith(
        "Wrong model class: the run 'sentiment' trained a BertForSequence"
    )


@kit.needs_transformers_5
def test_a_classifier_with_a_new_head():
    assert_quiet(classified(lambda: Classifier.from_pretrained("sentiment")).report)
    message = only(classified(lambda: Classifier.from_pretrained("bert")).report, MODEL).message
    assert "base model instead of the fine-tuned model of the run 'sentiment'" in message
    wider = classified(lambda: Classifier.from_pretrained("sentiment", num_labels=3, ignore_mismatched_sizes=True))
    assert only(wider.report, MODEL).message.startswith("The head is random and untrained: classifier")


def test_the_encoder_without_its_head_is_recognized():
    assert_quiet(classified(lambda: hf.AutoModel.from_pretrained("sentiment")).report)


def test_a_model_that_is_built_from_the_saved_config():
    outcome = classified(lambda: Classifier.from_config(hf.AutoConfig.from_pretrained("sentiment")).eval())
    assert "not loaded" in only(outcome.report, MODEL).message


def test_label_names_in_another_order():
    outcome = classified(lambda: Classifier.from_pretrained("sentiment", id2label={0: "high", 1: "low"}))
    assert "id2label has high, low, and the run had low, high" in only(outcome.report, MODEL).message


def test_dynamic_quantization_is_judged_by_its_own_tolerance():
    def load():
        return torch.ao.quantization.quantize_dynamic(Classifier.from_pretrained("sentiment"), {torch.nn.Linear})

    assert_quiet(classified(load).report)


@pytest.mark.parametrize("trains_quantized", [False, True])
def test_a_base_in_4_bits(tmp_path, monkeypatch, trains_quantized):
    monkeypatch.chdir(tmp_path)
    quantized = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    runs.chat_model(
        "out",
        lora={},
        sizes={"hidden_size": 64, "intermediate_size": 64},
        loading=quantized if trains_quantized else {},
    )
    for options in (quantized, {}):
        assert_quiet(
            used(partial(lambda given: PeftModel.from_pretrained(causal("base", **given), "out"), options)).report
        )
        assert "adapter is not loaded" in only(used(partial(causal, "base", **options)).report, MODEL).message
    merged = used(lambda: PeftModel.from_pretrained(causal("base"), "out").merge_and_unload())
    assert_quiet(merged.report, [runs.INPUTS, runs.SETUP])


def rater(rename=str, **options):
    model = runs.Rater()
    model.load_state_dict({rename(k): v for k, v in load_file("rater/model.safetensors").items()}, **options)
    return model.eval()


def test_a_custom_module_and_its_state_dict():
    outcome = classified(rater)
    assert_quiet(outcome.report)
    assert "with the run 'rater'" in outcome.text
    assert "the head (head) is random" in only(classified(lambda: runs.Rater().eval()).report, MODEL).message
    lenient = classified(lambda: rater("module.{}".format, strict=False))
    assert "unexpected keys module." in only(lenient.report, MODEL).message


def failed(load, kind=RuntimeError):
    with pytest.raises(kind), program() as outcome:
        load()
    assert outcome.report.verdict == "incomplete"
    return only(outcome.report, MODEL)


def test_a_load_that_raises_for_names_or_shapes():
    assert "the prefix 'module.', and this model's have no prefix" in failed(lambda: rater("module.{}".format)).message
    state = load_file("sentiment/model.safetensors")
    finding = failed(lambda: Classifier.from_pretrained("bert", num_labels=5).load_state_dict(state))
    assert finding.fix == "Build the model with num_labels=2"
    assert "[2] in training" in failed(lambda: Classifier.from_pretrained("sentiment", num_labels=5)).message.replace(
        ", 16", ""
    )


def test_a_load_that_is_retried_is_quiet():
    def load():
        with pytest.raises(RuntimeError):
            rater("module.{}".format)
        return rater()

    assert_quiet(classified(load).report)


@pytest.mark.parametrize(
    ("files", "load", "words"),
    [
        ("config.json", Classifier, "has no config.json"),
        ("model.safetensors", Classifier, "has no weights file"),
        ("tokenizer.json", hf.AutoTokenizer, "has no tokenizer files"),
    ],
)
def test_a_load_that_raises_for_a_missing_file(tmp_path, files, load, words):
    shutil.copytree("sentiment", folder := tmp_path / "copy")
    Path(folder, files).unlink()
    assert words in failed(lambda: load.from_pretrained(folder), (OSError, ValueError)).message


def test_a_load_from_the_file_of_the_weights():
    finding = failed(lambda: Classifier.from_pretrained("sentiment/model.safetensors"), (OSError, ValueError))
    assert finding.fix == "Load from 'sentiment'"


def test_watch_takes_a_named_run_and_a_pipeline():
    pipe = hf.pipeline("text-classification", "sentiment", device="cpu")
    watched = trainguard.watch(pipe, run="sentiment")
    assert watched.report.verdict == "incomplete"
    pipe(["w20 w21"] * 4)
    assert_quiet(watched.report)
    assert watched.report.verdict == "pass"
    watched = trainguard.watch(base := causal("base"))
    generate(base, hf.AutoTokenizer.from_pretrained("base"))
    assert "adapter is not loaded" in only(watched.report, MODEL).message


def test_watch_refuses_bad_arguments():
    with pytest.raises(TypeError, match="takes a PyTorch model or a pipeline, not str"):
        trainguard.watch("sentiment")
    with pytest.raises(ValueError, match="no record found; run= takes"):
        trainguard.watch(causal("base"), run="base")
