"""Data-parallel ranks train on the same batches.

Why: the average of equal gradients is that same gradient. The extra devices add nothing, and the effective batch size
is a fraction of what the learning rate was chosen for. The rule compares the first batch of each of the first 32 steps
between ranks, by row numbers and contents. It warns when at least 2 different batches in a row, with at least 8 rows in
all, are shared. Ranks that shuffle or mask the same data differently are not detected.

Example:
    model, optimizer = accelerator.prepare(model, optimizer)   # the loader is left out

Fix:
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    In a custom `get_train_dataloader` of a Trainer, return `self.accelerator.prepare(loader)`.

Quiet for: tensor-, context- and sequence-parallel peers, the padded last batch, and data whose rows are all alike.

Reports: https://github.com/lucidrains/denoising-diffusion-pytorch/issues/69,
https://github.com/huggingface/accelerate/issues/1136
"""

from dataclasses import dataclass, field

from trainguard.checks.ranks.facts import SharedBatch
from trainguard.core.rule import DONE, Findings, Rule, Setup
from trainguard.core.wording import listed

# One shared batch may be an epoch's last, padded with rows that another rank has.
MIN_SHARED_BATCHES = 2
# Fewer rows may be duplicates that coincide by chance.
MIN_SHARED_ROWS = 8


@dataclass
class SharedStreak:
    last: tuple[int, int] | None = None
    rows: dict[int, int] = field(default_factory=dict)
    """For each different batch of the streak, its size."""


RULE = Rule(__name__, __doc__, "warning", state=SharedStreak)


def judge(batch: SharedBatch, setup: Setup, streak: SharedStreak) -> Findings:
    if streak.last != (batch.epoch, batch.turn - 1):
        streak.rows.clear()
    streak.last, streak.rows[batch.digest] = (batch.epoch, batch.turn), batch.rows
    rows = sum(streak.rows.values())
    if len(streak.rows) >= MIN_SHARED_BATCHES and rows >= MIN_SHARED_ROWS:
        split = "Split the loader" if setup.plain_loop else "Pass the loader to accelerator.prepare, or split it"
        yield RULE.warning(
            f"{listed(batch.ranks).capitalize()} train on the same data: {len(streak.rows)} consecutive batches "
            f"({rows} rows) were each given to more than one rank",
            fix=f"{split} by the global rank with a DistributedSampler",
            ranks=batch.ranks,
            evidence={"batches": len(streak.rows), "rows": rows},
        )
        yield DONE
