"""Training ends before its planned number of steps, although nothing asked it to stop.

Why: when the data runs out, Trainer returns as if the run were complete. The model has had fewer steps than planned,
and the learning rate has not finished its decay. A custom loop is reported when the program or the `LoopGuard` ends, if
it got through at most half of its learning rate schedule. If the loop ran an evaluation, it may have stopped early on
purpose, so it gets a note instead of a warning.

Example:
    def __iter__(self):
        return self.generator  # exhausted after one epoch

Fix: return a new iterator from each call of `__iter__`, make `__len__` accurate, or lower `max_steps` to fit the data.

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
        cause = "the training data had no batch left for the last epoch"
        fix = "Make the dataset's __iter__ return a new iterator each time, or lower max_steps to fit the data"
    else:
        cause = "the data yielded fewer batches than its length says"
        fix = "Make __len__ of the dataset and the sampler match what they yield"
    yield RULE.warning(
        f"Training ended early, after {ending.step:,} of {ending.planned:,} planned steps: {cause}",
        fix=fix,
        evidence={"steps": ending.step, "planned": ending.planned},
    )


def judge_loop(ending: LoopEnding, setup: Setup) -> Findings:
    if 2 * ending.position <= ending.length:
        yield RULE.finding(
            "note" if ending.evaluated else "warning",
            f"The learning rate did not finish its decay: the loop ended after {ending.position:,} of the "
            f"{ending.length:,} steps in its schedule",
            fix="Count optimizer steps, not batches, both for the scheduler and for the end of the loop",
            location=setup.custom_update,
            evidence={"steps": ending.position, "planned": ending.length},
        )
