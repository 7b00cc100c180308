"""Builds a batch from the prompts of a trainer that generates, as the policy first sees them."""

from collections.abc import Sequence

import numpy as np
import torch

from trainguard.batches.collate import CollatedBatch
from trainguard.core.facts.setup import Setup
from trainguard.inspection.batch import batch_facts


def prompt_batch(prompts: Sequence[Sequence[int]], rows: Sequence[int], setup: Setup) -> CollatedBatch:
    """Padded on the left. The copies of a prompt, one for each completion, count once."""
    places = [at for at, prompt in enumerate(prompts) if not at or prompt != prompts[at - 1]]
    width = max(map(len, prompts))
    ids = np.full((len(places), width), (setup.tokenizer and setup.tokenizer.pad_id) or 0, np.int64)
    mask = np.zeros_like(ids)
    for row, at in enumerate(places):
        start = width - len(prompts[at])
        ids[row, start:], mask[row, start:] = prompts[at], 1
    collated = CollatedBatch()
    collated.inputs = {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}
    collated.batch = batch_facts(collated.inputs, tuple(rows[at] for at in places) if len(rows) == len(prompts) else ())
    collated.saw_rows = True
    return collated
