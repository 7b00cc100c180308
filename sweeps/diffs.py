"""Changes one thing in a tiny chat fine-tune, and checks that `trainguard diff` names it first.

For an upgraded library, install an earlier release with `pip install --no-deps --target DIR "trl<VERSION"`, and pass
`--older DIR`. Exits with 1 on a miss.
"""

import argparse
import contextlib
import io
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import takewhile
from pathlib import Path
from textwrap import indent
from typing import Any

from datasets import Dataset
from transformers import LlamaForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

from sweeps.hard_to_judge import base, words
from trainguard import TrainGuardCallback
from trainguard.core.settings import REPORT_DIR

ROOT = Path(__file__).parents[1]
ROWS, STEPS = 48, 6
OTHER_TEMPLATE = words.CHAT_TEMPLATE.replace("message.role }}", "message.role }} :").replace("assistant", "assistant :")
CHANGES: dict[str, tuple[dict[str, Any], str, str]] = {
    "nothing": ({}, "nothing differs", ""),
    "learning rate": ({"learning_rate": 1e-2}, "settings: learning_rate", "0.001 -> 0.01"),
    "shifted answers": ({"shift": 1}, "data: train targets", "shifted by 1 row"),
    "chat template": ({"template": OTHER_TEMPLATE}, "tokens: chat template", "assistant :"),
    "frozen layer": ({"frozen": True}, "model: trained parameters", "frozen only in B: model.layers.0"),
}
"""The arguments of `train`, how the first difference must begin, and what else it must say."""


def train(
    output: str,
    *,
    learning_rate: float = 1e-3,
    shift: int = 0,
    template: str = words.CHAT_TEMPLATE,
    frozen: bool = False,
) -> None:
    rng = random.Random(0)
    asked = [base.question(rng) for _ in range(ROWS + shift)]
    chats = [
        [{"role": "user", "content": one["text"]}, {"role": "assistant", "content": other["answer"]}]
        for one, other in zip(asked, asked[shift:], strict=False)
    ]
    set_seed(0)
    model, tokenizer = words.llama(LlamaForCausalLM), words.tokenizer(decoder=True)
    model.model.layers[0].requires_grad_(not frozen)
    tokenizer.chat_template = template
    quiet: dict[str, Any] = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    settings = SFTConfig(output, learning_rate=learning_rate, max_steps=STEPS, use_cpu=True, bf16=False, **quiet)
    data = Dataset.from_dict({"messages": chats})
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        SFTTrainer(
            model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[TrainGuardCallback()]
        ).train()


def _python(*arguments: str, first: Path | None = None) -> str:
    """Returns the output. `first` is searched for modules before anything else."""
    path = os.pathsep.join(str(each) for each in (first, ROOT, os.environ.get("PYTHONPATH")) if each)
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(f"`python {' '.join(arguments)}` exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def first_difference(printed: str) -> str:
    """With its indented lines. If no change is listed, the last line."""
    first, *rest = printed.split("\n\n")[1].splitlines()
    if first.startswith("results "):
        return printed.splitlines()[-1]
    return "\n".join([first, *takewhile(lambda line: line.startswith("  "), rest)])


def is_named(change: str, a: str, b: str, start: str, detail: str) -> bool:
    began = time.monotonic()
    found = first_difference(_python("-m", "trainguard", "diff", a, b))
    is_hit = found.startswith(start) and detail in found
    print(
        f"{change}: {'ok' if is_hit else 'MISS'}, {time.monotonic() - began:.1f} s\n{indent(found, '    ')}", flush=True
    )
    return is_hit


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweeps.diffs", description=__doc__)
    parser.add_argument("--older", type=Path, metavar="DIR", help="a folder with an earlier release of a library")
    older = (given := parser.parse_args().older) and given.resolve()
    if older and not any(older.glob("*.dist-info")):
        parser.error(f"no library is installed in {given}")
    logging.disable(logging.WARNING)
    os.environ.pop(REPORT_DIR, None)
    hits = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        train("first")
        for change, (arguments, *expected) in CHANGES.items():
            train(change, **arguments)
            hits.append(is_named(change, "first", change, *expected))
        if older:
            _python("-c", "from sweeps.diffs import train; train('older')", first=older)
            hits.append(is_named("upgraded library", "older", "first", "versions: ", " -> "))
        else:
            print("upgraded library: not run, as it needs --older")
    print(f"{sum(hits)} of {len(hits)} as expected")
    return 0 if all(hits) else 1


if __name__ == "__main__":
    sys.exit(main())
