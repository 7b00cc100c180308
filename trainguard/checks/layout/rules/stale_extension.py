"""A compiled kernel refuses or miscomputes valid arguments, or needs a symbol that this torch does not have.

Why: torch's C++ interface changes between releases. An extension that was built against another release may fail to
load. It may also load cleanly and read a tensor's rank from the wrong place, so that it says "tokens must have 4
dimensions" of a tensor that has four.

Example:
    pip install ./kernels && pip install --upgrade torch

Fix:
    rm -r kernels/build
    pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir ./kernels

Quiet for: a kernel that is right to refuse, a complaint that cannot be tested against the arguments, kernels written
in Python, and missing symbols that are not torch's.
"""

from trainguard.checks.layout.facts.kernels import KernelRejection, LoadFailure, WrongResult
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error")


def judge(refusal: KernelRejection, setup: Setup) -> Findings:
    call = refusal.call
    if refusal.justified is False:
        yield RULE.error(
            f'{call.kernel} says "{refusal.complaint}" of arguments that meet this demand\n{call.listing}\n'
            f"{call.library} misreads tensors, as an extension does that was built against another torch",
            fix=_rebuild(call.torch),
            location=call.location,
            evidence={**call.evidence, "complaint": refusal.complaint},
        )


def judge_result(result: WrongResult, setup: Setup) -> Findings:
    call = result.call
    if call.library is not None:
        yield RULE.error(
            f"{call.kernel} in {call.library} disagrees with its reference on arguments that meet its contract: "
            f"{result.difference}\n{call.listing}",
            fix=f"{_rebuild(call.torch)}\nIf a fresh build still disagrees, the kernel or the reference has a bug",
            location=call.location,
            evidence=call.evidence,
        )


def judge_load(failure: LoadFailure, setup: Setup) -> Findings:
    yield RULE.error(
        f"{failure.library} was built against another torch: it needs {failure.symbol}, which this one does not have",
        fix=_rebuild(failure.torch),
        location=failure.location,
        evidence={"library": failure.library, "symbol": failure.symbol, "torch": failure.torch},
    )


def _rebuild(version: str) -> str:
    return (
        f"rebuild it against the running torch {version}: delete its build folder, then\n"
        "pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir SOURCE"
    )
