"""Word-level tags are used as token labels without being aligned to the subword tokens.

Why: after the first word that is split into subwords, each tag lands on an earlier word than the one it belongs to.
Subwords use up tags, so the last words of a row have none left. The rule reads the first 48 rows, and skips those of
more than 128 tokens. It warns only if all of these hold. The tag changes inside at least 4 words. One tag is followed
inside words by two different tags, which no alignment scheme produces. The words past the end of the tag list all have
the same label, although at least 8 of them would be expected to have another. Two tokens count as one word if they
decode to letters without a space, in a script that has upper and lower case. Other scripts are not checked.

Example:
    row = tokenizer(words, is_split_into_words=True)
    row["labels"] = [-100, *tags, -100]

Fix:
    row["labels"] = [-100 if word is None else tags[word] for word in row.word_ids()]

Quiet for: tags on each word's first subword only; tags repeated on every subword, also if `B-` becomes `I-`.

Reports: https://github.com/nlpaueb/gr-nlp-toolkit/pull/13
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from trainguard.checks.labels.rules._tokens import is_past_first_rows, quote, without_targets
from trainguard.core.facts.batch import IGNORE
from trainguard.core.facts.setup import TokenizerFacts
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Need, Rule, Setup

ROWS_TO_READ, MAX_ROW_TOKENS = 48, 128
MIN_CHANGES_IN_WORDS, MIN_MISSING_TAGS = 4, 8


@dataclass
class Tally:
    rows: int = 0
    head: Counter[int] = field(default_factory=Counter)
    tail: Counter[int] = field(default_factory=Counter)
    """The labels of words that begin within, and beyond, the first n tokens of a row of n words."""
    transitions: Counter[tuple[int, int]] = field(default_factory=Counter)
    """For labelled subwords inside a word: the label of the previous token, and their label."""
    example: str = ""


_IS_CLASSIFIER = Need(lambda setup: setup.model.classes, "the model is not a classifier")

RULE = Rule(__name__, __doc__, "warning", state=Tally, needs=(_IS_CLASSIFIER,))


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    if tally.rows >= ROWS_TO_READ or is_past_first_rows(supervision):
        yield DONE
        return
    ids, tokenizer = supervision.ids, setup.tokenizer
    if supervision.kind != "tokens" or ids is None or "labels" not in supervision.batch.columns:
        yield without_targets(RULE, supervision)
        return
    if tokenizer is None:
        yield RULE.skipped("there is no tokenizer to find the word boundaries with")
        return
    labels = supervision.batch.array("labels")
    for row, tags, real in zip(ids[: ROWS_TO_READ - tally.rows], labels, supervision.real, strict=False):
        pairs = zip(row[real].tolist(), tags[real].tolist(), strict=True)
        tagged = [(token, tag) for token, tag in pairs if token not in tokenizer.added]
        tally.rows += 1
        if 1 < len(tagged) <= MAX_ROW_TOKENS:
            _count(tagged, setup, tokenizer, tally)
    changes = sum(count for (before, tag), count in tally.transitions.items() if before != tag)
    if len(tally.tail) != 1 or changes < MIN_CHANGES_IN_WORDS or _follows_a_scheme(tally):
        return
    ((fill, tail),) = tally.tail.items()
    if tail * (1 - tally.head[fill] / tally.head.total()) >= MIN_MISSING_TAGS:
        yield RULE.warning(
            f"Word-level tags are not aligned to the subword tokens, so they label the wrong words: the tag changes "
            f"inside {changes} words, as in {tally.example}, and the tags run out early, so {tail} words at the "
            "ends of rows all have "
            f"{'no label' if fill == IGNORE else f'label {fill}'}",
            fix="Give each token the tag of its word using encoding.word_ids(), and -100 to special tokens",
            rows=supervision.batch.rows,
            evidence={"changes_in_words": changes, "words_without_tags": tail},
        )
        yield DONE


def _follows_a_scheme(tally: Tally) -> bool:
    """In aligned labels, a subword's tag follows from the previous one: it is repeated, or `B-` becomes `I-`."""
    return len({before for before, _ in tally.transitions}) == len(tally.transitions)


def _count(tagged: list[tuple[int, int]], setup: Setup, tokenizer: TokenizerFacts, tally: Tally) -> None:
    inside = [False, *(_is_one_word(tokenizer, first[0], second[0]) for first, second in pairwise(tagged))]
    words = inside.count(False)
    for position, (token, tag) in enumerate(tagged):
        if not inside[position]:
            (tally.head if position < words else tally.tail)[tag] += 1
        elif tag != IGNORE and position < words:
            previous_token, previous_tag = tagged[position - 1]
            tally.transitions[previous_tag, tag] += 1
            if tag != previous_tag:
                tally.example = quote(setup, (previous_token, token))


def _is_one_word(tokenizer: TokenizerFacts, before: int, token: int) -> bool:
    """Chinese, Japanese and Thai have no spaces between words, so scripts without letter case are left out."""
    text = tokenizer.decode([before, token]).lstrip()
    return text.isalpha() and text.lower() != text.upper()
