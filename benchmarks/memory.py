"""The counted peak against the measured one, for real-sized recipes with random weights: `python -m benchmarks.memory`.

It needs a GPU of 80 GB, bitsandbytes and Liger. `--tiny` shrinks the models and also runs on a CPU, without the recipes
that only a GPU can train.
"""

import argparse
import gc
import logging
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from datasets import Dataset

import trainguard
from benchmarks.compare.tables import table
from benchmarks.small_step import make_tokenizer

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
    "mixtral 0.6B": ("mixtral", (32_000, 1024, 1792, 12, 16), {_GROUPS: 4}),
}


class Recipe(NamedTuple):
    model: str
    rows: int
    length: int
    options: str = ""
    """Any of `OPTIONS`, and lora, qlora, sft, dpo, and half for weights in bfloat16."""


OPTIONS: dict[str, dict[str, Any]] = {
    "float32": {"bf16": False},
    "checkpointing": {"gradient_checkpointing": True},
    "accumulation": {"gradient_accumulation_steps": 2},
    "liger": {"use_liger_kernel": True},
    "8bit": {"optim": "adamw_bnb_8bit"},
    "adafactor": {"optim": "adafactor"},
    "foreach": {"optim": "adamw_torch"},
}
RECIPES = [
    Recipe("bert 0.1B", 32, 128, "float32"),
    Recipe("bert 0.3B", 32, 512),
    Recipe("gpt2 0.1B", 8, 1024),
    Recipe("gpt2 0.1B", 8, 1024, "checkpointing"),
    Recipe("qwen2 0.5B", 4, 1024),
    Recipe("qwen2 0.5B", 4, 1024, "liger"),
    Recipe("qwen2 0.5B", 4, 1024, "lora half"),
    Recipe("qwen2 0.5B", 4, 1024, "sft"),
    Recipe("qwen2 0.5B", 2, 1024, "dpo"),
    Recipe("llama 1B", 2, 2048, "accumulation"),
    Recipe("llama 1B", 2, 512, "foreach"),
    Recipe("llama 1B", 2, 1024, "8bit half"),
    Recipe("llama 1B", 2, 1024, "adafactor"),
    Recipe("llama 1B", 2, 1024, "dpo lora half checkpointing"),
    Recipe("llama 3B", 4, 768, "lora half"),
    Recipe("llama 3B", 1, 8192, "half checkpointing liger"),
    Recipe("llama 3B", 2, 2048, "qlora half checkpointing"),
    Recipe("llama 8B", 1, 2048, "lora half checkpointing"),
    Recipe("llama 8B", 2, 4096, "qlora half checkpointing sft"),
    Recipe("llama 8B", 1, 2048, "half checkpointing 8bit"),
    Recipe("mixtral 0.6B", 4, 1024, "half"),
    Recipe("mixtral 0.6B", 4, 1024, "checkpointing"),
]
_NEED_A_GPU = {"liger", "8bit", "qlora"}


def make_config(name: str, *, tiny: bool = False) -> Any:
    kind, sizes, more = MODELS[name]
    given = dict(zip(_SIZES, (600, 64, 128, 2, 4) if tiny else sizes, strict=True)) | more
    return hf.AutoConfig.for_model(kind, **given | ({_GROUPS: 2} if tiny and _GROUPS in more else {}))


def make_rows(count: int, length: int) -> list[dict[str, list[int]]]:
    """Every other row is a token shorter, so that batches are padded."""
    ids = np.random.default_rng(0).integers(3, 600, (count, length)).tolist()
    return [{"input_ids": row[at % 2 :]} for at, row in enumerate(ids)]


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def _model(recipe: Recipe, words: set[str], folder: str, *, tiny: bool) -> Any:
    auto: Any = hf.AutoModelForMaskedLM if recipe.model.startswith("bert") else hf.AutoModelForCausalLM
    dtype = torch.bfloat16 if "half" in words else torch.float32
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = auto.from_config(make_config(recipe.model, tiny=tiny), dtype=dtype)
    if "qlora" not in words:
        return model
    model.save_pretrained(folder)
    del model
    packing = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return auto.from_pretrained(folder, quantization_config=packing, dtype=dtype, device_map=0)


def make_trainer(recipe: Recipe, folder: str, *, tiny: bool) -> hf.Trainer:
    import peft
    import trl

    words, on_gpu = set(recipe.options.split()), torch.cuda.is_available()
    model = _model(recipe, words, folder, tiny=tiny)
    if adapts := bool(words & {"lora", "qlora"}):
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    given = {
        "max_steps": 3,
        "bf16": True,
        "use_cpu": not on_gpu,
        "gradient_checkpointing": False,
        "save_strategy": "no",
    }
    given |= {"per_device_train_batch_size": recipe.rows, "report_to": "none", "disable_tqdm": True}
    given |= {key: value for word in words for key, value in OPTIONS.get(word, {}).items()}
    rows, tokenizer = make_rows(8 * recipe.rows, 64 if tiny else recipe.length), make_tokenizer()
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
    """Trains. On the CPU, the profiler tells what torch's allocator hands out beside the weights that are there."""
    if trainer.args.device.type == "cuda":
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


def counted_peak(trainer: hf.Trainer) -> int:
    plan = trainguard.check(trainer, ignore=["layout"])._data.plan
    if plan is None or plan.memory is None:
        raise RuntimeError(f"the memory was not counted: {plan and plan.device}")
    return plan.memory.peak


def compare(recipe: Recipe, tiny: bool) -> tuple[int, int]:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="trainguard-bench-") as folder:
        trainer = make_trainer(recipe, folder, tiny=tiny)
        trainer.remove_callback(hf.PrinterCallback)
        return counted_peak(trainer), measured_peak(trainer)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the rows")
    tiny, on_gpu = parser.parse_args(arguments).tiny, torch.cuda.is_available()
    if not (on_gpu or tiny):
        parser.error("no CUDA device is visible; --tiny tries the benchmark out on the CPU")
    lines, errors = [], []
    for recipe in (each for each in RECIPES if on_gpu or _NEED_A_GPU.isdisjoint(each.options.split())):
        name = [recipe.model, f"{recipe.rows} x {recipe.length}", recipe.options]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if on_gpu else "fork")) as pool:
            try:
                counted, measured = pool.submit(compare, recipe, tiny).result()
            except Exception as error:
                lines.append([*name, "", "", f"failed: {str(error)[:200]!r}"])
                continue
        errors.append(counted / measured - 1)
        lines.append([*name, f"{counted / 2**20:,.1f}", f"{measured / 2**20:,.1f}", f"{errors[-1]:+.1%}"])
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}{', tiny models' * tiny}")
    print(table(["Model", "Batch", "Options", "Counted, MiB", "Measured, MiB", "Error"], lines))
    sizes = [abs(error) for error in errors] or [float("nan")]
    print(f"{len(errors)} of {len(lines)} ran; median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")
    if len(errors) < len(lines):
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
