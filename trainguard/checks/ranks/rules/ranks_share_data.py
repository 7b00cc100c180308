"""Data-parallel ranks train on the same batches.

Why: the average of equal gradients is that gradient. The extra devices add nothing, and the batch is a fraction of
what the learning rate was chosen for. The first 32 steps are compared, by the rows and contents of their first batch.
Ranks that shuffle or mask the same data each in their own way are not noticed.

Example:
    model, optimizer = accelerator.prepare(model, optimizer)   # the loader is left out

Fix:
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    In a Trainer's own `get_train_dataloader`, return `self.accelerator.prepare(loader)`.

Quiet for: tensor-, context- and sequence-parallel peers, the padded last batch, and data whose rows are all alike.

Reports: https://github.com/lucidrains/denoising-diffusion-pytorch/issues/69,
https://github.com/huggingface/accelerate/issues/1136
"""

from dataclasses import dataclass, field

from trainguard.checks.ranks.facts import SharedBatch
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import listed

# One shared batch may be an epoch's last, filled up with rows that another rank has.
FEWEST_BATCHES = 2
# Fewer rows may be duplicates that met by chance.
FEWEST_ROWS = 8


@dataclass
class Streak:
    last: tuple[int, int] | None = None
    rows: dict[int, int] = field(default_factory=dict)
    """For each different batch of the streak, its size."""
    told: bool = False


RULE = Rule(__name__, __doc__, "warning", state=Streak)


def judge(batch: SharedBatch, setup: Setup, streak: Streak) -> Findings:
    if streak.last != (batch.epoch, batch.turn - 1):
        streak.rows.clear()
    streak.last, streak.rows[batch.digest] = (batch.epoch, batch.turn), batch.rows
    rows = sum(streak.rows.values())
    if not streak.told and len(streak.rows) >= FEWEST_BATCHES and rows >= FEWEST_ROWS:
        streak.told = True
        split = "split the loader" if setup.plain_loop else "pass the loader through accelerator.prepare, or split it"
        yield RULE.warning(
            f"{listed(batch.ranks)} train on the same data: {len(streak.rows)} batches in a row ({rows} rows) were "
            "each given to more than one rank",
            fix=f"{split} by the global rank with a DistributedSampler",
            ranks=batch.ranks,
            evidence={"batches": len(streak.rows), "rows": rows},
        )
