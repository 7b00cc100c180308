"""Tags that were listed by word are laid over subword pieces.

Why: after the first word that is split, each tag sits on an earlier word than its own. It shows at the rows' ends,
which have no tags left, although pieces inside words have used some up.

Example:
    row = tokenizer(words, is_split_into_words=True)
    row["labels"] = [-100, *tags, -100]

Fix:
    row["labels"] = [-100 if word is None else tags[word] for word in row.word_ids()]

Quiet for: tags on each word's first piece only, and tags that are repeated on every piece.

Reports: https://github.com/nlpaueb/gr-nlp-toolkit/pull/13
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from trainguard.checks.labels.rules._tokens import is_past_first_rows, spell, without_targets
from trainguard.core.facts.batch import IGNORE
from trainguard.core.facts.setup import TokenizerFacts
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Rule, Setup

READ_ROWS, LONGEST_ROW, FEWEST = 48, 128, 8


@dataclass
class Tally:
    rows: int = 0
    head: Counter[int] = field(default_factory=Counter)
    tail: Counter[int] = field(default_factory=Counter)
    """The tags of the words that begin beyond as many places as the row has words."""
    changes: int = 0
    """Pieces inside a word that have a tag, and another than the piece before."""
    inner: Counter[int] = field(default_factory=Counter)
    example: str = ""


RULE = Rule(__name__, __doc__, "warning", state=Tally)


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if tally.rows >= READ_ROWS or is_past_first_rows(supervision):
        yield DONE
        return
    ids, tokenizer = supervision.ids, setup.tokenizer
    if (
        supervision.kind != "tokens"
        or not setup.model.classes
        or ids is None
        or "labels" not in supervision.batch.columns
    ):
        yield without_targets(RULE, supervision)
        return
    if tokenizer is None:
        yield RULE.skipped("the run has no tokenizer to tell words from pieces")
        return
    for row, labels, real in zip(
        ids[: READ_ROWS - tally.rows], supervision.batch.array("labels"), supervision.real, strict=False
    ):
        pairs = [
            pair
            for pair in zip(row[real].tolist(), labels[real].tolist(), strict=True)
            if pair[0] not in tokenizer.added
        ]
        tally.rows += 1
        if 1 < len(pairs) <= LONGEST_ROW:
            _count(pairs, setup, tokenizer, tally)
    if len(tally.tail) != 1 or tally.changes < FEWEST // 2 or len(tally.inner) < 2:
        return
    ((fill, tail),) = tally.tail.items()
    if tail * (1 - tally.head[fill] / tally.head.total()) >= FEWEST:
        tally.rows = READ_ROWS
        yield RULE.warning(
            f"the tags are listed by word and not aligned to the subword tokens: they change inside {tally.changes} "
            f"words, as in {tally.example}, and run out before the last {tail} words, which all have "
            f"{'no label' if fill == IGNORE else f'label {fill}'}",
            fix="give each token the tag of its word, by encoding.word_ids(), and -100 to special tokens",
            rows=supervision.batch.rows,
            evidence={"changes_in_words": tally.changes, "words_without_tags": tail},
        )


def _count(pairs: list[tuple[int, int]], setup: Setup, tokenizer: TokenizerFacts, tally: Tally) -> None:
    inside = [False, *(_continues(tokenizer, first[0], second[0]) for first, second in pairwise(pairs))]
    words = inside.count(False)
    for place, (token, tag) in enumerate(pairs):
        if not inside[place]:
            (tally.head if place < words else tally.tail)[tag] += 1
        elif tag != IGNORE and place < words:
            tally.inner[tag] += 1
            if tag != pairs[place - 1][1]:
                tally.changes += 1
                tally.example = spell(setup, (pairs[place - 1][0], token))


def _continues(tokenizer: TokenizerFacts, before: int, token: int) -> bool:
    """Scripts without case have no spaces between words either."""
    text = tokenizer.decode([before, token]).lstrip()
    return text.isalpha() and text.lower() != text.upper()
