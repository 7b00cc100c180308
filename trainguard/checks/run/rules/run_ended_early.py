"""Training ends short of its planned steps, and nothing asked it to stop.

Why: when the data runs out the Trainer returns as from a whole run. The model has had fewer steps than planned, and
the learning rate has not finished its decay. A loop of your own is held against its scheduler, once the program or the
`LoopGuard` is gone. If it has evaluated, it may have stopped early on purpose, and gets a note.

Example:
    def __iter__(self):
        return self.generator  # spent after one epoch

Fix: have `__iter__` start afresh each time and `__len__` tell the truth, or lower `max_steps` to what the data holds.

Quiet for: early stopping, time limits, and any other callback that ends the run or an epoch; streams that restart.

Reports: https://github.com/huggingface/transformers/issues/26413, https://github.com/RUC-GSAI/YuLan-IR/issues/5
"""

from trainguard.checks.run.facts.ending import Ending, LoopEnding
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note", suppressed_by=("schedule-misfits-run",))


def judge(ending: Ending, setup: Setup) -> Findings:
    if ending.step >= ending.planned or ending.stop_asked:
        return
    if ending.empty_epoch:
        cause = "the last epoch found no batch in the training data"
        fix = "have the data set's __iter__ start afresh each time, or lower max_steps to what the data holds"
    else:
        cause = "the epochs had fewer batches than the data's length promised"
        fix = "make __len__ of the data set and the sampler agree with what they yield"
    yield RULE.warning(
        f"training ended after {ending.step:,} of {ending.planned:,} planned steps: {cause}",
        fix=fix,
        evidence={"steps": ending.step, "planned": ending.planned},
    )


def judge_loop(ending: LoopEnding, setup: Setup) -> Findings:
    if 2 * ending.position <= ending.length:
        yield RULE.finding(
            "note" if ending.evaluated else "warning",
            f"the loop ended after {ending.position:,} of the {ending.length:,} steps that its learning-rate schedule "
            "is built for, so the rate has not decayed",
            fix="count optimizer steps, not batches, both in the scheduler and in the test that ends the loop",
            location=setup.custom_update,
            evidence={"steps": ending.position, "planned": ending.length},
        )
