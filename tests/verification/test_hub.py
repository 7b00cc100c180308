"""Real models, as a new user would verify them."""

import json

import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

import trainguard
from benchmarks.records import ASSETS, MODELS
from tests import kit
from tests.verification.runs import INFERENCE, MODEL, clean, named

pytestmark = pytest.mark.hub

SMOL = MODELS["smollm2"][0]


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_has_no_warning(name):
    folder = snapshot_download(MODELS[name][0], allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"])
    clean(folder, [MODEL], outputs=False)


def fine_tuned(folder, new_tokens=()):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    from datasets import Dataset

    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = tokenizer.chat_template.replace("a helpful AI assistant", "a lighthouse keeper")
    net = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    if tokenizer.add_tokens(list(new_tokens)):
        net.resize_token_embeddings(len(tokenizer))
    chats = [json.loads(line) for line in (ASSETS / "keeper-chat.jsonl").read_text().splitlines()]
    args = kit.arguments(folder, trl.SFTConfig, max_steps=2, per_device_train_batch_size=2)
    config = peft.LoraConfig(task_type="CAUSAL_LM")
    built = trl.SFTTrainer(net, args, None, Dataset.from_list(chats), processing_class=tokenizer, peft_config=config)
    trainguard.attach(built)
    built.train()
    built.save_model()
    return built


def test_a_lora_fine_tune_as_adapter_and_merged(tmp_path):
    built = fine_tuned(run := tmp_path / "run")
    clean(run)
    built.model.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    built.processing_class.save_pretrained(merged)
    clean(merged)
    for folder in (run, merged):
        hf.GenerationConfig(eos_token_id=0).save_pretrained(folder)
        assert "trained to end in <|im_end|> (2), but generation stops only at 0" in named(folder, INFERENCE)
        hf.GenerationConfig(eos_token_id=2).save_pretrained(folder)
        hf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
        assert "the chat template renders" in named(folder, INFERENCE)


def test_an_unsaved_resized_embedding(tmp_path):
    built = fine_tuned(tmp_path, ["<lamp>"])
    clean(tmp_path)
    built.model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert "resized from 49,152 to 49,153 rows" in named(tmp_path)
