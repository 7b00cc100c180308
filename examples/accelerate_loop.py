"""A hand-written accelerate loop under `LoopGuard`, with a bug that the guard repairs and names.

python examples/accelerate_loop.py
accelerate launch --config_file configs/accelerate/multi-gpu.yaml examples/accelerate_loop.py
"""

from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DataCollatorWithPadding, set_seed

from trainguard import LoopGuard

ASSETS = Path(__file__).parent / "assets"


def main() -> None:
    accelerator = Accelerator()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(ASSETS / "tiny-causal")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(ASSETS / "tiny-causal"))
    lines = (ASSETS / "lighthouse.txt").read_text(encoding="utf-8").split(".")
    rows = [dict(tokenizer(line, truncation=True, max_length=32)) for line in lines if line.strip()]
    loader = DataLoader(rows, batch_size=4, shuffle=True, collate_fn=DataCollatorWithPadding(tokenizer))  # type: ignore[arg-type, var-annotated]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    guard = LoopGuard(accelerator, model, optimizer, tokenizer)
    model.train()
    for batch in guard.watch(loader):
        labels = batch["input_ids"]  # The bug: this is no copy.
        labels[batch["attention_mask"] == 0] = -100
        loss = model(**batch, labels=labels).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"last loss {loss.item():.2f}, verdict {guard.report.verdict}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
