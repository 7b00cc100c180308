"""A custom training loop does not use each gradient in exactly one update.

Why: without `zero_grad`, every update applies all earlier gradients again. With `zero_grad` between `backward` and
`step`, or at the top of an accumulation block, batches are computed and discarded. Without `step`, nothing is trained.
In a loop with an accelerator, `loss.backward()` bypasses its loss scaling. That is a note if no scaling is in use.

The first 4 updates of a custom loop or `training_step` are followed. It warns if the last 3 of them reuse a gradient,
or if at least 4 batches are discarded. A missing `step` is reported after the second epoch, after 4,096 batches or at
the end, if there were at least 8 batches and at least twice the number of accumulation steps.

Example:
    with accelerator.accumulate(model):
        optimizer.zero_grad()   # in the last batch of each step, this clears the gradients of the others
        accelerator.backward(model(**batch).loss)
        optimizer.step()

Fix: call `accelerator.backward(loss)`, `optimizer.step()` and `optimizer.zero_grad()`, in this order.

Quiet for: `zero_grad` first, without accumulation; a second pass over the same batch, as in SAM; a skipped step. It is
skipped with several optimizers, and with sharded gradients.

Reports: https://github.com/huggingface/accelerate/issues/1299
"""

from trainguard.checks.update.facts.loop import BareBackward, GradientUse, NoUpdate
from trainguard.core.rule import Findings, Rule, Setup

MIN_BATCHES_WITHOUT_UPDATE = 8

RULE = Rule(__name__, __doc__, "warning", "note")


def judge(use: GradientUse, setup: Setup) -> Findings:
    evidence = {"updates": use.updates, "repeated": use.repeats, "lost": use.lost, "used": use.used}
    if use.repeats >= use.updates - 1:
        yield RULE.warning(
            f"The gradients are never cleared by zero_grad: each of the last {use.repeats} updates applied the "
            "gradients of all earlier batches again",
            fix="Call optimizer.zero_grad() after optimizer.step()",
            location=setup.custom_update,
            evidence=evidence,
        )
    elif use.lost >= use.updates:
        yield RULE.warning(
            f"Gradients are discarded: zero_grad cleared the gradients of {use.lost} of {use.lost + use.used} batches "
            "before optimizer.step() used them",
            fix="Call optimizer.zero_grad() right after optimizer.step(), and nowhere else",
            location=setup.custom_update,
            evidence=evidence,
        )


def judge_no_update(wait: NoUpdate, setup: Setup) -> Findings:
    if wait.batches >= max(MIN_BATCHES_WITHOUT_UPDATE, 2 * wait.accumulation):
        missing = "optimizer.step() is" if wait.has_backward else "backward() and optimizer.step() are"
        backward = "loss.backward()" if setup.plain_loop else "accelerator.backward(loss)"
        yield RULE.warning(
            f"The model is not being trained: {missing} never called, and the weights are unchanged after "
            f"{wait.batches:,} batches",
            fix=f"Call {backward}, optimizer.step() and optimizer.zero_grad() for each batch",
            location=setup.custom_update,
            evidence={"batches": wait.batches},
        )


def judge_bare_backward(bare: BareBackward, setup: Setup) -> Findings:
    if bare.scaled:
        harm = (
            ", so the gradients are too small: the loss is not scaled for float16, but the gradients are still "
            "divided by the loss scale"
        )
    elif bare.accumulation > 1:
        harm = f", so the loss is not divided by the {bare.accumulation} accumulation steps"
    else:
        harm = ". That is harmless now, but gives wrong gradients with gradient accumulation, float16 or DeepSpeed"
    yield RULE.finding(
        "warning" if bare.scaled or bare.accumulation > 1 else "note",
        f"The loop bypasses the accelerator with loss.backward(){harm}",
        fix="Replace loss.backward() with accelerator.backward(loss)",
        location="loss.backward()",
        evidence={"accumulation": bare.accumulation, "scaled": bare.scaled},
    )
