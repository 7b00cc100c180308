"""Training ends short of its planned steps, and nothing asked it to stop.

Why: when the data runs out the Trainer returns as from a whole run. The model has had fewer steps than planned, and
the learning rate has not finished its decay.

Example:
    def __iter__(self):
        return self.generator  # spent after one epoch

Fix: have `__iter__` start afresh each time and `__len__` tell the truth, or lower `max_steps` to what the data holds.

Quiet for: early stopping, time limits, and any other callback that ends the run or an epoch; streams that restart.

Reports: https://github.com/huggingface/transformers/issues/26413, https://github.com/RUC-GSAI/YuLan-IR/issues/5
"""

from trainguard.facts.run import Ending
from trainguard.rules.protocol import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")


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
