"""The length limit truncates the answer in many rows.

Why: a truncated answer loses its ending and its stop token, so the model does not learn to stop. TRL drops a row whose
answer lies entirely beyond the limit, and the run silently trains on less data than it was given.

The thresholds depend on what can be seen:
- A check of a config or a script sees the rows before they are truncated. It warns if 5% lose part of their answer, and
  it is an error if more than half lose all of it. TRL's default packing, `bfd`, truncates long rows too. In a
  conversation without a mask, the chat template shows where the first answer begins. Of more than 2,000 such rows that
  are too long, a sample is read.
- If a TRL trainer has already truncated its rows, it warns if 25% of them, and at least 4, fill the limit without a
  stop token. During training, the first 256 rows are read. If the trainer has dropped more than half of the training
  rows because no answer is left in them, that is the same error as in a check, and stops the run before its first step.
- Under Axolotl, LLaMA-Factory and ms-swift the limit is known. It warns if at least 4 of at least 8 rows fill it and
  they are 25% of those read so far, or 5% of the first 256. Packed batches and preference pairs count too.
- Otherwise it warns if 25% of the first 64 answers end at the same length: without the stop token that the shorter ones
  have or, for an encoder-decoder, at a multiple of 8 or 10 that is more than twice as common as the 4 lengths below it.

Example:
    max_length: 256   # the prompts alone have about 250 tokens

Fix:
    max_length: 1024   # the finding gives the limit that keeps 99% of the answers whole

Quiet for: plain text, which has no answers, and packing that continues a row in the next block (`wrapped`,
`bfd_split`).

Reports: https://github.com/huggingface/trl/issues/3927, https://github.com/huggingface/trl/issues/6668
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from trainguard.checks.data.facts import Truncation
from trainguard.checks.labels.rules._tokens import is_packed, is_past_first_rows, stop_ids
from trainguard.core.facts.answers import Documents
from trainguard.core.facts.supervision import Supervision
from trainguard.core.rule import DONE, Findings, Rule, Setup

# Healthy recipes truncate a few long rows to save memory.
MIN_TRUNCATED_SHARE = 0.05
# Above this, most of the dataset adds nothing to the loss.
MAX_LOST_SHARE = 0.5
# For rows that are already truncated: how many are read, and which share of them must end at the limit.
READ_ROWS, MIN_SHARE_AT_LIMIT = 64, 0.25
# If the limit is known, a few rows are enough.
MIN_ROWS, MIN_TRUNCATED_ROWS = 8, 4


@dataclass
class AnswerLengths:
    finished: Counter[int] = field(default_factory=Counter)
    unfinished: Counter[int] = field(default_factory=Counter)
    """How many answers end at each position, with a stop token and without."""
    unfinished_answers: Counter[int] = field(default_factory=Counter)
    """The same without the prompts, which may have a separate limit."""
    is_decided: bool = False
    documents: int = 0
    full: int = 0
    """How many of those documents fill a known limit, and do not end in a stop token."""


RULE = Rule(
    __name__,
    __doc__,
    "warning",
    "error",
    state=AnswerLengths,
    otherwise="the trainer truncates no rows",
    commands=("check",),
    leaves_batches_valid=True,
)


def judge(cut: Truncation, setup: Setup, lengths: AnswerLengths) -> Findings:
    share = cut.cut / cut.rows
    if cut.enough is None:
        is_common = share >= MIN_SHARE_AT_LIMIT and cut.cut >= MIN_TRUNCATED_ROWS
    else:
        is_common = share >= MIN_TRUNCATED_SHARE
    lengths.is_decided |= is_common or cut.enough is not None
    if not is_common:
        return
    key = f"`{setup.framework.length_key}`" if setup.framework else cut.setting
    kept = "all" if cut.rows < 100 else "at least 99% of the"  # Of fewer rows, the 99th percentile is the longest.
    fix = f"Raise {key}" if cut.enough is None else f"Set {key} to {cut.enough}, which keeps {kept} answers whole"
    fix += ", or remove the long rows" * (cut.cut < cut.rows)
    is_error = cut.lost > MAX_LOST_SHARE * cut.rows
    if cut.enough is None and not setup.framework:
        fix += ". `trainguard check` gives the value to set, as it sees the rows before they are cut"
        fix += "" if is_error else ", and fails if most of them lose their whole answer"
    count = "about " * cut.is_estimate + f"{cut.lost:,}"
    lost = f", and {count} of them {'loses' if cut.lost == 1 else 'lose'} the whole answer" if cut.lost else ""
    yield RULE.finding(
        "error" if is_error else "warning",
        f"Answers are truncated: {key.strip('`')} {cut.limit:,} cuts the answer in {cut.cut:,} of {cut.rows:,} rows "
        f"({share:.0%}){lost}",
        fix=fix,
        evidence={
            "share": share,
            "cut": cut.cut,
            "lost": cut.lost,
            "limit": cut.limit,
            "limit_for_99_percent": cut.enough,
            "source_rows": list(cut.examples),
        },
    )


def judge_at_limit(documents: Documents, setup: Setup, lengths: AnswerLengths) -> Findings:
    if lengths.is_decided or not (framework := setup.framework) or not (limit := framework.length_limit):
        yield RULE.not_applicable("no framework sets a length limit")
        return
    stops, rows = list(stop_ids(setup)), list[int]()
    for ids, answer, document_rows in documents.each:
        if not len(answer) or answer[0] > 1:  # Plain text has no answer to cut.
            is_cut = limit - 1 <= len(ids) <= limit and not _ends_in_stop_token(ids, answer, stops)
            lengths.documents, lengths.full = lengths.documents + 1, lengths.full + is_cut
            rows += document_rows if is_cut else ()
    cut, seen = lengths.full, lengths.documents
    min_share = MIN_TRUNCATED_SHARE if documents.are_the_last else MIN_SHARE_AT_LIMIT
    if seen >= MIN_ROWS and cut >= max(MIN_TRUNCATED_ROWS, min_share * seen):
        lengths.is_decided = True
        yield RULE.warning(
            f"Answers are truncated: {framework.length_key} {limit:,} cuts the answer in {cut} of the first {seen} "
            "rows, which lose their ending and their stop token",
            fix=f"Raise `{framework.length_key}`" + ", or remove the long rows" * (cut < seen),
            rows=tuple(dict.fromkeys(rows)),
            evidence={"share": cut / seen, "cut": cut, "limit": limit, "key": framework.length_key},
        )


def _ends_in_stop_token(ids: np.ndarray, answer: np.ndarray, stops: list[int]) -> bool:
    """Among the last tokens of the answer, or right after it."""
    return bool(len(answer) and np.isin([*ids[answer[-3:]], *ids[answer[-1] :][:3]], stops).any())


def judge_cut_rows(supervision: Supervision, setup: Setup, lengths: AnswerLengths) -> Findings:
    if lengths.is_decided or (is_past_first_rows(supervision) and not (lengths.finished or lengths.unfinished)):
        yield DONE
        return
    written = supervision.written(None) if supervision.kind in ("causal", "seq2seq") else None
    if written is None or supervision.cut or is_packed(supervision) or not (stops := list(stop_ids(setup))):
        yield RULE.not_applicable("the batches hold no answers that end in a stop token")
        return
    for row, (tokens, targets) in enumerate(zip(*written, strict=True)):
        start = 0 if supervision.kind == "seq2seq" else int(supervision.real[row].argmax())
        if len(positions := np.flatnonzero(targets)) and (supervision.kind == "seq2seq" or positions[0] > start + 1):
            ends = np.isin(tokens[positions[-3:]], stops).any()
            (lengths.finished if ends else lengths.unfinished)[int(positions[-1]) + 1 - start] += 1
            lengths.unfinished_answers.update([] if ends else [len(positions)])
    counts = lengths.finished + lengths.unfinished
    if (rows := counts.total()) < READ_ROWS:
        return
    lengths.is_decided, limit = True, max(counts)
    if lengths.finished and (lengths.unfinished.keys() == {limit} or len(lengths.unfinished_answers) == 1):
        limit = limit if lengths.unfinished.keys() == {limit} else max(lengths.unfinished_answers)
        cut, detail = lengths.unfinished.total(), "and have lost the stop token that the others end in"
    elif supervision.kind == "seq2seq" and not (limit % 8 and limit % 10) and len(counts) > 4:
        near = sum(counts[limit - back] for back in range(1, 5))
        cut, detail = counts[limit] * (counts[limit] > 2 * near), "far more than at the lengths just below"
    else:
        return
    if cut >= MIN_SHARE_AT_LIMIT * rows:
        yield RULE.warning(
            f"Answers are truncated: {cut} of {rows} end at exactly {limit:,} tokens, {detail}",
            fix=f"Raise the max_length of {limit:,} with which the rows are tokenized, or remove the long rows",
            evidence={"share": cut / rows, "cut": cut, "limit": limit},
        )
