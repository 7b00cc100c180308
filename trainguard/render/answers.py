"""What `verify` has measured beside the main result: answers side by side, and further figures."""

from collections.abc import Iterable, Iterator
from statistics import mode
from typing import Any

from trainguard.core.findings import Finding
from trainguard.core.masking import masked
from trainguard.core.report_data import Learned
from trainguard.core.results.log import TRAIN, Answer, Results
from trainguard.core.results.run_length import is_trial, too_short
from trainguard.core.results.scores import Score
from trainguard.core.results.wording import baseline_of, figure, rows_of, swapped_loss

SHOWN_ANSWERS, SHOWN_CHARS = 3, 100
_FOR_HELD_OUT = "; for a result on held-out rows, set eval_strategy when you train"
_ANSWERS = {
    "yes": "Yes",
    "no": "No",
    "too early": "Too early to tell",
    "unclear": "Not clear yet",
    "unknown": "Cannot tell",
}
_DEFECTS = {"loop": "loop", "empty": "are empty", "copy": "copy the part of the prompt that differs between rows"}
_ANSWERS_RULE, _ALARMING = "generation-degenerate", 0.75
"""If this share of the answers has a defect and the rule is quiet, the line says why."""
_UNPROVEN = "these figures do not prove a fault in training, so judge by the sample answers"


def answer_blocks(results: Results | None, *, verbose: bool) -> Iterator[str]:
    """Each text is kept to one line, so that it cannot pass for a line of the report."""
    answers = results.answers if results else []
    for answer in answers if verbose else _varied(answers)[:SHOWN_ANSWERS]:
        prompt = answer.prompt.replace("\n", r"\n")  # Line breaks are part of a chat template.
        lines = [f"prompt:    {_line(prompt, keeps_end=True)}"]
        yield "\n".join(lines + [f"  {name + ':':9}{_line(text)}" for name, text in _sides(answer).items()])


def _varied(answers: list[Answer]) -> list[Answer]:
    """Those that repeat an earlier wanted answer come last."""
    wanted = [each.wanted for each in answers]
    return [answers[place] for place in sorted(range(len(answers)), key=lambda at: wanted[at] in wanted[:at])]


def answer_cards(results: Results | None) -> list[dict[str, Any]]:
    return [{"prompt": answer.prompt, "sides": _sides(answer)} for answer in results.answers] if results else []


def learned_line(learned: Learned | None) -> str:
    return f"did it learn? {_ANSWERS[learned.answer]}: {learned.reason}" if learned else ""


def figure_lines(results: Results | None, findings: Iterable[Finding], *, verbose: bool) -> Iterator[tuple[str, str]]:
    """Each with its title."""
    if results is None:
        return
    figures: dict[str, Any] = results.figures
    score = main.score if (main := results.main) else None
    if "examined" in figures:
        base = f"; the base model could not be scored: {figures['no_base']}" if "no_base" in figures else ""
        device = f" ({figures['device']})" if "device" in figures else ""
        line = f"measured on {figures['examined']}{device}"
        if score is not None:
            line = f"{_outcome(score, results.base.score if results.base else None)}, {line}"
            if score.constant is not None:
                line += f"; the baseline, {baseline_of(score)}, scores {figure(score.name, score.constant)}"
        if (whole := results.whole) is not None:
            base += f". These rows are a sample, so the verdict uses the run's own count on all {rows_of(whole)}"
        yield "results", line + base + _FOR_HELD_OUT * (main is not None and main.split == TRAIN)
    if verbose and "loss_with_own_input" in figures:
        yield "inputs", _inputs_line(results)
    if "generated" in figures:
        shares = dict(_shares(results))
        parts = [_matches(results) or f"{figures['generated']} generated", *shares]
        if max(shares.values(), default=0) >= _ALARMING and all(each.rule != _ANSWERS_RULE for each in findings):
            parts.append(too_short(results) if is_trial(results) else _UNPROVEN)
        yield "answers", "; ".join(parts)


def _inputs_line(results: Results) -> str:
    """It gives differences, as the losses themselves would be mistaken for the main result."""
    figures: dict[str, Any] = results.figures

    def rise(prefix: str) -> float:
        return float(figures[f"{prefix}loss_with_other_input"] - figures[f"{prefix}loss_with_own_input"])

    change = f"swapping the inputs between rows changes {swapped_loss(results)} by {rise(''):+.2f}"
    if "base_loss_with_own_input" in figures:
        change += f" (base model {rise('base_'):+.2f})" if rise("base_") > 0 else " (no rise for the base model)"
    if results.input_matters:
        return f"the input matters: {change}"
    return f"no clear sign that the model uses its input: {change}, which is small beside the differences between rows"


def _shares(results: Results) -> Iterator[tuple[str, float]]:
    """Each clause, with the share of answers that it shows to have a defect.

    A defect is named if the answers have it more often than the wanted ones.
    """
    figures: dict[str, Any] = results.figures
    wanted = results.wanted_shares
    within = f" within {figures['max_new_tokens']} tokens" if "max_new_tokens" in figures else ""
    for name, words in ({"stop": f"end with a stop token{within}"} | _DEFECTS).items():
        key = f"share_{name}"
        share, base = figures.get(key), figures.get(f"base_{key}")
        if share is not None and (name == "stop" or share > wanted.get(key, 0)):
            clause = f"{share:.0%} {words}" + ("" if base is None else f" (base model {base:.0%})")
            yield clause, 1 - share if name == "stop" else share
    share, usual = figures.get("share_same", 0), wanted.get("share_same", 0)
    if share > max(usual, figures.get("share_empty", 0)):
        in_wanted = f" (the most common wanted one makes up {usual:.0%})" * bool(usual)
        texts = [each.trained for each in results.answers]
        quoted = f", {_line(mode(texts))!r}," if texts else ""
        yield f"the most common answer{quoted} makes up {share:.0%}{in_wanted}", share


def _outcome(score: Score, base: Score | None) -> str:
    now = figure(score.name, score.value)
    if base is None:
        return f"the {score.name} is {now}"
    if (before := figure(score.name, base.value)) == now:
        return f"the {score.name} is {now}, as for the base model"
    verb = "fell" if score.value < base.value else "rose"
    return f"the {score.name} {verb} from {before} for the base model to {now}"


def _matches(results: Results) -> str:
    """Empty if the answers were cut too short to judge. Such answers have no shares either."""
    answers = results.answers
    if not answers or "share_empty" not in results.figures:
        return ""
    count = sum(each.trained == each.wanted for each in answers)
    line = f"{count} of {len(answers)} {'matches' if count == 1 else 'match'} the wanted answer exactly"
    if "base_share_empty" not in results.figures:
        return line
    base = [each.base == each.wanted for each in answers if each.base is not None]
    fewer = ", as there was no time for more" * (len(base) < len(answers))
    return f"{line} (base model {sum(base)} of {len(base)}{fewer})"


def _sides(answer: Answer) -> dict[str, str]:
    texts = {"wanted": answer.wanted, "base": answer.base, "trained": answer.trained}
    return {name: text or "(empty)" for name, text in texts.items() if text is not None}


def _line(text: str, *, keeps_end: bool = False) -> str:
    """Secrets are masked first, as a part of one would not be recognized."""
    text = " ".join(masked(text).split())
    if len(text) <= SHOWN_CHARS:
        return text
    return f"...{text[-SHOWN_CHARS:]}" if keeps_end else f"{text[:SHOWN_CHARS]}..."
