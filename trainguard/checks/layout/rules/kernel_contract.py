"""A kernel is given a rank, axis size, dtype, device or memory order that it does not accept.

Why: a compiled kernel reads raw memory. It either refuses with a message that names no shape, or does not check and
computes nonsense. A `layout.contract` is checked before the kernel runs. Without one, a guarded run adds the real
shapes to the kernel's own complaint.

Example:
    rope = contract(kernels.rope_2d, inputs={"tokens": "B N H D", "positions": "B N 2"})
    rope(tokens.flatten(2), positions)

Fix:
    rope(tokens, positions)

Quiet for: odd strides on dimensions of size 1, which a contract makes canonical; a complaint that is untrue of the
arguments, which is `stale-extension`; exceptions of torch's own operators and of Python code.
"""

from trainguard.checks.layout.facts.kernels import ContractViolation, KernelRejection, WrongResult
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error")


def judge(breach: ContractViolation, setup: Setup) -> Findings:
    call = breach.call
    message = f"the call of {call.kernel} breaks its contract: {breach.problem}\n{call.listing}".strip()
    evidence = {**call.evidence, "argument": breach.argument}
    yield RULE.error(message, fix=breach.fix, location=call.location, evidence=evidence)


def judge_refusal(refusal: KernelRejection, setup: Setup) -> Findings:
    call, justified = refusal.call, refusal.justified
    if justified is False:
        return
    fix = "pass the arguments as the kernel asks"
    if justified is None:
        fix += f"; if they already are, rebuild {call.library} against torch {call.torch}"
    message = f'{call.kernel} {"rightly " if justified else ""}refused its arguments: "{refusal.complaint}"'
    evidence = {**call.evidence, "complaint": refusal.complaint}
    yield RULE.error(f"{message}\n{call.listing}", fix=fix, location=call.location, evidence=evidence)


def judge_result(result: WrongResult, setup: Setup) -> Findings:
    call = result.call
    if call.library is None:
        yield RULE.error(
            f"{call.kernel} disagrees with the reference in its contract: {result.difference}\n{call.listing}",
            fix="correct the kernel or the reference; if the kernel calls a compiled extension, rebuild that first",
            location=call.location,
            evidence=call.evidence,
        )
