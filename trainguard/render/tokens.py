"""Rows token by token, as text. The margin names each token's role, so colour adds nothing that is needed."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from rich.cells import cell_len
from rich.text import Text

from trainguard.render.text import counted, printable
from trainguard.report_data import Role, Span, Token, TokenRow

MEANINGS: dict[Role, str] = {
    "trained": "the loss asks for this token",
    "masked": "left out of the loss",
    "padding": "hidden by the attention mask",
    "trained padding": "hidden by the attention mask, yet in the loss",
    "input": "read by the model",
}
_STYLES = {"trained": "green", "masked": "yellow", "padding": "dim", "trained padding": "bold red", "input": "cyan"}
_NARROWEST = 30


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


def rows_text(rows: list[TokenRow], width: int, separator: str = "│") -> Text:
    roles = roles_in(rows)
    margin = max(map(len, roles), default=0)
    lines = [Text.assemble((role.ljust(margin), _STYLES[role]), f"  {meaning}") for role, meaning in roles.items()]
    for group in side_by_side(rows):
        lines += [Text(), *(Text.assemble((row.title, "bold"), f": {tally(row)}") for row in group)]
        if len(group) == 1:
            lines += _row_lines(group[0], margin, width, separator)
            continue
        half = max(width // 2, _NARROWEST)
        sides = [[Text(f"  {row.title.rpartition(', ')[2]}", "bold")] for row in group]
        for side, row in zip(sides, group, strict=True):
            side += _row_lines(row, margin, half, separator)
        for left, right in zip_longest(*sides, fillvalue=Text()):
            lines.append(Text.assemble(left, " " * (half - left.cell_len if right else 0), right))
    return Text("\n").join(lines)


def side_by_side(rows: Iterable[TokenRow]) -> list[list[TokenRow]]:
    """The two of a pair together, and any other alone."""
    groups: list[list[TokenRow]] = []
    for row in rows:
        groups.append([*groups.pop(), row] if row.beside and groups else [row])
    return groups


def _row_lines(row: TokenRow, margin: int, width: int, separator: str) -> Iterator[Text]:
    document = 0
    for span in row.spans:
        if span.document != document:
            document = span.document
            yield Text(f"  ---- document {document + 1} ----", "bold")
        yield from _span_lines(span, margin, width, separator)


def _span_lines(span: Span, margin: int, width: int, separator: str) -> Iterator[Text]:
    style = _STYLES[span.role]
    opening = Text.assemble("  ", (span.role.ljust(margin), style), " ", (separator, "dim"))
    line, used = opening.copy(), len(opening)
    for text in map(spelled, span.tokens):
        if used > len(opening) and used + cell_len(text) + 1 > width:
            yield line
            line, used = opening.copy(), len(opening)
        line.append(text, style).append(separator, "dim")
        used += cell_len(text) + 1
    yield line


def _visible(text: str) -> str:
    return printable(text.replace("\\", "\\\\")).replace("\n", "\\n")
