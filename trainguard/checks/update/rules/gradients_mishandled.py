"""In your own loop, gradients are not each used in exactly one update.

Why: without `zero_grad`, every update applies all earlier gradients again. With `zero_grad` between `backward` and
`step`, or at the top of an accumulation, batches are computed and thrown away. Without `step` nothing is trained. In
a loop with an accelerator, a bare `loss.backward()` misses its scaling, and is a note where there is none to miss.

Example:
    with accelerator.accumulate(model):
        optimizer.zero_grad()   # in the last batch of each step, this clears the sum of the others
        accelerator.backward(model(**batch).loss)
        optimizer.step()

Fix: call `accelerator.backward(loss)`, `optimizer.step()` and `optimizer.zero_grad()`, in this order.

Quiet for: `zero_grad` first, without accumulation; a second pass over the same batch, as in SAM; a skipped step. With
several optimizers it is skipped.

Reports: https://github.com/huggingface/accelerate/issues/1299
"""

from trainguard.checks.update.facts import BareBackward, GradientUse, NoUpdate
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", "note")

FEWEST_BATCHES = 8


def judge(use: GradientUse, setup: Setup) -> Findings:
    evidence = {"updates": use.updates, "repeated": use.repeats, "lost": use.lost, "used": use.used}
    if use.repeats >= use.updates - 1:
        yield RULE.warning(
            f"the gradients are never cleared by zero_grad, so each of the last {use.repeats} updates applied the "
            "gradients of all earlier batches again",
            fix="call optimizer.zero_grad() after optimizer.step()",
            location=setup.custom_update,
            evidence=evidence,
        )
    elif use.lost >= use.updates:
        yield RULE.warning(
            f"zero_grad cleared the gradients of {use.lost} of {use.lost + use.used} batches before an optimizer step "
            "had used them",
            fix="call optimizer.zero_grad() right after optimizer.step(), and nowhere else",
            location=setup.custom_update,
            evidence=evidence,
        )


def judge_wait(wait: NoUpdate, setup: Setup) -> Findings:
    if wait.batches >= max(FEWEST_BATCHES, 2 * wait.accumulation):
        missing = "optimizer.step()" if wait.has_backward else "backward or optimizer.step()"
        backward = "loss.backward()" if setup.plain_loop else "accelerator.backward(loss)"
        yield RULE.warning(
            f"{wait.batches:,} batches have gone through the model, but {missing} is never called, and the weights are "
            "as they were",
            fix=f"call {backward}, optimizer.step() and optimizer.zero_grad() for each batch",
            location=setup.custom_update,
            evidence={"batches": wait.batches},
        )


def judge_bare(bare: BareBackward, setup: Setup) -> Findings:
    if bare.scaled:
        harm = "the loss is not scaled for float16, and the optimizer unscales the gradients all the same"
    elif bare.accumulation > 1:
        harm = f"the loss is not divided by the {bare.accumulation} accumulation steps"
    else:
        harm = "it would miss the scaling of gradient accumulation, float16 and DeepSpeed, none of which is on now"
    yield RULE.finding(
        "warning" if bare.scaled or bare.accumulation > 1 else "note",
        f"the loop calls loss.backward() past the accelerator, so {harm}",
        fix="call accelerator.backward(loss)",
        location="loss.backward()",
        evidence={"accumulation": bare.accumulation, "scaled": bare.scaled},
    )
