"""Shows whether a leak is real by changing inputs and watching the logits. Shares no code with trainguard."""

from typing import Any

import torch

from sweeps.sizes import FIRST_WORD, VOCAB
from sweeps.tiny import Batch

# A share of the largest logit. Rounding in float32 stays well below it.
TOLERANCE = 1e-5


def logits(model: Any, batch: Batch) -> torch.Tensor:
    torch.manual_seed(0)
    with torch.no_grad():
        return model.eval()(**{key: value.clone() for key, value in batch.items()}).logits


def distance(before: torch.Tensor, after: torch.Tensor) -> float:
    """The largest change, as a share of the largest logit. Logits that the model rules out are ignored."""
    live = before > -1e4
    return float((before - after)[live].abs().max() / before[live].abs().max())


def leaks(model: Any, task: str, batch: Batch) -> dict[str, float]:
    """For each leak rule, how far the logits move that the change should not reach."""
    real = batch["attention_mask"].bool()
    read = batch["labels"] != -100 if task == "seq2seq" else real
    before = logits(model, batch)

    def moved(key: str, changed: torch.Tensor, watched: torch.Tensor) -> float:
        other = FIRST_WORD + (batch[key] + 17) % (VOCAB - FIRST_WORD)
        after = logits(model, {**batch, key: torch.where(changed, other, batch[key])})
        rows, places = watched.shape
        return distance(before[:rows, :places][watched], after[:rows, :places][watched])

    first_row = (torch.arange(len(real)) == 0)[:, None]
    # The last real token stays: some decoders find their start token by it.
    inner = read & read.roll(-1, 1) & (torch.arange(read.shape[1]) < read.shape[1] - 1)
    sizes = {
        "cross-row-leak": max(moved("input_ids", real & row, read & ~row) for row in (first_row, ~first_row)),
        "padding-leak": moved("input_ids", ~real, read),
    }
    if task != "masked":
        late = read.cumsum(1) > 3
        key = "labels" if task == "seq2seq" else "input_ids"
        sizes["future-token-leak"] = moved(key, inner & late, read & ~late)
    return sizes
