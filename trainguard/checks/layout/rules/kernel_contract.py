"""A kernel gets a shape, dtype, device or memory layout that it does not accept.

Why: a compiled kernel reads raw memory. It either raises an error that names no shape, or does not check its arguments
and computes nonsense. A `layout.contract` is checked before the kernel runs. Without one, a guarded run adds the actual
shapes to the kernel's error message. The rule also reports a Python kernel whose first result differs from the
`reference` in its contract. The relative tolerance is 1e-6 for float64, 2e-3 for float32, and four times the machine
epsilon for 16-bit types.

Example:
    rope = contract(kernels.rope_2d, inputs={"tokens": "B N H D", "positions": "B N 2"})
    rope(tokens.flatten(2), positions)

Fix:
    rope(tokens, positions)

Quiet for: unusual strides on dimensions of size 1, which a contract normalizes; an error message that is false for the
actual arguments, which is `stale-extension`; exceptions from torch's operators and from Python code.
"""

from trainguard.checks.layout.facts.kernels import ContractViolation, KernelRejection, WrongResult
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error")


def judge(violation: ContractViolation, setup: Setup) -> Findings:
    call = violation.call
    message = f"The call to {call.kernel} violates its contract: {violation.problem}\n{call.listing}".strip()
    evidence = {**call.evidence, "argument": violation.argument}
    yield RULE.error(message, fix=violation.fix, location=call.location, evidence=evidence)


def judge_rejection(rejection: KernelRejection, setup: Setup) -> Findings:
    call, justified = rejection.call, rejection.justified
    if justified is False:
        return
    fix = "Change the arguments to what the kernel's error message asks for"
    if justified is None:
        fix += f". If they are already correct, rebuild {call.library} against torch {call.torch}"
    message = f'{call.kernel} {"got invalid" if justified else "rejected its"} arguments: "{rejection.complaint}"'
    evidence = {**call.evidence, "complaint": rejection.complaint}
    yield RULE.error(f"{message}\n{call.listing}", fix=fix, location=call.location, evidence=evidence)


def judge_result(result: WrongResult, setup: Setup) -> Findings:
    call = result.call
    if call.library is None:
        yield RULE.error(
            f"{call.kernel} disagrees with the reference implementation given to layout.contract: "
            f"{result.difference}\n{call.listing}",
            fix="Correct the kernel or the reference. If the kernel calls a compiled extension, rebuild that first",
            location=call.location,
            evidence=call.evidence,
        )
