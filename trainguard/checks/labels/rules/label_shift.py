"""Labels are shifted twice, or not at all, between the collator and the loss.

Why: Transformers' causal models shift the labels themselves. Shifted in the collator as well, they teach the token
after next. A custom loss that does not shift, or label smoothing on a renamed model class, teaches the model to copy
its input, and the loss falls to zero. trainguard holds the targets of the real loss against the ids that the
embedding received. It is a warning where the model or the loss is your own, since that may mean to do so, and
where an encoder-decoder gets its labels as its decoder's inputs.

Example:
    {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}

Fix:
    {"input_ids": ids, "labels": ids.clone()}

Quiet for: `shift_labels`, a custom loss that matches its labels, masked language models, masked
diffusion, and added heads that look further ahead, as Medusa's do.

Reports: https://github.com/huggingface/transformers/issues/17960,
https://github.com/huggingface/transformers/pull/44642
"""

from trainguard.checks.labels.facts import Alignment, UnshiftedDecoder
from trainguard.checks.labels.rules._tokens import spell
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning")

# Text repeats a token at a distance of one or two far less often than this, and a wrong shift does so always.
WRONG_SHARE, RIGHT_SHARE = 0.9, 0.5
FEWEST_TARGETS = 8


def judge(alignment: Alignment, setup: Setup) -> Findings:
    same, following, after_next = alignment.matches
    if alignment.targets < FEWEST_TARGETS or following > RIGHT_SHARE:
        return
    # The user's own loss may take a teacher's guesses, or denoise a few tokens, so it has to match without exception.
    needed = WRONG_SHARE if setup.library_pass else 1.0
    if after_next >= needed:
        if alignment.added_head and alignment.loss_shift != 1:
            return  # It is meant to look further ahead, unless the collator and the loss have each made one shift.
        fault, share = "shifted twice, so each position learns the token after next", after_next
        fix = "shift once only: pass labels equal to input_ids, or pass shifted ones as shift_labels"
    elif same >= needed and setup.model.causal:
        fault, share = "not shifted, so each position learns to copy its own input token", same
        fix = "shift once, in the loss (logits[:, :-1] against labels[:, 1:]) or else in the collator"
        if setup.label_smoothing and not setup.custom_loss:
            fix = "Trainer's label smoothing shifts only for model classes whose name it knows: keep the class name, "
            fix += "turn smoothing off, or shift in a compute_loss_func"
    else:
        return
    yield RULE.finding(
        "error" if setup.library_pass else "warning",
        f"the labels are {fault} ({share:.0%} of {alignment.targets} targets): "
        f"the inputs {spell(setup, alignment.inputs)} are trained towards {spell(setup, alignment.wanted)}",
        fix=fix,
        location=setup.custom_loss,
        rows=alignment.rows,
        evidence={"same": same, "next": following, "after_next": after_next, "loss_shift": alignment.loss_shift},
    )


def judge_decoder(decoder: UnshiftedDecoder, setup: Setup) -> Findings:
    if decoder.equal:
        yield RULE.warning(
            "decoder_input_ids are the labels, not shifted, so the decoder learns to copy the token that it is given",
            fix="leave decoder_input_ids out, so that the model makes them by shifting the labels",
            location=setup.custom_loss,
            rows=decoder.rows,
        )
