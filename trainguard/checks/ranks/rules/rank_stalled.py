"""A rank has not reached the collective in which the other ranks are waiting.

Why: the run hangs until the backend's timeout, half an hour by default, and the error then comes from the ranks that
waited. The rule names the rank that they wait for, with its stack, after 120 seconds or a quarter of the timeout
(`ddp_timeout`), whichever is less. `TRAINGUARD_STALL_SECONDS` sets another time, of at least 1 second. It is never an
error, whatever `severity` says. A rank that is stopped, or in native code that holds the GIL, is named without a stack,
unless its process hosts the store.

Example:
    def __getitem__(self, index):
        return decode(requests.get(self.urls[index]).content)   # no timeout, and one server never answers

Fix: start from the last line of the stack. Give reads a timeout, and make the same collective calls on every rank.

Quiet for: saving, evaluating or compiling that is slow on all ranks, and a rank that is writing a checkpoint, even if
that never ends. The time before training, and a custom loop outside `LoopGuard.watch`, are not watched.

Reports: https://github.com/haotian-liu/LLaVA/issues/447, https://github.com/Lightning-AI/pytorch-lightning/issues/19487
"""

from trainguard.checks.ranks.facts import Stall
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning")


def judge(stall: Stall, setup: Setup) -> Findings:
    first, more = stall.ranks[0], len(stall.ranks) - 1
    subject = f"Rank {first} and {more:,} more have" if more else f"Rank {first} has"
    others = "another rank has" if stall.waiting == 1 else f"{stall.waiting:,} ranks have"
    message = (
        f"{subject} stalled: {others} been waiting in a collective for {stall.seconds:.0f} s, "
        f"and the backend times out after {stall.timeout:.0f} s. "
    )
    if stall.stack:
        message += "\n".join([f"Rank {first} is here, innermost call last:", *stall.stack])
        fix = "Find out why the last call in the stack blocks; if this wait is expected, raise TRAINGUARD_STALL_SECONDS"
    else:
        message += f"Rank {first} does not respond: it is stopped, unreachable, or in native code that holds the GIL"
        fix = "Check that its process and node are alive, and read its stack with `py-spy dump`"
    evidence = {"seconds": round(stall.seconds, 1), "stack": list(stall.stack)}
    yield RULE.warning(message, fix=fix, ranks=stall.ranks, location=stall.location, evidence=evidence)
