"""The peak that `check` counts against the one that training reaches: `python -m benchmarks.memory`.

On a GPU, which needs 80 GB, bitsandbytes and Liger, the models have their real sizes and random weights. Without one
they are small, and train on the emulated CUDA device of the tests. `--tiny` takes small models in any case, and without
a GPU trains them on the CPU.
"""

import argparse
import gc
import logging
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from datasets import Dataset

import trainguard
from benchmarks.compare.tables import table
from benchmarks.small_step import make_tokenizer
from tests import emulated_cuda
from tests.gpu import devices
from trainguard.core.report_data import MemoryUse

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_GROUPS = "num_key_value_heads"
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "bert 0.1B": ("bert", (30_522, 768, 3072, 12, 12), {}),
    "bert 0.3B": ("bert", (30_522, 1024, 4096, 24, 16), {}),
    "gpt2 0.1B": ("gpt2", (50_257, 768, 3072, 12, 12), {}),
    "qwen2 0.5B": ("qwen2", (151_936, 896, 4864, 24, 14), {_GROUPS: 2, "tie_word_embeddings": True}),
    "llama 1B": ("llama", (128_256, 2048, 8192, 16, 32), {_GROUPS: 8, "tie_word_embeddings": True}),
    "llama 3B": ("llama", (128_256, 3072, 8192, 28, 24), {_GROUPS: 8, "tie_word_embeddings": True}),
    "llama 8B": ("llama", (128_256, 4096, 14_336, 32, 32), {_GROUPS: 8}),
    "gemma2 3B": ("gemma2", (256_000, 2304, 9216, 26, 8), {_GROUPS: 4}),
    "qwen3 0.6B": ("qwen3", (151_936, 1024, 3072, 28, 16), {_GROUPS: 8, "tie_word_embeddings": True}),
    "phi3 4B": ("phi3", (32_064, 3072, 8192, 32, 32), {"pad_token_id": 0}),
    "t5 0.2B": ("t5", (32_128, 768, 3072, 12, 12), {"decoder_start_token_id": 0}),
    "mixtral 0.6B": ("mixtral", (32_000, 1024, 1792, 12, 16), {_GROUPS: 4}),
}


class Recipe(NamedTuple):
    model: str
    rows: int
    length: int
    options: str = ""
    """Any of `OPTIONS`, and lora, qlora, sft, dpo, eager, flash, dropout, and half for weights in bfloat16."""


OPTIONS: dict[str, dict[str, Any]] = {
    "float32": {"bf16": False},
    "fp16": {"bf16": False, "fp16": True},
    "checkpointing": {"gradient_checkpointing": True},
    "accumulation": {"gradient_accumulation_steps": 2},
    "liger": {"use_liger_kernel": True},
    "8bit": {"optim": "adamw_bnb_8bit"},
    "adafactor": {"optim": "adafactor"},
    "foreach": {"optim": "adamw_torch"},
}
RECIPES = [
    Recipe("llama 1B", 4, 1024),
    Recipe("llama 1B", 2, 256, "accumulation"),
    Recipe("llama 1B", 4, 1024, "checkpointing accumulation"),
    Recipe("llama 3B", 4, 768, "lora half"),
    Recipe("llama 3B", 2, 512, "lora accumulation"),
    Recipe("llama 8B", 1, 2048, "lora half checkpointing accumulation"),
    Recipe("llama 1B", 2, 1024, "fp16"),
    Recipe("llama 1B", 2, 1024, "eager"),
    Recipe("llama 1B", 2, 1024, "dropout"),
    Recipe("llama 1B", 4, 1024, "flash half"),
    Recipe("llama 1B", 4, 1024, "flash sft lora half"),
    Recipe("gemma2 3B", 2, 1024, "lora half eager"),
    Recipe("qwen3 0.6B", 4, 1024, "fp16 lora checkpointing"),
    Recipe("phi3 4B", 2, 1024, "half"),
    Recipe("t5 0.2B", 8, 512),
    Recipe("bert 0.1B", 32, 128, "float32"),
    Recipe("bert 0.3B", 32, 512),
    Recipe("gpt2 0.1B", 8, 1024),
    Recipe("gpt2 0.1B", 8, 1024, "checkpointing"),
    Recipe("qwen2 0.5B", 4, 1024),
    Recipe("qwen2 0.5B", 4, 1024, "liger"),
    Recipe("qwen2 0.5B", 4, 1024, "lora half"),
    Recipe("qwen2 0.5B", 4, 1024, "sft"),
    Recipe("qwen2 0.5B", 2, 1024, "dpo"),
    Recipe("llama 1B", 2, 512, "foreach"),
    Recipe("llama 1B", 2, 1024, "8bit half"),
    Recipe("llama 1B", 2, 1024, "adafactor"),
    Recipe("llama 1B", 2, 1024, "dpo lora half checkpointing"),
    Recipe("llama 3B", 1, 8192, "half checkpointing liger"),
    Recipe("llama 3B", 2, 2048, "qlora half checkpointing"),
    Recipe("llama 8B", 2, 4096, "qlora half checkpointing sft"),
    Recipe("llama 8B", 1, 2048, "half checkpointing 8bit"),
    Recipe("mixtral 0.6B", 4, 1024, "half"),
    Recipe("mixtral 0.6B", 4, 1024, "checkpointing"),
]
_NEED_A_GPU = {"liger", "8bit", "qlora", "flash", "fp16"}
_SMALL = (1200, 128, 384, 3, 4)


def make_config(name: str, *, tiny: bool = False) -> Any:
    kind, sizes, more = MODELS[name]
    given = dict(zip(_SIZES, _SMALL if tiny else sizes, strict=True)) | more
    if kind == "t5":
        given |= {"d_ff": given["intermediate_size"], "num_decoder_layers": given["num_hidden_layers"]}
    if tiny and kind in ("t5", "gemma2", "qwen3"):
        given["d_kv" if kind == "t5" else "head_dim"] = 32
    return hf.AutoConfig.for_model(kind, **given | ({_GROUPS: 2} if tiny and _GROUPS in more else {}))


def make_rows(count: int, length: int) -> list[dict[str, list[int]]]:
    """Every other row is a token shorter, so that batches are padded."""
    ids = np.random.default_rng(0).integers(3, 600, (count, length)).tolist()
    return [{"input_ids": row[at % 2 :]} for at, row in enumerate(ids)]


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def _model(recipe: Recipe, words: set[str], folder: str, *, tiny: bool) -> Any:
    """Loaded as a checkpoint is, so that it has Transformers' hub kernels."""
    heads = {"bert": hf.AutoModelForMaskedLM, "t5": hf.AutoModelForSeq2SeqLM}
    auto: Any = heads.get(MODELS[recipe.model][0], hf.AutoModelForCausalLM)
    options: dict[str, Any] = {"dtype": torch.bfloat16 if "half" in words else torch.float32}
    if not (saved := Path(folder, "model")).exists():
        config = make_config(recipe.model, tiny=tiny)
        config.update({"attention_dropout": 0.1} if "dropout" in words else {})
        with torch.device("cpu" if tiny else "cuda"):
            auto.from_config(config, **options).save_pretrained(saved)
    for word in words & {"eager", "flash"}:
        options["attn_implementation"] = "flash_attention_2" if word == "flash" else word
    if "qlora" in words:
        packing = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": options["dtype"]}
        options["quantization_config"] = hf.BitsAndBytesConfig(load_in_4bit=True, **packing)
    return auto.from_pretrained(saved, device_map=0 if torch.cuda.is_available() else None, **options)


def _batch(recipe: Recipe, *, tiny: bool) -> tuple[int, int]:
    return (min(recipe.rows, 4), min(recipe.length // 8, 256)) if tiny else (recipe.rows, recipe.length)


def make_trainer(recipe: Recipe, folder: str, *, tiny: bool) -> hf.Trainer:
    import peft
    import trl

    words, on_gpu = set(recipe.options.split()), torch.cuda.is_available()
    model = _model(recipe, words, folder, tiny=tiny)
    if adapts := bool(words & {"lora", "qlora"}):
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    size, length = _batch(recipe, tiny=tiny)
    given = {
        "max_steps": 3,
        "bf16": True,
        "use_cpu": not on_gpu,
        "gradient_checkpointing": False,
        "save_strategy": "no",
    }
    given |= {"per_device_train_batch_size": size, "report_to": "none", "disable_tqdm": True}
    given |= {key: value for word in words for key, value in OPTIONS.get(word, {}).items()}
    rows, tokenizer = make_rows(8 * size, length), make_tokenizer()
    if "sft" in words:
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(folder, max_length=None, **given),
            None,
            Dataset.from_list(rows),
            processing_class=tokenizer,
        )
    if "dpo" not in words:
        return hf.Trainer(model, hf.TrainingArguments(folder, **given), collate, rows)
    texts = [[f" w{token}" for token in row["input_ids"]] for row in rows]
    pairs = [
        {"prompt": "".join(text[:8]), "chosen": "".join(text[8:]), "rejected": "".join(text[9:])} for text in texts
    ]
    reference = None if adapts else _model(recipe, words, folder, tiny=tiny)
    arguments = trl.DPOConfig(folder, max_length=None, **given)
    return trl.DPOTrainer(
        model, reference, arguments, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    )


def measured_peak(trainer: hf.Trainer) -> int:
    """Trains. On the CPU, the profiler gives what torch allocates in addition to the weights."""
    if trainer.args.device.type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
        return torch.cuda.max_memory_allocated()
    gc.collect()  # What an earlier run has left would be released during this one.
    nets: list[Any] = [net for net in (trainer.model, getattr(trainer, "ref_model", None)) if net is not None]
    held = most = sum(each.nbytes for net in nets for each in (*net.parameters(), *net.buffers()))
    profile: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with profile:
        trainer.train()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        most = max(most, held)
    return most


def counted(trainer: hf.Trainer) -> MemoryUse:
    report = trainguard.check(trainer, ignore=["layout"])
    if (plan := report._data.plan) is None or plan.memory is None:
        raise RuntimeError(f"the memory was not counted: {plan.device if plan else report.skipped[-1].reason}")
    return plan.memory


def _held_by_others() -> int:
    """What the device holds before a recipe is built, such as the workspaces of cuBLAS."""
    if not torch.cuda.is_available():
        return 0
    torch.nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda")).sum().backward()
    gc.collect()
    return torch.cuda.memory_allocated()


def count_and_measure(recipe: Recipe, tiny: bool) -> tuple[MemoryUse, int]:
    logging.disable(logging.WARNING)
    before = _held_by_others()
    with tempfile.TemporaryDirectory(prefix="trainguard-bench-") as folder:
        trainer = make_trainer(recipe, folder, tiny=tiny)
        trainer.remove_callback(hf.PrinterCallback)
        return counted(trainer), measured_peak(trainer) - before


def compare(recipe: Recipe, tiny: bool) -> tuple[int, int]:
    memory, measured = count_and_measure(recipe, tiny)
    return memory.peak, measured


def can_run(recipe: Recipe) -> bool:
    words = set(recipe.options.split())
    if not torch.cuda.is_available():
        return _NEED_A_GPU.isdisjoint(words)
    return "liger" not in words or not (emulated_cuda.is_installed() or find_spec("liger_kernel") is None)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the rows")
    parser.add_argument("--first", type=int, metavar="N", help="run only the first N recipes")
    given, on_gpu = parser.parse_args(arguments), torch.cuda.is_available()
    if not (on_gpu or given.tiny):
        if reason := emulated_cuda.obstacle():
            parser.error(f"{reason}; --tiny runs the benchmark on the CPU")
        sys.exit(subprocess.call([sys.executable, "-m", "tests.emulated_cuda", "-m", "benchmarks.memory", *arguments]))
    hf.logging.disable_progress_bar()
    lines, errors, tiny = [], [], given.tiny or emulated_cuda.is_installed()
    for recipe in filter(can_run, RECIPES[: given.first]):
        model = recipe.model.split()[0] if tiny else recipe.model
        name = [model, " x ".join(map(str, _batch(recipe, tiny=tiny))), recipe.options]
        try:
            memory, measured = count_and_measure(recipe, tiny)
        except Exception as error:
            lines.append([*name, "", "", "", f"failed: {str(error)[:200]!r}"])
            continue
        errors.append(memory.peak / measured - 1)
        shares = " / ".join(f"{100 * size / memory.peak:.0f}" for size in memory.parts.values())
        lines.append([*name, shares, f"{memory.peak / 2**20:,.1f}", f"{measured / 2**20:,.1f}", f"{errors[-1]:+.1%}"])
    print(f"On {devices.description() if on_gpu else 'the CPU'}, torch {torch.__version__}{', small models' * tiny}")
    parts = "Weights / gradients / optimizer / activations, %"
    print(table(["Model", "Batch", "Options", parts, "Counted, MiB", "Measured, MiB", "Error"], lines))
    sizes = [abs(error) for error in errors] or [float("nan")]
    print(f"{len(errors)} of {len(lines)} ran; median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")
    if len(errors) < len(lines):
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
