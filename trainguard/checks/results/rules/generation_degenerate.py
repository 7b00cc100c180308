"""The saved model's answers are empty, copy the prompt, loop, never stop, or are the same for every prompt.

Why: the loss is computed with the right tokens filled in, so it can be low for a model that cannot write an answer.
`trainguard verify` generates greedily for up to 16 recorded prompts, with the saved generation config. An answer never
stops if it is twice as long as the wanted one and 8 tokens more; that is judged for wanted answers of up to 60 tokens.
It loops if it ends in a phrase that is repeated at least three times, over 12 tokens or more. It copies the prompt
if it consists of phrases from the prompt and has most of the tokens that set this prompt apart from the others.

A defect counts if at least three quarters of 6 or more answers have it, and at most a third of the wanted answers. It
is then a warning in these cases:

- A pretrained base has it clearly less often (p < 0.005). After fewer than 16 updates, the base must also have clearly
  fewer answers with a defect of any kind.
- After 16 updates or more, the loss on the wanted answers is below 1, so more training would not help.
- After 16 updates or more, the answers are empty or all the same, and those of a pretrained base are not.
- After 16 updates or more, a pretrained model's answers never stop, and a stop token is missing.

A defect of only half of the answers is a note, if a pretrained base has it clearly less often. A base counts as
pretrained if its loss is at least 15% below that of a uniform guess. One that cannot be run counts if its
weights were loaded.

If the model gives one answer to 12 or more different prompts because every wanted answer is that one, it is a note. It
is a warning if that answer is empty.

Example:
    text = prompt + answer   # no EOS, so the model never learns to stop

Fix: end each answer with a token that is in the loss and in `eos_token_id`. For the other defects, check that each
target belongs to its prompt, and lower the learning rate.

Quiet for: a short run that is no worse than its base; tasks that copy; answers that rightly repeat, such as yes and no;
continued pretraining that does not stop.
"""

from collections.abc import Sequence
from math import comb

from trainguard.checks.results.facts.examination import MIN_ANSWERS, Answers, Defect, Generated
from trainguard.core.findings import Finding
from trainguard.core.results.run_length import is_trial
from trainguard.core.rule import Findings, Rule, Setup

MOST, HALF, FEW = 0.75, 0.5, 1 / 3
CHANCE = 0.005
LEARNED_LOSS = 1.0
MIN_CONSTANT_ANSWERS = 12
_SHOWN_CHARS = 80
_NO_STANDARD = (
    "the answers are poor, but may only need more training; to blame the training, the base model's loss on this data "
    "would have to be well below that of random guessing"
)

_PAIRING = "Check that each target belongs to its prompt, and lower the learning rate"
_DEFECTS: dict[Defect, tuple[str, str]] = {
    "empty": ("are empty", "Check that the loss covers the answer's tokens, and not only its end or the padding"),
    "copy": ("copy the prompt", "Decode the labels that are not -100, and check that they hold the answer"),
    "endless": ("never stop", "Check that the token that ends each answer is in the loss, and train for more steps"),
    "loop": (
        "end in a loop",
        "Remove any shift of the labels from your dataset or collator if the model computes the loss, as it shifts "
        "them itself. If there is none, lower the learning rate",
    ),
    "same": ("are the same for different prompts", _PAIRING),
}

RULE = Rule(__name__, __doc__, "warning", "note", commands=("verify",))


def judge(generated: Generated, setup: Setup) -> Findings:
    if len(generated.trained) < MIN_ANSWERS:
        count = len(generated.trained)
        yield RULE.not_applicable(f"it needs at least {MIN_ANSWERS} answers, and only {count} could be generated")
        return
    present = [defect for defect in _DEFECTS if _is_common(defect, generated)]
    if reported := [d for d in present if _is_worse_than_base(d, generated) or _is_final(d, generated)]:
        # With a stop token in place, a loop is why the answers never stop.
        is_loop = reported[0] == "endless" and "loop" in present and not _lacks_stop(generated)
        yield _finding("loop" if is_loop else reported[0], generated)
    elif _learned_one_answer(generated):
        yield _one_answer(generated)
    elif present and not generated.base_is_pretrained:
        yield RULE.not_applicable(_NO_STANDARD)
    elif frequent := [d for d in _DEFECTS if _is_common(d, generated, HALF) and _is_worse_than_base(d, generated)]:
        finding = _finding(frequent[0], generated)
        fix = f"Train for more steps. If that does not help: {finding.fix}"
        yield RULE.note(finding.message, fix=fix, evidence=finding.evidence)


def _is_common(defect: Defect, generated: Generated, share: float = MOST) -> bool:
    marks, wanted = generated.trained.marks[defect], generated.wanted.marks[defect]
    if len(marks) < MIN_ANSWERS or sum(marks) < share * len(marks):
        return False
    return defect == "endless" or (sum(wanted) <= FEW * len(wanted) and _exceeds(marks, wanted))


def _is_worse_than_base(defect: Defect, generated: Generated) -> bool:
    trained, base = generated.trained, generated.base
    if base is None or not generated.base_is_pretrained or not _exceeds(trained.marks[defect], base.marks[defect]):
        return False
    return not is_trial(generated.results) or _exceeds(_defective(trained), _defective(base))


def _is_final(defect: Defect, generated: Generated) -> bool:
    """Whether more of the same training would not mend it."""
    if is_trial(generated.results) or generated.continues_text or generated.loss is None:
        return False
    if generated.loss < LEARNED_LOSS:
        return True
    is_proven = defect == "endless" and _lacks_stop(generated)
    if not is_proven and defect not in ("empty", "same"):
        return False
    # Where the rows prove the defect, or the base could not be run, it is enough that weights were loaded.
    if is_proven or (generated.base is None and generated.results.base is None):
        return generated.base_is_pretrained or bool(generated.results.pretrained)
    return generated.base_is_pretrained and not (generated.base and (generated.base.share(defect) or 0) >= MOST)


def _learned_one_answer(generated: Generated) -> bool:
    trained, wanted = generated.trained, generated.wanted
    if is_trial(generated.results) or generated.continues_text or len(set(trained.prompts)) < MIN_CONSTANT_ANSWERS:
        return False
    return all(wanted.marks["same"]) and (trained.share("same") or 0) >= MOST


def _one_answer(generated: Generated) -> Finding:
    count, text = len(generated.wanted), generated.wanted.each[0].text.strip()
    fix = "Print the answers of a few prepared rows, and correct the code that reads or formats them"
    if not text:
        return RULE.warning(f"The model was trained to answer nothing: all {count} wanted answers are empty", fix=fix)
    return RULE.note(
        f"The model was trained to give one answer to different prompts: all {count} wanted answers are "
        f"{text[:_SHOWN_CHARS]!r}",
        fix=f"Unless that is intended, p{fix[1:]}",
    )


def _lacks_stop(generated: Generated) -> bool:
    return not generated.wanted_ends or generated.unheeded_end is not None


def _defective(answers: Answers) -> list[bool]:
    marks = [each for defect, each in answers.marks.items() if defect != "endless"]
    return [answer.stopped is False or any(found) for answer, *found in zip(answers.each, *marks, strict=True)]


def _exceeds(first: Sequence[bool], second: Sequence[bool]) -> bool:
    """Fisher's exact test, one-sided."""
    found, both = sum(first), sum(first) + sum(second)
    ways = sum(comb(len(first), k) * comb(len(second), both - k) for k in range(found, both + 1))
    return ways < CHANCE * comb(len(first) + len(second), both)


def _finding(defect: Defect, generated: Generated) -> Finding:
    (words, fix), marks, base = _DEFECTS[defect], generated.trained.marks[defect], generated.base
    how = f" reach the limit of {generated.limit} tokens" if defect == "endless" else ""
    message = f"The model's answers {words}: {sum(marks)} of {len(marks)}{how} with greedy decoding"
    if base is not None and (before := base.marks[defect]):
        message += f", and {sum(before)} of {len(before)} for the base model"
    if defect == "endless" and (token := generated.unheeded_end):
        message += f". The wanted answers end in {token}, at which generation does not stop"
        fix = f"Add the id of {token} to eos_token_id in generation_config.json"
    elif defect == "endless" and not generated.wanted_ends:
        message += ". The wanted answers have no EOS token in the loss"
        fix = "End each answer with the EOS token, and do not mask it in the labels"
    elif defect in ("same", "loop"):
        text = generated.trained.each[marks.index(True)].text.strip()
        message += f". One {'ends in' if defect == 'loop' else 'is'} "
        message += repr(text[-_SHOWN_CHARS:] if defect == "loop" else text[:_SHOWN_CHARS])
    evidence = {name: share for name in _DEFECTS if (share := generated.trained.share(name)) is not None}
    return RULE.warning(message, fix=fix, evidence={"answers": len(generated.trained), **evidence})
