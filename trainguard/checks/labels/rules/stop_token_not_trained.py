"""No stop token reaches the loss, so the model does not learn to stop.

Why: with the pad token set to EOS, a collator that masks padding by its id masks every real EOS too. Or the answers
were never given one. The loss looks fine, and the tuned model writes on until `max_new_tokens`. Stop tokens are taken
from the tokenizer, the generation config and the end of an assistant's turn in the chat template. Whole
texts and a decoder's labels should end in one too, and generation should stop at the one that is
trained.

Example:
    tokenizer.pad_token = tokenizer.eos_token
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)

Fix: pad with another token, or mask by position: `labels[attention_mask == 0] = -100`.

Quiet for: a pad token equal to EOS where EOS is still trained, pretraining chunks, rows that are cut by the limit, and
answers of a single token.

Reports: https://github.com/huggingface/transformers/issues/23530, https://github.com/huggingface/trl/issues/976
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from trainguard.checks.labels.rules._tokens import (
    around,
    describe_token,
    is_packed,
    pad_id,
    stop_ids,
    trailing,
    without_targets,
)
from trainguard.core.facts.supervision import Supervision, run_length
from trainguard.core.remedies import remedy
from trainguard.core.rule import Findings, Rule, Setup

# Chat templates put a line break or two after the stop token.
TAIL_TOKENS = 3
# A chunk of pretraining text ends in a stop token only by chance; finished texts all do.
FEWEST_ROWS, ENDING_SHARE = 2, 0.5
# Rows of one length are such chunks unless nearly all of them end that way.
FEWEST_CHUNKS, CHUNK_SHARE = 3, 0.9
# A row as long as the longest may have lost its stop token to truncation, so it takes many of those to tell.
FULL_ROWS = 32
# Chunks of one length have a short one at the end of each file, and no more.
WHOLE_TEXTS = 32


@dataclass
class Tally:
    settled: bool = False
    rows: int = 0
    masked: int = 0
    answers: list[int] = field(default_factory=list)
    """The lengths of rows that have a masked prompt and no stop token."""
    longest: int = 0
    uneven: bool = False
    texts: Counter[int] = field(default_factory=Counter)
    """The lengths of plain texts, or of a decoder's labels, that have no stop token."""
    endings: dict[int, int] = field(default_factory=dict)
    """The last token of each distinct one."""


RULE = Rule(__name__, __doc__, "warning", state=Tally, suppressed_by=("answers-truncated",))
_APPEND = "append tokenizer.eos_token to each answer, and see that the length limit does not cut it off"


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    ids, trained = supervision.ids, supervision.trained
    if tally.settled:
        return
    if supervision.kind == "seq2seq" and setup.tokenizer and stop_ids(setup) and "labels" in supervision.batch.columns:
        yield from _judge_labels(supervision, setup, tally)
        return
    if supervision.kind != "causal" or ids is None or trained is None:
        yield without_targets(RULE, supervision)
        return
    if not (stops := stop_ids(setup)):
        yield RULE.not_applicable("neither the model nor the tokenizer names a stop token")
        return
    is_stop = reduce(np.logical_or, map(ids.__eq__, stops))
    if (is_stop & trained).any():
        tally.settled = True
        yield from _judge_generation(set(ids[is_stop & trained].tolist()), setup)
        return
    if supervision.cut:
        if trained.any():
            yield RULE.skipped("the rows are cut among ranks, and this rank's stretch may not hold their ends")
        return
    pad = pad_id(setup)
    ends = ids.shape[1] - trailing(~supervision.real if supervision.mask is not None else ids == pad)
    if tally.rows >= 2 * WHOLE_TEXTS and trained.shape[1] > 1 and trained[:, 1].all() and not is_stop.any():
        tally.rows += len(ids)  # More plain text, of which the opening rows have told enough.
        return
    starts = run_length(~supervision.real)
    opening = np.take_along_axis(trained, np.minimum(starts + 1, trained.shape[1] - 1)[:, None], axis=1)
    inside = (np.arange(ids.shape[1]) > starts[:, None]) & (np.arange(ids.shape[1]) < ends[:, None])
    if (
        opening.all() and not (is_stop & (inside | (supervision.mask is None))).any()
    ):  # Plain text without a stop token.
        if setup.tokenizer and supervision.rows_before < 2 * WHOLE_TEXTS and not is_packed(supervision):
            texts = [row[start:end] for row, start, end in zip(ids, starts, ends, strict=True)]
            yield from _judge_texts(texts, supervision, setup, tally)
        lengths = {*ends.tolist(), tally.longest} - {0}
        tally.rows += len(ids)
        tally.longest = max(lengths, default=0)
        tally.uneven |= len(lengths) > 1
        return
    masked, unfinished = np.zeros(len(ids), bool), np.zeros(len(ids), bool)
    example = (0, 0)
    for row in np.flatnonzero(trained.any(axis=1)).tolist():
        targets, end = np.flatnonzero(trained[row]), int(ends[row])
        tally.rows += 1
        tally.uneven |= tally.longest not in (0, end)
        tally.longest = max(tally.longest, end)
        after = np.flatnonzero(is_stop[row, targets[-1] + 1 : end])
        if len(after) and (after[0] == 0 or end - targets[-1] <= TAIL_TOKENS + 1):
            masked[row], example = True, (row, int(targets[-1] + 1 + after[0]))
        elif is_stop[row, max(end - TAIL_TOKENS, targets[0]) : end].any():
            masked[row], example = True, (row, int(np.flatnonzero(is_stop[row, :end])[-1]))
        elif len(targets) > 1 and supervision.real[row, : targets[0]].sum() > 1 and setup.tokenizer:
            unfinished[row] = True
            example = example if masked.any() else (row, end - 1)
            tally.answers = [*tally.answers, end][:FULL_ROWS]
    tally.masked += int(masked.sum())

    text = around(setup, ids[example[0], : ends[example[0]]], example[1])
    fewest, share = (FEWEST_ROWS, ENDING_SHARE) if tally.uneven else (FEWEST_CHUNKS, CHUNK_SHARE)
    if masked.any() and tally.masked >= max(fewest, share * tally.rows):
        stop = int(ids[example])
        cause = ", and it is also the pad token" if stop == pad else ""
        fix = "keep the label of the stop token that ends each answer"
        if stop == pad:
            fix = "pad with another token than the stop token, or mask by position: labels[attention_mask == 0] = -100"
        tally.settled = True
        yield RULE.warning(
            f"{tally.masked} of {tally.rows} rows end in "
            f"{describe_token(setup, stop)}, but its label is always -100{cause}, "
            f"so the model will not learn to stop: {text}",
            fix=remedy(setup, "stop token", fix),
            rows=supervision.rows(masked),
            evidence={"stop_id": stop, "pad_id": pad, "rows": tally.rows, "masked": tally.masked, "text": text},
        )
    elif unfinished.any() and _never_finished(tally):
        tally.settled = True
        yield RULE.warning(
            f"the prompts are masked, and none of {len(tally.answers)} answers ends in a stop token such as "
            f"{describe_token(setup, min(stops))}, so the model will not learn to stop: {text}",
            fix=remedy(setup, "stop token", _APPEND),
            rows=supervision.rows(unfinished),
            evidence={"stop_ids": sorted(stops), "rows": len(tally.answers), "text": text},
        )


def _judge_labels(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    labels = supervision.batch.array("labels")
    if trained := stop_ids(setup).intersection(labels.ravel().tolist()):
        tally.settled = True
        yield from _judge_generation(set(trained), setup)
    else:
        written = (labels >= 0) & (labels != pad_id(setup))
        yield from _judge_texts(
            [row[kept] for row, kept in zip(labels, written, strict=True)], supervision, setup, tally
        )


def _judge_texts(texts: list[np.ndarray], batch: Supervision, setup: Setup, tally: Tally) -> Findings:
    """A text is whole if others are longer. Texts of one length are if they end alike, which chunks do not."""
    if not (texts := [text for text in texts if len(text) > 1]) or batch.rows_before >= 2 * WHOLE_TEXTS:
        return
    tally.texts.update(map(len, texts))
    tally.endings |= {hash(text.tobytes()): int(text[-1]) for text in texts}
    example = min(texts, key=len)
    alike = sum(count for _, count in Counter(tally.endings.values()).most_common(2))
    whole = tally.texts.total() - tally.texts[max(tally.texts, default=0)]
    if whole >= max(WHOLE_TEXTS, ENDING_SHARE * tally.texts.total()) or alike >= max(
        WHOLE_TEXTS, CHUNK_SHARE * len(tally.endings)
    ):
        tally.settled, text = True, around(setup, example, len(example))
        yield RULE.warning(
            f"none of {tally.texts.total()} texts ends in an EOS or stop token such as "
            f"{describe_token(setup, min(stop_ids(setup)))}"
            f", though most are whole, so the model will not learn to stop: {text}",
            fix="append tokenizer.eos_token to each text",
            rows=batch.batch.rows,
            evidence={"stop_ids": sorted(stop_ids(setup)), "rows": tally.texts.total(), "text": text},
        )


def _judge_generation(trained: set[int], setup: Setup) -> Findings:
    if (stops := setup.model.generation_stops) and trained.isdisjoint(stops):
        yield RULE.warning(
            f"the model is trained to end with {describe_token(setup, min(trained))}, but generation stops only at the "
            f"eos_token_id of its generation config, {describe_token(setup, min(stops))}, so it will write on",
            fix=f"set model.generation_config.eos_token_id = {sorted(stops | trained)}",
            location="model.generation_config.eos_token_id",
            evidence={"stop_id": min(trained), "generation_stops": sorted(stops)},
        )


def _never_finished(tally: Tally) -> bool:
    complete = sum(length < tally.longest for length in tally.answers)
    return complete >= FEWEST_ROWS or len(tally.answers) >= FULL_ROWS
