"""The words for rows that are shown token by token, on the page or in a terminal."""

from collections.abc import Iterable

from trainguard.core.report_data import Role, Token, TokenRow
from trainguard.render.text import counted, printable

MEANINGS: dict[Role, str] = {
    "trained": "the model is trained to predict this token",
    "masked": "left out of the loss",
    "padding": "hidden by the attention mask",
    "trained padding": "hidden by the attention mask, but counted in the loss",
    "input": "read by the model",
}


def spelled(token: Token | int) -> str:
    if isinstance(token, int):
        return f"[{counted(token, 'more token')}]"
    target = "" if token.target is None else f" -> {_visible(token.target.strip() or token.target)}"
    return _visible(token.text) + target + (f" x{token.repeats:,}" if token.repeats > 1 else "")


def tally(row: TokenRow) -> str:
    parts = [f"{row.counts[role]:,} {role}" for role in MEANINGS if role in row.counts]
    documents = row.spans[-1].document + 1 if row.spans and not row.omitted else 1
    extras = [counted(documents, "document") if documents > 1 else "", row.note]
    return "; ".join(filter(None, [f"{counted(sum(row.counts.values()), 'token')} ({', '.join(parts)})", *extras]))


def roles_in(rows: Iterable[TokenRow]) -> dict[Role, str]:
    present = {role for row in rows for role in row.counts}
    return {role: meaning for role, meaning in MEANINGS.items() if role in present}


def side_by_side(rows: Iterable[TokenRow]) -> list[list[TokenRow]]:
    """The two of a pair together, and any other alone."""
    groups: list[list[TokenRow]] = []
    for row in rows:
        groups.append([*groups.pop(), row] if row.beside and groups else [row])
    return groups


def _visible(text: str) -> str:
    return printable(text.replace("\\", "\\\\")).replace("\n", "\\n")
