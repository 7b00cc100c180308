"""Preflight against its baselines: `python -m benchmarks.preflight`. Needs the `trl` extra, and Unix for memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig

ASSETS = Path(__file__).parents[1] / "examples" / "assets"
SEVENTY_BILLION = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TINY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 400}
_LONG = {"packing": True, "packing_strategy": "wrapped", "max_length": 131_072, "per_device_train_batch_size": 1}
COUNTED: dict[str, tuple[int, dict[str, object]]] = {
    "in full": (200, {}),
    "LoRA on all layers at 128k tokens": (600, {"use_peft": True, "lora_target_modules": "all-linear", **_LONG}),
}

PREPARE = """
import sys, datasets, transformers, trl
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("model"))
trl.SFTTrainer(
    model, trl.SFTConfig("out", bf16=False, report_to="none"), train_dataset=datasets.load_dataset("data")["train"],
    processing_class=transformers.AutoTokenizer.from_pretrained("model"),
)
"""
CHECK = ("-m", "trainguard", "check", "recipe.yaml", "--dialect", "trl-sft")


def write_job(folder: Path, sizes: dict[str, int], rows: int, **keys: object) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(ASSETS / "tiny-causal")
    tokenizer.save_pretrained(folder / "model")
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    LlamaConfig(architectures=["LlamaForCausalLM"], **sizes, **ids).save_pretrained(folder / "model")
    text = " ".join((ASSETS / "lighthouse.txt").read_text(encoding="utf-8").split())
    (folder / "data").mkdir()
    lines = (json.dumps({"text": f"{row} {text[row % 1000 :][: 400 + row % 400]}"}) for row in range(rows))
    (folder / "data" / "train.jsonl").write_text("\n".join(lines))
    (folder / "recipe.yaml").write_text(json.dumps({"model_name_or_path": "model", "dataset_name": "data", **keys}))
    return folder


def run(folder: Path, *arguments: str, repeats: int = 2) -> tuple[float, float]:
    """The shortest time and the peak GB of a fresh Python process with an empty dataset cache."""
    results = []
    for _ in range(repeats):
        environment = {**os.environ, "HF_DATASETS_CACHE": tempfile.mkdtemp(dir=folder), "HF_HUB_OFFLINE": "1"}
        with (folder / "log").open("w+") as log:
            started = time.perf_counter()
            child = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=log, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            results.append((time.perf_counter() - started, usage.ru_maxrss / 1e6))
        if status:
            raise SystemExit((folder / "log").read_text())
    return min(results)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        large = write_job(Path(scratch, "large"), SEVENTY_BILLION, 200, use_peft=True, dtype="bfloat16", bf16=True)
        floor, _ = run(large, "-c", "from transformers import Trainer")
        seconds, memory = run(large, *CHECK)
        print(
            f"70B with LoRA: {seconds:.1f} s, {seconds / floor:.2f}x importing Trainer ({floor:.1f} s), {memory:.2f} GB"
        )
        for name, (rows, keys) in COUNTED.items():
            job = write_job(Path(scratch, name), SEVENTY_BILLION, rows, dtype="bfloat16", bf16=True, **keys)
            without, (seconds, memory) = run(job, *CHECK, "--ignore", "memory-would-not-fit"), run(job, *CHECK)
            if "memory: about" not in (job / "log").read_text():
                raise SystemExit((job / "log").read_text())
            print(
                f"70B, {name}: counting its memory adds {seconds - without[0]:.1f} s and {memory - without[1]:.2f} GB"
            )
        text = write_job(Path(scratch, "text"), TINY, 25_000)
        floor, _ = run(text, "-c", PREPARE, repeats=1)
        seconds, _ = run(text, *CHECK, repeats=1)
        print(f"raw text: {seconds:.1f} s, {seconds / floor:.2f}x the run's own preparation ({floor:.1f} s)")


if __name__ == "__main__":
    main()
