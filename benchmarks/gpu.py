"""What the guard costs on a GPU, with real-sized models and random weights: `python -m benchmarks.gpu [RECIPE ...]`.

It needs about 60 GB of device memory, as three trainers of one recipe take turns. `--tiny` shrinks the models, and then
it also runs on the emulated device, where only the syncs and the peak of memory mean anything.
"""

import argparse
import gc
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

from benchmarks.small_step import WARM_UP_STEPS, added, collate, step_times
from tests.gpu import devices
from trainguard import TrainGuardCallback

COUNTED_STEPS = 16
"""Host syncs are counted over so many steps after the warm-up, one of which judges the sampled batches."""
_OF_RANDOM_WEIGHTS = ["first-loss-at-chance"]
_TINY = {"vocab_size": 600, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_TINY_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Recipe:
    model_type: str
    sizes: dict[str, Any]
    rows: int
    length: int
    masked: bool = False
    lora: bool = False


def _decoder(vocabulary: int, width: int, inner: int, layers: int, heads: int, groups: int) -> dict[str, Any]:
    sizes = dict(zip((*_TINY, *_TINY_HEADS), (vocabulary, width, inner, layers, heads, groups), strict=True))
    return sizes | {"tie_word_embeddings": True, "use_cache": False}


RECIPES = {
    "bert-base": Recipe("bert", {}, 32, 128, masked=True),
    "lora-0.5b": Recipe("qwen2", _decoder(151_936, 896, 4864, 24, 14, 2), 4, 512, lora=True),
    "full-1b": Recipe("llama", _decoder(128_256, 2048, 8192, 16, 32, 8), 2, 1024),
    "experts-0.6b": Recipe("mixtral", _decoder(32_000, 1024, 1792, 12, 16, 4), 4, 512),
}


@dataclass
class Figures(hf.TrainerCallback):
    """Measured with no other run on the device."""

    syncs_so_far: Callable[[], int]
    began: float = 0.0
    ended: float = 0.0
    peak_bytes: int = 0
    syncs: int = 0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = self.began or time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 1:
            torch.cuda.synchronize()
        if state.global_step in (WARM_UP_STEPS, state.max_steps):
            self.syncs = self.syncs_so_far() - self.syncs
        self.ended = self.ended or time.perf_counter()


def mask_tokens(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    batch = collate(rows)
    chosen = torch.arange(batch["labels"].shape[1]) % 7 == 3
    batch["input_ids"][:, chosen], batch["labels"][:, ~chosen] = 4, -100
    return batch


def make_trainer(recipe: Recipe, steps: int, folder: str, callbacks: list[Any], *, tiny: bool) -> hf.Trainer:
    """The model is saved and then loaded as users load theirs, so that it gets Transformers' hub kernels."""
    config = hf.AutoConfig.for_model(recipe.model_type, **recipe.sizes | (_TINY | _TINY_HEADS if tiny else {}))
    auto, saved = hf.AutoModelForMaskedLM if recipe.masked else hf.AutoModelForCausalLM, Path(folder, recipe.model_type)
    if not saved.exists():
        with torch.device("cuda"):
            auto.from_config(config).save_pretrained(saved)
    model = auto.from_pretrained(saved, device_map={"": 0})
    torch.manual_seed(0)
    if recipe.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    arguments = hf.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=recipe.rows,
        bf16=True,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    ids = np.random.default_rng(0).integers(5, config.vocab_size, (steps * recipe.rows, 16 if tiny else recipe.length))
    rows = [{"input_ids": row} for row in ids.tolist()]
    trainer = hf.Trainer(model, arguments, mask_tokens if recipe.masked else collate, rows, callbacks=callbacks)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def alone(recipe: Recipe, folder: str, guards: list[TrainGuardCallback], *, tiny: bool) -> Figures:
    with devices.counting_syncs() as syncs_so_far:
        figures = Figures(syncs_so_far)
        trainer = make_trainer(recipe, WARM_UP_STEPS + COUNTED_STEPS, folder, [*guards, figures], tiny=tiny)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        trainer.train()
    figures.began, figures.ended = figures.began - started, figures.ended - started
    figures.peak_bytes = torch.cuda.max_memory_allocated()
    return figures


def require_sound(guard: TrainGuardCallback) -> None:
    report = guard.report
    if report.verdict != "pass" or any(finding.severity != "note" for finding in report.findings):
        sys.exit(f"the guarded run is not a healthy one, so its cost says nothing: {report.findings or report.skipped}")


def measure(name: str, steps: int, folder: str, *, tiny: bool) -> None:
    recipe, first, second = RECIPES[name], *(TrainGuardCallback(ignore=_OF_RANDOM_WEIGHTS) for _ in range(2))
    alone(recipe, folder, [], tiny=tiny)  # The first run loads the kernels.
    plain, guarded = alone(recipe, folder, [], tiny=tiny), alone(recipe, folder, [first], tiny=tiny)
    require_sound(first)
    gc.collect()
    trainers = [make_trainer(recipe, WARM_UP_STEPS + steps, folder, each, tiny=tiny) for each in ([], [second], [])]
    before, during, after = step_times(trainers)
    require_sound(second)
    print(f"{name}, unguarded:  {np.median(before) * 1e3:.1f} ms a step (median of {steps})")
    print(f"  the guard adds:     {added((before + after) / 2, during)}")
    print(f"  control, no guard:  {added(before, after)}")
    print(
        f"  the first step:     begins {guarded.began - plain.began:+.2f} s, ends {guarded.ended - plain.ended:+.2f} s"
    )
    more = guarded.peak_bytes - plain.peak_bytes
    print(f"  peak memory:        {plain.peak_bytes / 2**20:,.1f} MiB, and {more:+,} bytes with the guard")
    counts = plain.syncs / COUNTED_STEPS, guarded.syncs / COUNTED_STEPS
    print(f"  host syncs a step:  {counts[0]:.1f}, and {counts[1]:.1f} with the guard")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"any of {', '.join(RECIPES)}; all by default")
    parser.add_argument("--steps", type=int, default=100, help="how many steps are timed")
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the rows")
    options = parser.parse_args(arguments)
    if unknown := set(options.recipes) - RECIPES.keys():
        parser.error(f"there is no recipe {min(unknown)!r}; the recipes are {', '.join(RECIPES)}")
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    if not torch.cuda.is_available():
        parser.error("there is no GPU; to try it out, run `python -m tests.emulated_cuda -m benchmarks.gpu --tiny`")
    device = devices.description()
    print(f"{device}, torch {torch.__version__}, transformers {hf.__version__}{', tiny models' * options.tiny}")
    with tempfile.TemporaryDirectory(prefix="trainguard-bench-") as folder:
        for name in options.recipes or RECIPES:
            measure(name, options.steps, folder, tiny=options.tiny)


if __name__ == "__main__":
    logging.getLogger("trainguard").setLevel(logging.ERROR)
    main(sys.argv[1:])
