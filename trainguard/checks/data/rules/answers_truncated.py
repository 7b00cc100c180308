"""The length limit cuts the answer in a real share of rows.

Why: a cut answer loses its ending and its stop token, so the model learns to run on. TRL drops a row whose answer
lies wholly beyond the limit, and the run silently trains on less data than it was given.

Example:
    max_length: 256   # the prompts alone have about 250 tokens

Fix:
    max_length: 1024   # the finding gives the limit that keeps 99% of the answers whole

Quiet for: plain text, which has no answers, and packing that carries the rest of a row over (`wrapped`, `bfd_split`).
Where rows are already cut, as they are live, it shows in answers that pile up at one length: without the stop token
that the shorter ones have, or at a round length that few answers come near. Under Axolotl, LLaMA-Factory and
ms-swift the limit is known, and the first 256 rows are read, also from packed batches and preference pairs.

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
CUT_SHARE = 0.05
# Beyond this, most of the data that the job names adds nothing to the loss.
LOST_SHARE = 0.5
# Of rows that are already cut, so many are read, and this share of them must be cut.
READ_ROWS, PILED_SHARE = 64, 0.25
# Where the limit is known, a few rows tell.
FEWEST_ROWS, FEWEST_CUT = 8, 4


@dataclass
class Lengths:
    finished: Counter[int] = field(default_factory=Counter)
    unfinished: Counter[int] = field(default_factory=Counter)
    """How many answers end at each place, with a stop token and without."""
    unfinished_answers: Counter[int] = field(default_factory=Counter)
    """The same without the prompts, which may have a limit of their own."""
    settled: bool = False
    documents: int = 0
    full: int = 0
    """Of those, how many fill a limit that is known, and have no stop token at their end."""


RULE = Rule(__name__, __doc__, "warning", "error", state=Lengths, commands=("check",))


def judge(cut: Truncation, setup: Setup, lengths: Lengths) -> Findings:
    share = cut.cut / cut.rows
    is_real = share >= CUT_SHARE if cut.enough is not None else share >= PILED_SHARE and cut.cut >= FEWEST_CUT
    lengths.settled |= is_real or cut.enough is not None
    if not is_real:
        return
    fix = "raise {}" if cut.enough is None else f"set {{}} to {cut.enough}, which keeps 99% of the answers whole"
    key = f"`{setup.framework.length_key}`" if setup.framework else cut.setting
    lost = f"; {cut.lost:,} lose all of it, and teach no answer" if cut.lost else ""
    yield RULE.finding(
        "error" if cut.lost > LOST_SHARE * cut.rows else "warning",
        f"{key.strip('`')} {cut.limit:,} cuts the answer in {cut.cut:,} of {cut.rows:,} rows ({share:.0%}){lost}",
        fix=f"{fix.format(key)}, or remove the long rows",
        evidence={
            "share": share,
            "cut": cut.cut,
            "lost": cut.lost,
            "limit": cut.limit,
            "limit_for_99_percent": cut.enough,
            "source_rows": list(cut.examples),
        },
    )


def judge_at_limit(documents: Documents, setup: Setup, lengths: Lengths) -> Findings:
    if lengths.settled or not (framework := setup.framework) or not (limit := framework.length_limit):
        yield RULE.not_applicable("no framework sets a length limit")
        return
    stops, rows = list(stop_ids(setup)), list[int]()
    for ids, answer, its_rows in documents.each:
        if not len(answer) or answer[0] > 1:  # Plain text has no answer to cut.
            is_cut = limit - 1 <= len(ids) <= limit and not (
                len(answer) and np.isin(ids[answer[-1] :][:3], stops).any()
            )
            is_cut = is_cut and not np.isin(ids[answer[-3:]], stops).any()
            lengths.documents, lengths.full = lengths.documents + 1, lengths.full + is_cut
            rows += its_rows if is_cut else ()
    cut, seen = lengths.full, lengths.documents
    if seen >= FEWEST_ROWS and cut >= max(FEWEST_CUT, (CUT_SHARE if documents.are_the_last else PILED_SHARE) * seen):
        lengths.settled = True
        yield RULE.warning(
            f"{framework.length_key} {limit:,} cuts the answer in {cut} of the first {seen} rows, which lose their "
            "ending and their stop token",
            fix=f"raise `{framework.length_key}`, or remove the long rows",
            rows=tuple(dict.fromkeys(rows)),
            evidence={"share": cut / seen, "cut": cut, "limit": limit, "key": framework.length_key},
        )


def judge_cut_rows(supervision: Supervision, setup: Setup, lengths: Lengths) -> Findings:
    if lengths.settled or (is_past_first_rows(supervision) and not (lengths.finished or lengths.unfinished)):
        yield DONE
        return
    written = supervision.written(None) if supervision.kind in ("causal", "seq2seq") else None
    if written is None or supervision.cut or is_packed(supervision) or not (stops := list(stop_ids(setup))):
        yield RULE.not_applicable("the batches hold no answers that end in a stop token")
        return
    for row, (tokens, targets) in enumerate(zip(*written, strict=True)):
        start = 0 if supervision.kind == "seq2seq" else int(supervision.real[row].argmax())
        if len(places := np.flatnonzero(targets)) and (supervision.kind == "seq2seq" or places[0] > start + 1):
            ends = np.isin(tokens[places[-3:]], stops).any()
            (lengths.finished if ends else lengths.unfinished)[int(places[-1]) + 1 - start] += 1
            lengths.unfinished_answers.update([] if ends else [len(places)])
    everything = lengths.finished + lengths.unfinished
    if (rows := everything.total()) < READ_ROWS:
        return
    lengths.settled, limit = True, max(everything)
    if lengths.finished and (lengths.unfinished.keys() == {limit} or len(lengths.unfinished_answers) == 1):
        limit = limit if lengths.unfinished.keys() == {limit} else max(lengths.unfinished_answers)
        cut, loss = lengths.unfinished.total(), "and have lost the stop token that the others end in"
    elif supervision.kind == "seq2seq" and not (limit % 8 and limit % 10) and len(everything) > 4:
        near = sum(everything[limit - back] for back in range(1, 5))
        cut, loss = everything[limit] * (everything[limit] > 2 * near), "and few come near that"
    else:
        return
    if cut >= PILED_SHARE * rows:
        yield RULE.warning(
            f"{cut} of {rows} answers are truncated: they end at exactly {limit:,} tokens, {loss}",
            fix=f"raise the max_length of {limit:,} with which the rows are tokenized, or remove the long rows",
            evidence={"share": cut / rows, "cut": cut, "limit": limit},
        )
