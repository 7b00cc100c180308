"""`saved-model-differs` for adapters and merged copies."""

import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import trainguard
from tests import kit
from tests.verification import runs
from tests.verification.runs import MODEL, clean, failed, named, rewrite, step_in, undecided
from trainguard.records.weights import adapter_names

peft = pytest.importorskip("peft")

FILE = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    net = runs.lora(runs.base(folder / "base"))
    runs.trained(folder / "run", net, args=runs.SAVING, report_dir=folder / "run" / "_trainguard")
    return folder


@pytest.fixture
def saved(finished, tmp_path):
    return shutil.copytree(finished / "run", tmp_path / "run")


def forget(folder):
    shutil.rmtree(folder / "_trainguard" if (folder / "_trainguard").exists() else kit.run_folder(folder))
    (folder / "training_args.bin").unlink()


def merge(adapter, into, dtype=torch.float32):
    peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().to(dtype).save_pretrained(into)
    return into


def test_an_adapter_its_checkpoint_and_its_merged_copies(saved):
    assert "(an adapter on" in repr(clean(saved))
    assert "step 2" in clean(saved / "checkpoint-2")._summary["record"]
    assert "(a merged model)" in repr(clean(merge(saved, saved / "merged")))
    clean(merge(saved, saved / "half", torch.bfloat16))
    assert str(saved) in clean(merge(saved, saved.parent / "beside"))._summary["record"]
    forget(saved)
    clean(saved, outputs=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merge_that_lost_the_adapter(finished, saved, dtype):
    fresh = runs.lora(hf.AutoModelForCausalLM.from_pretrained(finished / "base")).merge_and_unload().to(dtype)
    fresh.save_pretrained(saved / "merged")
    text = named(saved / "merged")
    assert text.startswith("The adapter is lost") and "4 tensors (model.layers.0.self_attn.q_proj.weight" in text
    # Beside the run, it could as well be the base itself.
    fresh.save_pretrained(beside := saved.parent / "beside")
    assert "without its adapter" in undecided(beside)
    clean(finished / "base", outputs=False)
    assert "The adapter is lost" in named(beside, run=saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_merge_of_an_earlier_step(saved, dtype):
    for adapter, step in ((saved / "checkpoint-2", 2), (saved, 4)):
        net = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=dtype).merge_and_unload()
        net.save_pretrained(merged := saved.parent / f"merged-{step}")
        kit.tokenizer().save_pretrained(merged)
        report = clean(merged)
        assert step_in(report) == step
        assert [each.message for each in report.findings] == ["Not the final model: this is step 2, not step 4"] * (
            step == 2
        )


@pytest.mark.parametrize("fault", ["twice", "one layer"])
def test_a_wrong_merge_that_the_outputs_in_16_bits_do_not_show(finished, saved, fault):
    merged, base = merge(saved, saved / "merged"), load_file(finished / "base/model.safetensors")
    names = list(base) if fault == "twice" else ["model.layers.1.self_attn.q_proj.weight"]
    rewrite(merged / "model.safetensors", lambda x: x | {name: 2 * x[name] - base[name] for name in names})
    rewrite(merged / "model.safetensors", lambda x: {name: tensor.bfloat16() for name, tensor in x.items()})
    report = failed(merged)
    assert f"{4 if fault == 'twice' else 1} of 4 merged layers are not" in kit.only(report, MODEL).message
    assert report._summary["outputs"].startswith("within tolerance")


def test_a_merge_is_compared_where_no_outputs_were_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr("trainguard.records.passes.MAX_PARAMETERS_ON_CPU", 0)
    for name, dora in (("lora", False), ("dora", True)):
        net = runs.base(tmp_path / "base", net=kit.model("gpt2"))
        runs.trained(name, runs.lora(net, use_dora=dora, fan_in_fan_out=True))
        merge(name, f"{name}/merged")
    assert step_in(clean("lora/merged", outputs=False)) == 4
    assert "verify the adapter itself" in undecided("dora/merged")


def test_a_model_saved_with_the_adapters_layers(saved):
    inner = peft.AutoPeftModelForCausalLM.from_pretrained(saved).get_base_model()
    inner.save_pretrained(saved / "whole")
    assert "Save the model that merge_and_unload() returns" in named(saved / "whole")


@pytest.mark.parametrize("with_record", [True, False])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (runs.prefixed("base_model.model."), "get_peft_model is applied twice"),
        (runs.prefixed("_orig_mod."), "`_orig_mod.`"),
        (lambda tensors: {k.replace("layers", "blocks"): v for k, v in tensors.items()}, "keys match nothing"),
        (lambda tensors: {k: v for k, v in tensors.items() if ".0." in k}, "its file lacks 4 tensors"),
    ],
    ids=["twice", "compiled", "renamed", "filtered"],
)
def test_keys_that_match_nothing(saved, change, words, with_record):
    rewrite(saved / FILE, change)
    if not with_record:
        forget(saved)
    assert words in named(saved)


def test_an_adapter_at_its_initial_values(saved):
    rewrite(saved / FILE, lambda tensors: {k: v * ("lora_B" not in k) for k, v in tensors.items()})
    assert "4 of 8 trained tensors" in named(saved)
    forget(saved)
    assert "initial values" in named(saved)


def test_another_base_and_another_scale(saved, tmp_path):
    config = json.loads((saved / "adapter_config.json").read_text())
    (saved / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 256}))
    assert "adapter_config.lora_alpha was 8 in the run and is now 256" in named(saved)
    (saved / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 8.001}))
    assert failed(saved)._summary["outputs"].startswith("within tolerance")
    (other := kit.model()).lm_head.weight.data.neg_()
    runs.base(tmp_path / "other", net=other)
    (saved / "adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": str(tmp_path / "other")})
    )
    text = named(saved)
    assert text.startswith("Wrong base model: the frozen tensor lm_head.weight differs")
    assert f"to {config['base_model_name_or_path']}, not {tmp_path / 'other'}" in text


def test_a_base_that_is_only_a_little_different(tmp_path):
    """Its outputs are within what 16 bits explain."""
    runs.trained(tmp_path / "run", runs.lora(runs.base(tmp_path / "base")), args={"bf16": True})
    clean(tmp_path / "run")
    rewrite(tmp_path / "base/model.safetensors", lambda tensors: {k: v * 1.02 for k, v in tensors.items()})
    text = named(tmp_path / "run")
    assert text.startswith("Wrong base model: 21 frozen tensors") and "Restore the version of" in text


def test_a_merged_copy_next_to_two_runs_is_matched_to_its_run(tmp_path):
    for name, rate in (("first", 1e-2), ("second", 2e-2)):
        runs.trained(
            tmp_path / name, runs.lora(runs.base(tmp_path / "base")), args={"bf16": True, "learning_rate": rate}
        )
    report = clean(merge(tmp_path / "first", tmp_path / "merged"))
    assert str(kit.run_folder(tmp_path / "first")) in report._summary["record"]
    assert report._summary["record"].endswith("; that run trained the weights that this folder has)")


def test_a_resized_embedding(tmp_path):
    net, tokenizer = runs.base(tmp_path / "base"), kit.tokenizer()
    tokenizer.add_tokens(["new"])
    net.resize_token_embeddings(len(tokenizer))
    built = runs.trained(run := tmp_path / "run", runs.lora(net), tokenizer=tokenizer)
    built.model.save_pretrained(run, save_embedding_layers=True)
    clean(run)
    built.model.save_pretrained(run, save_embedding_layers=False)
    assert "model.embed_tokens.weight was resized from 64 to 65 rows" in named(run)
    forget(run)
    assert "save_embedding_layers=True" in named(run)


def test_an_unsaved_row_for_a_new_pad_token_is_no_fault(tmp_path):
    net, tokenizer = runs.base(tmp_path / "base"), kit.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    net.resize_token_embeddings(len(tokenizer))
    built = runs.trained(run := tmp_path / "run", runs.lora(net), tokenizer=tokenizer)
    built.model.save_pretrained(run, save_embedding_layers=False)
    clean(run)


def test_an_embedding_larger_than_loading_makes_it(tmp_path):
    (net := runs.base(tmp_path / "base")).resize_token_embeddings(72)
    runs.trained(tmp_path / "run", runs.lora(net, modules_to_save=["embed_tokens", "lm_head"]))
    assert "resize_token_embeddings(72)" in named(tmp_path / "run")


@pytest.mark.parametrize("task", ["SEQ_CLS", None])
def test_a_new_head(tmp_path, task):
    net = runs.base(tmp_path / "base", hf.AutoModelForSequenceClassification, num_labels=3)
    args = {"remove_unused_columns": False}
    runs.trained(
        run := tmp_path / "run",
        runs.lora(net, task_type=task),
        runs.classified(),
        collator=runs.with_classes,
        args=args,
    )
    if task:
        clean(run)
        forget(run)
        clean(run, [MODEL], outputs=False)
    else:
        assert "modules_to_save=['score']" in named(run)
        forget(run)
        assert "score.weight" in named(run)


def test_a_layer_trained_outside_the_adapter(tmp_path):
    net = runs.lora(runs.base(tmp_path / "base"))
    net.get_base_model().model.norm.requires_grad_(True)
    runs.trained(tmp_path / "run", net)
    assert "changed model.norm.weight outside the adapter" in named(tmp_path / "run")


def test_a_merge_into_a_tied_head(tmp_path):
    net = runs.base(tmp_path / "base", net=kit.model(tie_word_embeddings=True))
    built = runs.trained(run := tmp_path / "run", runs.lora(net, modules_to_save=["lm_head"]))
    clean(run)
    merged = built.model.merge_and_unload()
    merged.config.tie_word_embeddings = False
    merged.save_pretrained(run / "merged")
    clean(run / "merged")
    merged.config.tie_word_embeddings = True
    merged.config.save_pretrained(run / "merged")
    rewrite(run / "merged/model.safetensors", lambda tensors: {k: v for k, v in tensors.items() if "lm_head" not in k})
    assert "Set tie_word_embeddings to false" in named(run / "merged")


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True, target_modules="all-linear"),
        lambda: peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights="pissa", r=2),
        lambda: peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[5, 63]),
        lambda: peft.IA3Config(task_type="CAUSAL_LM"),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["dora", "pissa", "tokens", "ia3", "prompt"],
)
def test_other_methods(tmp_path, config):
    built = runs.trained(run := tmp_path / "run", peft.get_peft_model(runs.base(tmp_path / "base"), config()))
    clean(run)
    if not config().is_prompt_learning:
        built.model.merge_and_unload().save_pretrained(run / "merged")
        clean(run / "merged")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_4_bit_base(tmp_path, kind):
    pytest.importorskip("bitsandbytes")
    net = kit.model(kind, **{"n_embd": 64} if kind == "gpt2" else {"hidden_size": 64, "intermediate_size": 64})
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    runs.trained(tmp_path / "run", runs.lora(runs.base(tmp_path / "base", net=net, quantization_config=config)))
    assert "quantised" in clean(tmp_path / "run")._summary["outputs"]
    assert step_in(clean(merge(tmp_path / "run", tmp_path / "merged", torch.bfloat16))) == 4
    hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base").save_pretrained(tmp_path / "run/lost")
    assert "The adapter is lost" in named(tmp_path / "run/lost")


def test_a_named_adapter_beside_an_idle_one(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM")
    net = peft.get_peft_model(runs.base(tmp_path / "base"), config, adapter_name="policy")
    net.add_adapter("reference", peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    assert adapter_names(net) == adapter_names(net.get_base_model()) == (["policy"], ["reference"])
    runs.trained(run := tmp_path / "run", net)
    clean(run / "policy")
    assert "belongs to the adapter 'policy'" in undecided(run / "reference")


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_the_values_of_a_prompt_are_compared(kind):
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=2)
    runs.trained("out", peft.get_peft_model(runs.base("base"), config))
    clean("out")
    runs.rewrite("out/adapter_model.safetensors", lambda tensors: {name: 1.1 * x for name, x in tensors.items()})
    assert "prompt_embeddings" in named("out")


def test_norms_that_have_stayed_close_to_one_do_not_make_a_run_the_source():
    runs.trained("other", kit.model(), args={"learning_rate": 1e-4}, save=False)
    (net := kit.model()).save_pretrained("unrelated")
    kept = {name: tensor for name, tensor in net.state_dict().items() if "norm" in name}
    runs.rewrite("unrelated/model.safetensors", lambda _: kept)
    assert "other" not in trainguard.verify("unrelated")._summary["record"]
