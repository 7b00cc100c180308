"""A tiny instruction-tuned model, its data, and the same few jobs in the keys of each framework."""

import json
import os
import random
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import yaml

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKEN = "<lookup>"
STEPS = 6
COMMANDS = {"axolotl": "axolotl train", "llamafactory": "llamafactory-cli train", "swift": "swift sft"}

# Axolotl draws the adapter's weights before it sets the seed, so no two of its runs are alike without this.
_SEEDING = """
import torch
from axolotl.integrations.base import BasePlugin

class Plugin(BasePlugin):
    def pre_model_load(self, cfg):
        torch.manual_seed(0)
"""
# ms-swift packs only with flash attention. On a CPU, SDPA keeps the documents apart by their positions too.
_PACKING = """
from swift.arguments import SftArguments

SftArguments._check_padding_free = lambda args: setattr(args, "padding_free", True)
"""
_NOUNS = ["harbour", "meadow", "lantern", "engine", "valley", "garden", "bridge", "winter", "letter", "market"]


def _pairs(opening=""):
    draw = random.Random(0)
    for number in range(64):
        question = f"What comes after {' '.join(draw.choices(_NOUNS, k=draw.randint(1, 3)))} in list {number}?"
        yield (
            question,
            *(
                f"{opening}{word} {' '.join(draw.choices(_NOUNS, k=draw.randint(28, 40)))}."
                for word in ("Then", "Never")
            ),
        )


def _chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_files(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    config = AutoConfig.from_pretrained(TOKENIZER, num_attention_heads=2, num_key_value_heads=2, **sizes)
    model, tokenizer = (
        AutoModelForCausalLM.from_config(config, dtype=torch.float32),
        AutoTokenizer.from_pretrained(TOKENIZER),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    for question, answer, _ in list(_pairs())[:24]:  # A model that is loaded is expected to know something.
        ids = tokenizer(
            tokenizer.apply_chat_template(_chat(question, answer), tokenize=False), return_tensors="pt"
        ).input_ids
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    described = {}
    for name, opening in (("plain", ""), ("added", f"{NEW_TOKEN} ")):
        tokenizer.add_tokens(opening.split())
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        rows = [
            {"messages": _chat(question, good), "rejected_response": bad, "conversation": _chat(question, good)[:1]}
            | {"ask": question, "good": good, "bad": bad, "chosen": _chat("", good)[1], "rejected": _chat("", bad)[1]}
            for question, good, bad in _pairs(opening)
        ]
        files = {
            "chats": ["messages"],
            "pairs": ["ask", "good", "bad"],
            "rejections": ["messages", "rejected_response"],
        }
        for kind, keys in (files | {"turns": ["conversation", "chosen", "rejected"]}).items():
            lines = (json.dumps({key: row[key] for key in keys}) + "\n" for row in rows)
            (folder / f"{name}-{kind}.jsonl").write_text("".join(lines))
        source = {"file_name": f"{name}-pairs.jsonl"}
        described[f"{name}-sft"] = source | {"columns": {"prompt": "ask", "response": "good"}}
        described[f"{name}-dpo"] = source | {
            "ranking": True,
            "columns": {"prompt": "ask", "chosen": "good", "rejected": "bad"},
        }
    (folder / "packing.py").write_text(_PACKING)
    (folder / "seeding.py").write_text(_SEEDING)
    (folder / "dataset_info.json").write_text(json.dumps(described))


def _axolotl(files, name, recipe):
    data = {"path": f"{files}/{name}-chats.jsonl", "ds_type": "json", "type": "chat_template"}
    keys = {"base_model": f"{files}/{name}", "datasets": [data], "dataset_num_proc": 1, "sequence_len": 256}
    keys |= {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True, "micro_batch_size": 2}
    keys |= {"optimizer": "adamw_torch", "bf16": False, "attn_implementation": "sdpa", "plugins": ["seeding.Plugin"]}
    keys |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}
    keys |= {"excess_length_strategy": "truncate", "sample_packing": recipe == "packed", "save_steps": STEPS}
    if recipe == "dpo":
        data |= {
            "path": f"{files}/{name}-turns.jsonl",
            "type": "chat_template.default",
            "field_messages": "conversation",
        }
        keys |= {"rl": "dpo", "chat_template": "tokenizer_default"}
    return keys


def _llamafactory(files, name, recipe):
    stage = "dpo" if recipe == "dpo" else "sft"
    keys = {"model_name_or_path": f"{files}/{name}", "dataset_dir": str(files), "dataset": f"{name}-{stage}"}
    keys |= {"stage": stage, "do_train": True, "finetuning_type": "lora", "lora_rank": 4, "template": "chatml"}
    keys |= {"cutoff_len": 256, "per_device_train_batch_size": 2, "report_to": "none", "overwrite_output_dir": True}
    return keys | {"neat_packing": recipe == "packed", "save_steps": STEPS}


def _swift(files, name, recipe):
    keys = {
        "model": f"{files}/{name}",
        "model_type": "llama",
        "template": "chatml",
        "use_hf": True,
        "check_model": False,
    }
    keys |= {
        "tuner_type": "lora",
        "dataset": f"{files}/{name}-chats.jsonl",
        "torch_dtype": "float32",
        "max_length": 256,
    }
    keys |= {"per_device_train_batch_size": 2, "dataset_num_proc": 1, "add_version": False, "report_to": "none"}
    keys |= {"truncation_strategy": "right", "use_cpu": True, "fp16": False}
    if recipe == "dpo":
        keys |= {"rlhf_type": "dpo", "dataset": f"{files}/{name}-rejections.jsonl"}
    return keys | ({"packing": True, "external_plugins": f"{files}/packing.py"} if recipe == "packed" else {})


_KEYS = {"axolotl": _axolotl, "llamafactory": _llamafactory, "swift": _swift}
LIMIT_KEYS = {"axolotl": "sequence_len", "llamafactory": "cutoff_len", "swift": "max_length"}
TEMPLATE_KEYS = {"axolotl": "chat_template", "llamafactory": "template", "swift": "template"}


@dataclass
class Job:
    framework: str
    recipe: str
    files: Path
    folder: Path

    def write(self, fault=None, **changes):
        keys = _KEYS[self.framework](self.files, "added" if fault == "added token" else "plain", self.recipe)
        keys |= {"max_steps": STEPS, "learning_rate": 1e-3, "gradient_accumulation_steps": 1, "output_dir": "out"}
        keys |= {"dataloader_num_workers": 0}
        if fault == "short limit":
            keys[LIMIT_KEYS[self.framework]] = 56
        if fault == "wrong template":
            keys[TEMPLATE_KEYS[self.framework]] = "llama3"
        (self.folder / "job.yaml").write_text(yaml.safe_dump(keys | changes))

    @property
    def command(self):
        command = COMMANDS[self.framework]
        return [*(command.replace("sft", "rlhf") if self.recipe == "dpo" else command).split(), "job.yaml"]

    def run(self, *words, **variables):
        environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])}
        environment |= {
            "DO_NOT_TRACK": "1",
            "AXOLOTL_DO_NOT_TRACK": "1",
            "WANDB_MODE": "disabled",
            "PYTHONHASHSEED": "0",
        }
        environment |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(self.folder.parent / "datasets"), **variables}
        environment["PYTHONPATH"] = os.pathsep.join([str(self.files), str(Path(__file__).parents[2])])
        return subprocess.run(words, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=900)

    def check(self, *options, **variables):
        done = self.run("trainguard", "check", "--format", "json", *options, "job.yaml", **variables)
        assert done.stdout, done.stderr[-3000:]
        return json.loads(done.stdout)

    def report(self, done):
        paths = sorted(self.folder.glob(".trainguard/*/report.json"))
        assert paths, (done.stdout + done.stderr)[-3000:]
        return json.loads(paths[-1].read_text())

    def weights(self, done):
        """Those of the last checkpoint, after which the output folder is moved out of the next run's way."""
        from safetensors.numpy import load_file

        assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
        saved = load_file(self.folder / "out" / f"checkpoint-{STEPS}" / "adapter_model.safetensors")
        (self.folder / "out").rename(self.folder / f"out-{len(list(self.folder.glob('out-*')))}")
        assert any(values.any() for name, values in saved.items() if "lora_B" in name)
        return {name: values.tobytes() for name, values in saved.items()}

    def contents(self):
        return {path: path.is_file() and path.read_bytes() for path in self.folder.rglob("*")}
