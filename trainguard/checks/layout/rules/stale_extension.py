"""A compiled extension was built against another version of torch.

Why: torch's C++ interface changes between releases. An extension that was built against another release may fail to
load, as it needs a missing symbol. It may also load and then misread tensors, so that it says "tokens must have 4
dimensions" of a tensor that has four, or returns wrong results. A result is wrong if it differs from the `reference` in
a `layout.contract`. The relative tolerance is 1e-6 for float64, 2e-3 for float32, and four times the machine epsilon
for 16-bit types.

Example:
    pip install ./kernels && pip install --upgrade torch

Fix:
    rm -r kernels/build
    pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir ./kernels

Quiet for: a kernel that rejects invalid arguments, an error message that cannot be tested against the arguments,
kernels written in Python, and missing symbols that are not torch's.
"""

from trainguard.checks.layout.facts.kernels import KernelRejection, LoadFailure, WrongResult
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error")


def judge(rejection: KernelRejection, setup: Setup) -> Findings:
    call = rejection.call
    if rejection.justified is False:
        yield RULE.error(
            f"Extension probably built against another torch version: {call.kernel} in {call.library} rejects valid "
            f'arguments with "{rejection.complaint}"\n{call.listing}',
            fix=_rebuild(call.torch),
            location=call.location,
            evidence={**call.evidence, "complaint": rejection.complaint},
        )


def judge_result(result: WrongResult, setup: Setup) -> Findings:
    call = result.call
    if call.library is not None:
        yield RULE.error(
            f"Extension may be built against another torch version: {call.kernel} in {call.library} disagrees with "
            "its reference implementation on valid arguments: "
            f"{result.difference}\n{call.listing}",
            fix=f"{_rebuild(call.torch)}\nIf a fresh build still disagrees, the kernel or the reference has a bug",
            location=call.location,
            evidence=call.evidence,
        )


def judge_load(failure: LoadFailure, setup: Setup) -> Findings:
    yield RULE.error(
        f"Extension built against another torch version: {failure.library} needs the symbol {failure.symbol}, "
        f"which torch {failure.torch} does not have",
        fix=_rebuild(failure.torch),
        location=failure.location,
        evidence={"library": failure.library, "symbol": failure.symbol, "torch": failure.torch},
    )


def _rebuild(version: str) -> str:
    return (
        f"Rebuild the extension against torch {version}: in its source folder, delete build/ and run\n"
        "pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir ."
    )
