"""Rows token by token in a terminal. The margin names each token's role, so colour adds nothing that is needed.

Only the commands may import this: importing rich draws from Python's `random`, which would change a seeded run.
"""

from collections.abc import Iterator
from itertools import zip_longest

from rich.cells import cell_len
from rich.text import Text

from trainguard.core.report_data import Span, TokenRow
from trainguard.render.tokens import roles_in, side_by_side, spelled, tally

_STYLES = {"trained": "green", "masked": "yellow", "padding": "dim", "trained padding": "bold red", "input": "cyan"}
_NARROWEST = 30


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
