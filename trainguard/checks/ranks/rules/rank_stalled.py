"""A rank has not reached the point at which the others wait.

Why: the run stands still until the backend's timeout, half an hour by default, and the error then comes from the
ranks that waited. This names the rank that they wait for, with its stack, after 120 seconds or a quarter of the
timeout, whichever is less; `TRAINGUARD_STALL_SECONDS` sets another time. It only ever warns, whatever `severity` says.

Example:
    def __getitem__(self, index):
        return decode(requests.get(self.urls[index]).content)   # no timeout, and one server never answers

Fix: start from the last line of the stack. Give reads a timeout, and let every rank make the same collective calls.

Quiet for: saving, evaluating or compiling that is slow on all ranks, and a rank that is writing a checkpoint.

Reports: https://github.com/haotian-liu/LLaVA/issues/447, https://github.com/Lightning-AI/pytorch-lightning/issues/19487
"""

from trainguard.checks.ranks.facts import Stall
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")


def judge(stall: Stall, setup: Setup) -> Findings:
    first, more = stall.ranks[0], len(stall.ranks) - 1
    subject = f"rank {first} and {more:,} more have" if more else f"rank {first} has"
    others = "another rank has" if stall.waiting == 1 else f"{stall.waiting:,} ranks have"
    message = (
        f"{subject} not reached the point at which {others} waited for {stall.seconds:.0f} s; "
        f"the backend gives up after {stall.timeout:.0f} s. "
    )
    if stall.stack:
        message += "\n".join([f"Rank {first} is here, innermost call last:", *stall.stack])
        fix = "start from the last line of the stack; if this wait is expected, raise TRAINGUARD_STALL_SECONDS"
    else:
        message += f"Rank {first} does not answer: it is stopped, cut off, or in native code that holds the GIL"
        fix = "check that its process and node are alive, and read its stack with `py-spy dump`"
    evidence = {"seconds": round(stall.seconds, 1), "stack": list(stall.stack)}
    yield RULE.warning(message, fix=fix, ranks=stall.ranks, location=stall.location, evidence=evidence)
