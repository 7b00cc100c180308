"""What `verify` has measured beside the main result: answers side by side, and further figures."""

from collections.abc import Iterator
from typing import Any

from trainguard.core.masking import masked
from trainguard.core.results.log import Answer, Results

SHOWN_ANSWERS, SHOWN_CHARS = 3, 100
_DEFECTS = {"stop": "stop", "loop": "loop", "empty": "are empty", "copy": "copy the prompt", "same": "are the same"}


def answer_blocks(results: Results | None, *, verbose: bool) -> Iterator[str]:
    """Each text is kept to one line, so that it cannot pass for a line of the report."""
    for answer in results.answers[: None if verbose else SHOWN_ANSWERS] if results else ():
        lines = [f"prompt:    {_line(answer.prompt, keeps_end=True)}"]
        yield "\n".join(lines + [f"  {name + ':':9}{_line(text)}" for name, text in _sides(answer).items()])


def answer_cards(results: Results | None) -> list[dict[str, Any]]:
    return [{"prompt": answer.prompt, "sides": _sides(answer)} for answer in results.answers] if results else []


def figure_lines(results: Results | None) -> Iterator[tuple[str, str]]:
    """Each with its title."""
    figures: dict[str, Any] = results.figures if results else {}
    if "examined" in figures:
        base = f"; no base model to compare with: {figures['no_base']}" if "no_base" in figures else ""
        device = f" ({figures['device']})" if "device" in figures else ""
        yield "results", f"measured on {figures['examined']}{device}{base}"
    if "loss_with_own_input" in figures:
        own, other = figures["loss_with_own_input"], figures["loss_with_other_input"]
        line = f"the loss of a target is {own:#.3g} with its own input, and {other:#.3g} with another row's"
        if "base_loss_with_own_input" in figures:
            own, other = figures["base_loss_with_own_input"], figures["base_loss_with_other_input"]
            line += f" (base model {own:#.3g} and {other:#.3g})"
        yield "inputs", line
    if "generated" in figures:
        parts = []
        for name, words in _DEFECTS.items():
            share, base_share = figures.get(f"share_{name}"), figures.get(f"base_share_{name}")
            if share or base_share or (name == "stop" and share is not None):
                parts.append(
                    f"{share or 0:.0%} {words}" + ("" if base_share is None else f" (base model {base_share:.0%})")
                )
        yield "answers", f"{figures['generated']} generated" + (f"; {', '.join(parts)}" if parts else "")


def _sides(answer: Answer) -> dict[str, str]:
    texts = {"wanted": answer.wanted, "base": answer.base, "trained": answer.trained}
    return {name: text or "(empty)" for name, text in texts.items() if text is not None}


def _line(text: str, *, keeps_end: bool = False) -> str:
    """Secrets are masked first, as a part of one would not be recognized."""
    text = " ".join(masked(text).split())
    if len(text) <= SHOWN_CHARS:
        return text
    return f"...{text[-SHOWN_CHARS:]}" if keeps_end else f"{text[:SHOWN_CHARS]}..."
