"""Files that are missing, half-written or left from before."""

import json
import os
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import trainguard
from tests import kit
from tests.verification import runs
from tests.verification.runs import INFERENCE, MODEL, clean, last_line, named, rewrite, step_in, undecided

CHECKPOINT = "checkpoint-incomplete"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    runs.trained(folder, args=runs.SAVING, report_dir=folder / "_trainguard")
    return folder


def test_no_file_of_a_save_can_go_unnoticed(saved):
    """Without the last two, the folder loads as it did."""
    names = {file.name for file in saved.glob("*.json")} - {"generation_config.json", "special_tokens_map.json"}
    assert {"config.json", "tokenizer.json", "tokenizer_config.json"} <= names
    for name in names:
        content = (saved / name).read_bytes()
        (saved / name).unlink()
        report = trainguard.verify(saved)
        assert kit.loud(report), (name, report)
        assert report.verdict == "fail" or name == "tokenizer_config.json", (name, report)
        (saved / name).write_bytes(content)
    clean(saved)


def test_a_config_that_names_no_model(saved):
    (saved / "config.json").write_text("{}")
    assert "cannot build the run's LlamaForCausalLM" in named(saved)


def test_weights_that_are_not_meant_for_from_pretrained(saved):
    (saved / "state").mkdir()
    shutil.copy(saved / "model.safetensors", saved / "state/weights.safetensors")
    clean(saved / "state", [MODEL], outputs=False)
    (saved / "state/weights.safetensors").rename(saved / "state/model.safetensors")
    assert "config.json is missing" in named(saved / "state")
    (saved / "state/random_states_0.pkl").touch()
    clean(saved / "state", [MODEL], outputs=False)


def test_a_tokenizer_that_is_gone(saved):
    hf.AutoModelForCausalLM.from_pretrained(saved).save_pretrained(bare := saved / "bare")
    report = clean(bare)
    assert "The folder has no tokenizer" in kit.only(report, INFERENCE).message
    assert f"the tokenizer of {saved}" in last_line(report)
    (saved / "tokenizer.json").unlink()
    assert "the vocabulary is missing" in named(saved, INFERENCE, "fail")
    (saved / "tokenizer_config.json").unlink()
    assert "although Trainer saved one" in named(saved, INFERENCE, "fail")
    assert "tokenizer not compared" in undecided(bare, INFERENCE)


def test_a_tokenizer_that_loads_and_cannot_encode(saved):
    config = saved / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_max_length": "512"}))
    assert "cannot encode a training text" in named(saved, INFERENCE, "fail")


def test_a_run_that_had_no_tokenizer():
    kit.train(built := kit.trainer("out"), ignore=runs.OTHER_RULES)
    built.save_model()
    assert not clean("out", [MODEL]).findings


def test_a_template_that_is_cut_off():
    runs.base("model")
    kit.tokenizer(chat_template="{% for m in messages %}{{ m.cont").save_pretrained("model")
    assert "truncated or not valid Jinja" in named("model", INFERENCE)


@kit.needs_transformers_5
@pytest.mark.parametrize("recipe", ["speech_seq2seq", "vision_language"])
def test_a_processor_with_a_tokenizer(tmp_path, recipe):
    from tests.recipes.tiny import RECIPES

    def processor(value):
        if recipe == "speech_seq2seq":
            return hf.WhisperProcessor(hf.WhisperFeatureExtractor(feature_size=8, padding_value=value), kit.tokenizer())
        return hf.LlavaProcessor(hf.CLIPImageProcessor(image_mean=[value] * 3), kit.tokenizer(), image_token="<mask>")

    built = RECIPES[recipe](tmp_path)
    built.processing_class = processor(0.0)
    kit.train(built, ignore=runs.OTHER_RULES)
    built.save_model()
    report = clean(tmp_path)
    assert "the tokenizer, the processor" in last_line(report)
    assert f"prompt:    ({'audio' if recipe == 'speech_seq2seq' else 'image'})" in repr(report)
    processor(0.25).save_pretrained(tmp_path)
    assert "The saved processor differs from training" in named(tmp_path, INFERENCE)


def test_a_processor(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    net = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **sizes))
    processor = hf.ViTImageProcessor(size={"height": 8, "width": 8})
    data = [{"pixel_values": torch.randn(3, 8, 8), "labels": number % 2} for number in range(16)]
    built = kit.trainer(out := tmp_path / "out", net, data, None, processing_class=processor)
    kit.train(built, ignore=runs.OTHER_RULES)
    built.save_model()
    assert "the processor" in last_line(clean(out))
    hf.ViTImageProcessor(size=8).save_pretrained(out)
    clean(out)
    hf.ViTImageProcessor(size=8, image_mean=[0.1, 0.2, 0.3]).save_pretrained(out)
    assert "image_mean is [0.1, 0.2, 0.3], but the run had [0.5, 0.5, 0.5]" in named(out, INFERENCE)
    (out / "preprocessor_config.json").unlink()
    assert "The folder has no processor" in named(out, INFERENCE, "fail")


@pytest.mark.parametrize("name", ["run/checkpoint-2", "copy"])
@pytest.mark.parametrize(
    ("file", "size", "words"),
    [
        ("trainer_state.json", None, "is missing"),
        ("trainer_state.json", 40, "is cut"),
        ("optimizer.pt", 2000, "is cut"),
    ],
)
def test_a_half_written_checkpoint(saved, name, file, size, words):
    folder = (saved / "checkpoint-2").rename(saved.parent / name)
    (folder / file).unlink() if size is None else os.truncate(folder / file, size)
    assert f"{file} {words}" in named(folder, CHECKPOINT, "fail")
    assert step_in(clean(folder, ignore=[CHECKPOINT])) == 2


def test_a_checkpoint_without_its_optimizer_is_whole(saved):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (saved / "checkpoint-2" / name).unlink()
    clean(saved / "checkpoint-2", [MODEL, CHECKPOINT])
    (saved / "checkpoint-2/trainer_state.json").unlink()
    assert "trainer_state.json is missing" in named(saved / "checkpoint-2", CHECKPOINT)


def sharded(source, into):
    hf.AutoModelForCausalLM.from_pretrained(source).save_pretrained(into, max_shard_size="10KB")
    kit.tokenizer().save_pretrained(into)
    return sorted(into.glob("model-*"))


def test_shards(saved):
    shards, earlier = sharded(saved, folder := saved / "sharded"), sharded(saved / "checkpoint-2", saved / "earlier")
    clean(folder)
    shutil.copy(earlier[1], shards[1])
    assert "trained tensors differ" in named(folder)
    shards[1].unlink()
    assert f"{shards[1].name}: this weight file is missing" in undecided(folder, "folder")
    (folder / "model.safetensors.index.json").unlink()
    assert "the save did not finish" in undecided(folder, "folder")


def test_an_old_file_that_hides_new_shards(saved):
    sharded(saved, folder := saved / "sharded")
    shutil.copy2(saved / "checkpoint-2/model.safetensors", folder)
    report = trainguard.verify(folder)
    finding = kit.only(report, MODEL)
    assert finding.severity == "warning"
    assert (
        "this is step 2, not step 4" in finding.message
        and "ignores the newer model.safetensors.index" in finding.message
    )


def test_an_old_adapter_beside_a_new_model(tmp_path):
    old = runs.lora(runs.base("base"), init_lora_weights=False, lora_alpha=1e-3)
    runs.trained(out := tmp_path / "out", args={"bf16": True})
    old.save_pretrained(out)
    assert "both a full model and an adapter" in named(out)


def test_a_frozen_tensor_that_changes_few_outputs(tmp_path):
    (net := kit.model()).model.layers[0].requires_grad_(False)
    runs.trained(out := tmp_path / "out", net, args={"bf16": True})
    clean(out)
    name = "model.layers.0.self_attn.k_proj.weight"
    rewrite(out / "model.safetensors", lambda tensors: tensors | {name: tensors[name] * 0})
    assert f"Frozen weights have changed: the frozen tensor {name}" in named(out)
    rewrite(out / "model.safetensors", lambda tensors: {key: x for key, x in tensors.items() if key != name})
    assert f"the folder lacks {name}" in named(out)


@pytest.fixture
def plain(tmp_path):
    runs.trained(tmp_path / "out", kit.PlainLM())
    return tmp_path / "out"


def test_tensors_under_other_names_are_compared_by_their_values(plain):
    rewrite(file := plain / "model.safetensors", lambda tensors: {f"t{i}": x for i, x in enumerate(tensors.values())})
    report = clean(plain, outputs=False)
    assert "checked 8 tensors" in last_line(report) and "under other names" in kit.only(report, MODEL).message
    rewrite(file, lambda tensors: {name: x * 0 for name, x in tensors.items()})
    assert "Not the trained model: the folder lacks 8 tensors" in named(plain)
    rewrite(file, lambda tensors: {"all": torch.cat([x.flatten() for x in tensors.values()])})
    assert "8 trained tensors" in undecided(plain)
    save_file({}, file)
    assert "contains no tensors" in undecided(plain, "folder")


def test_a_head_in_a_separate_file(plain):
    file = plain / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    (plain / "copy").mkdir()
    shutil.copy(file, plain / "copy")
    head = {name: tensors.pop(f"head.{name}") for name in ("weight", "bias")}
    save_file(tensors, file)
    assert "the loaded model lacks 2 tensors" in named(plain)
    torch.save(head, plain / "head.pt")
    assert "may be in head.pt" in undecided(plain)
    assert "checked 8 tensors" in last_line(clean(plain, outputs=False, allow_pickle=True))
    torch.save(head | {"bias": head["bias"] + 1}, plain / "head.pt")
    assert "the loaded model lacks head.bias" in named(plain, allow_pickle=True)
