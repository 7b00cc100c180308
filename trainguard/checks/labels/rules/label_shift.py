"""Labels are shifted twice, or not at all, between the collator and the loss.

Why: causal models in Transformers shift the labels themselves. If the collator shifts them too, the model learns to
predict the token after next. A custom loss that does not shift, or label smoothing on a renamed model class, teaches
the model to copy its input, and the loss falls to zero. trainguard compares the targets of the real loss with the ids
that the embedding received, in up to 4 batches; those with few targets are added up. It is an error if 90% of at least
8 targets are at the wrong offset, and at most 50% equal the next token. With a custom model, loss, training step or
hook, where that may be intended, all targets must be at the wrong offset, and it is a warning. So is an encoder-decoder
whose `decoder_input_ids` equal its labels. On torch 2.6, the rule is skipped for a loss that selects its logits with a
mask or an index.

Example:
    {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}

Fix:
    {"input_ids": ids, "labels": ids.clone()}

Quiet for: `shift_labels`; a custom loss that matches its labels; masked language models; masked diffusion; added heads
that predict further ahead, as Medusa's do.

Reports: https://github.com/huggingface/transformers/issues/17960,
https://github.com/huggingface/transformers/pull/44642
"""

from dataclasses import replace

from trainguard.checks.labels.facts import Alignment, DecoderInputs
from trainguard.checks.labels.rules._tokens import quote
from trainguard.core.rule import Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "error", "warning", state=list)

# Text repeats a token at a distance of one or two far less often than this, and a wrong shift does so always.
MIN_WRONG_SHARE, MAX_CORRECT_SHARE = 0.9, 0.5
MIN_TARGETS = 8


def judge(alignment: Alignment, setup: Setup, too_small: list[Alignment]) -> Findings:
    if alignment.targets < MIN_TARGETS:  # A check measures only part of a batch, and answers may be one word.
        too_small.append(alignment)
        if (targets := sum(each.targets for each in too_small)) < MIN_TARGETS:
            return
        first, second, third = (sum(each.matches[k] * each.targets for each in too_small) / targets for k in range(3))
        alignment = replace(alignment, matches=(first, second, third), targets=targets)
        too_small.clear()
    same, following, after_next = alignment.matches
    if following > MAX_CORRECT_SHARE:
        return
    # A custom loss may train on a teacher's predictions, or denoise a few tokens, so every target has to match.
    needed = MIN_WRONG_SHARE if setup.library_pass else 1.0
    cause = ""
    if after_next >= needed:
        if alignment.added_head and alignment.loss_shift != 1:
            return  # It is meant to predict further ahead, unless the collator and the loss each shift once.
        fault, share = "shifted twice, so the model learns to predict the token after next", after_next
        fix = "Remove the shift from your dataset or collator, as the loss shifts the labels itself. Or pass the "
        fix += "shifted labels as shift_labels"
    elif same >= needed and setup.model.causal:
        fault, share = "not shifted, so the model learns to copy its input", same
        fix = "Shift once, either in the loss (logits[:, :-1] against labels[:, 1:]) or in the collator"
        if setup.label_smoothing and not setup.custom_loss:
            cause = ". With label smoothing, Trainer shifts labels only if it recognises the model's class name"
            fix = (
                "Set label_smoothing_factor=0, give your model class the name of the Transformers class that it "
                "extends, or shift the labels in a compute_loss_func"
            )
    else:
        return
    yield RULE.finding(
        "error" if setup.library_pass else "warning",
        f"The labels are {fault} ({share:.0%} of {alignment.targets} targets){_example(alignment, setup)}{cause}",
        fix=fix,
        location=setup.custom_loss,
        rows=alignment.rows,
        evidence={"same": same, "next": following, "after_next": after_next, "loss_shift": alignment.loss_shift},
    )


def _example(alignment: Alignment, setup: Setup) -> str:
    inputs = alignment.example_inputs
    for token, following, target in zip(inputs, inputs[1:], alignment.example_targets, strict=False):
        if target >= 0 and target != following:
            now, right, wrong = (quote(setup, (each,)) for each in (token, following, target))
            return f". After {now} the target is {wrong}, but the next token is {right}"
    return ""


def judge_decoder(decoder: DecoderInputs, setup: Setup, too_small: list[Alignment]) -> Findings:
    if decoder.equal_labels:
        yield RULE.warning(
            "The decoder's inputs are not shifted, so it learns to copy them: decoder_input_ids equal the labels",
            fix="Remove decoder_input_ids from the batch, so that the model builds them by shifting the labels",
            location=setup.custom_loss,
            rows=decoder.rows,
        )
