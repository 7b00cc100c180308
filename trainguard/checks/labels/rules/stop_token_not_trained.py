"""No stop token is trained, so the model does not learn to stop.

Why: the loss looks fine, but the tuned model generates until `max_new_tokens`. Stop tokens are taken from the
tokenizer, the generation config and the end of an assistant turn in the chat template. Rows are read until one of four
faults is clear. A row counts as *complete* if it is shorter than the longest row read so far, so it was not truncated.

- The stop token is there but its label is -100, as when the pad token is EOS and the collator masks padding by id.
  It is reported for at least 2 rows and 50% of those read, or 3 and 90% if all have the same length.
- Answers after a masked prompt have no stop token. It is reported for 2 complete rows, or for any 32 rows.
- Plain texts or a decoder's labels have none. It is reported once 32 of the first 64 rows are complete. Rows of equal
  length may be pretraining chunks, which end anywhere. They count as complete if 32 distinct rows, and 90% of all, end
  in the two most common last tokens, as whole sentences end in a full stop or a question mark.
- A stop token is trained, but it is not an `eos_token_id` of the generation config.

It also reports TRL's `eos_token` setting, once 8 rows that were not truncated have been read and no row had that token.
This is a note if the rows train another stop token, at which generation still stops. Under sequence parallelism, the
rule is skipped on a rank that has targets but no stop token.

Example:
    tokenizer.pad_token = tokenizer.eos_token
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)

Fix: use a separate pad token, or mask by position: `labels[attention_mask == 0] = -100`.

Quiet for: a pad token equal to EOS if EOS is still trained; pretraining chunks; truncated rows; single-token answers.

Reports: https://github.com/huggingface/transformers/issues/23530, https://github.com/huggingface/trl/issues/976
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from trainguard.checks.labels.rules._tokens import (
    FIRST_ROWS,
    describe_token,
    is_packed,
    is_past_first_rows,
    pad_id,
    quote_around,
    stop_ids,
    trailing,
    without_targets,
)
from trainguard.core.facts.supervision import Supervision, run_length
from trainguard.core.findings import Finding
from trainguard.core.remedies import remedy
from trainguard.core.rule import DONE, Findings, Need, Rule, Setup

# Chat templates put a line break or two after the stop token.
TAIL_TOKENS = 3
# A chunk of pretraining text ends in a stop token only by chance, but complete texts all do.
MIN_ROWS, MIN_SHARE = 2, 0.5
# Rows of equal length count as such chunks unless nearly all of them end alike.
MIN_EQUAL_LENGTH_ROWS, MIN_EQUAL_LENGTH_SHARE = 3, 0.9
# A row as long as the longest may have lost its stop token to truncation, so many of those are needed.
MIN_FULL_LENGTH_ANSWERS = 32
# Chunks of equal length have only one short chunk at the end of each file.
MIN_COMPLETE_TEXTS = 32
# A token that the user has named as EOS should end each of them.
MIN_ROWS_WITHOUT_EOS = 8


@dataclass
class Tally:
    has_trained_stop: bool = False
    rows: int = 0
    longest: int = 0
    lengths_vary: bool = False
    masked_stops: int = 0
    answer_rows: list[int] = field(default_factory=list)
    """The lengths of rows that have a masked prompt and no stop token."""
    text_lengths: Counter[int] = field(default_factory=Counter)
    """Of plain texts, or of a decoder's labels, that have no stop token."""
    last_tokens: dict[int, int] = field(default_factory=dict)
    """By the hash of each such text."""
    rows_without_eos: int = 0
    """Complete rows that lack the token of the `eos_token` setting."""
    is_eos_decided: bool = False

    def add_rows(self, lengths: list[int]) -> None:
        self.rows += len(lengths)
        distinct = {*lengths, self.longest} - {0}
        self.longest = max(distinct, default=0)
        self.lengths_vary |= len(distinct) > 1


@dataclass
class CausalRows:
    """A batch for a causal model in which no stop token is trained."""

    supervision: Supervision
    ids: np.ndarray
    trained: np.ndarray
    is_stop: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    """Where each row begins and ends, without its padding."""


_HAS_STOP_TOKEN = Need(stop_ids, "neither the model nor the tokenizer has a stop token")

RULE = Rule(
    __name__, __doc__, "warning", "note", state=Tally, needs=(_HAS_STOP_TOKEN,), suppressed_by=("answers-truncated",)
)


def judge(supervision: Supervision, setup: Setup, tally: Tally) -> Findings:
    ids, trained = supervision.ids, supervision.trained
    if finding := _eos_setting_unused(supervision, setup, tally):
        yield finding
        yield DONE
        return
    if tally.has_trained_stop:
        if tally.is_eos_decided:
            yield DONE
        return
    if supervision.kind == "seq2seq" and setup.tokenizer and "labels" in supervision.batch.columns:
        finding = _diagnose_decoder(supervision, setup, tally)
    elif supervision.kind == "causal" and ids is not None and trained is not None:
        finding = _diagnose_causal(supervision, ids, trained, setup, tally)
        if supervision.cut and not tally.has_trained_stop and trained.any():
            yield RULE.skipped("the rows are split across ranks, and this rank's shards may not include their ends")
    else:
        yield without_targets(RULE, supervision)
        return
    if finding:
        yield finding
        yield DONE


def _eos_setting_unused(supervision: Supervision, setup: Setup, tally: Tally) -> Finding | None:
    """TRL appends its `eos_token` to plain text, but a conversation has only the tokens that its template writes."""
    if tally.is_eos_decided:
        return None
    eos, ids, trained = _named_eos(setup), supervision.ids, supervision.trained
    if eos is None or supervision.cut or is_past_first_rows(supervision):
        tally.is_eos_decided = True
        return None
    if supervision.kind != "causal" or ids is None or trained is None:
        return None
    tally.is_eos_decided = bool(((ids == eos) & supervision.real).any())
    if tally.is_eos_decided:
        return None
    stops, limit, ending = list(stop_ids(setup)), getattr(setup.args, "max_length", None), None
    for row, real, targets in zip(ids, supervision.real, trained, strict=True):
        last = [token for token in row[targets][-TAIL_TOKENS:].tolist() if token in stops]
        ending = last[-1] if last else ending
        tally.rows_without_eos += bool(last) or (not is_packed(supervision) and (not limit or real.sum() < limit))
    if tally.rows_without_eos < MIN_ROWS_WITHOUT_EOS:
        return None
    tally.is_eos_decided, count = True, tally.rows_without_eos
    absent = f"eos_token is {describe_token(setup, eos)}, which is in none of the first {count} complete rows"
    evidence = {"stop_id": eos, "rows": count}
    if ending is None and not (tally.has_trained_stop or np.isin(ids[trained], stops).any()):
        fix = "Set eos_token to the token with which the rows end, or use a chat template that ends each answer with it"
        return RULE.warning(f"The model is not trained to stop: {absent}", fix=fix, evidence=evidence)
    if ending is None or setup.tokenizer is None:
        return None
    if (known := setup.model.generation_stops) and ending not in known:
        return None  # That is the fourth diagnosis.
    return RULE.note(
        f"The EOS token is never trained: {absent}. The rows end in {describe_token(setup, ending)}, so code that "
        "stops only at the saved tokenizer's EOS token will not stop",
        fix=f"Set eos_token to {setup.tokenizer.token(ending)!r}, or leave that setting out",
        evidence=evidence,
    )


def _named_eos(setup: Setup) -> int | None:
    """The id of the `eos_token` setting, if the tokenizer has taken it over."""
    named = getattr(setup.args, "eos_token", None)
    if not named or setup.tokenizer is None or setup.tokenizer.source.eos_token != named:
        return None
    return int(setup.tokenizer.source.eos_token_id)


def _diagnose_decoder(supervision: Supervision, setup: Setup, tally: Tally) -> Finding | None:
    labels = supervision.batch.array("labels")
    if trained_stops := stop_ids(setup).intersection(labels.ravel().tolist()):
        tally.has_trained_stop = True
        return _generation_ignores_stop(set(trained_stops), setup)
    is_text = (labels >= 0) & (labels != pad_id(setup))
    return _texts_lack_stop([row[kept] for row, kept in zip(labels, is_text, strict=True)], supervision, setup, tally)


def _diagnose_causal(
    supervision: Supervision, ids: np.ndarray, trained: np.ndarray, setup: Setup, tally: Tally
) -> Finding | None:
    is_stop = reduce(np.logical_or, map(ids.__eq__, stop_ids(setup)))
    if (is_stop & trained).any():
        tally.has_trained_stop = True
        return _generation_ignores_stop(set(ids[is_stop & trained].tolist()), setup)
    if supervision.cut:
        return None
    if tally.rows >= FIRST_ROWS and trained.shape[1] > 1 and trained[:, 1].all() and not is_stop.any():
        tally.rows += len(ids)  # More plain text, which the first rows have already decided.
        return None
    ends = ids.shape[1] - trailing(~supervision.real if supervision.mask is not None else ids == pad_id(setup))
    rows = CausalRows(supervision, ids, trained, is_stop, run_length(~supervision.real), ends)
    if not _is_plain_text(rows):
        tally.add_rows(ends[trained.any(axis=1)].tolist())
        masked, unfinished = _classify_endings(rows)
        return _stop_is_masked(masked, rows, setup, tally) or _answers_lack_stop(unfinished, rows, setup, tally)
    tally.add_rows(ends.tolist())
    if not setup.tokenizer or is_packed(supervision):
        return None
    texts = [row[start:end] for row, start, end in zip(ids, rows.starts, ends, strict=True)]
    return _texts_lack_stop(texts, supervision, setup, tally)


def _is_plain_text(rows: CausalRows) -> bool:
    """Whether no row has a masked prompt or a stop token."""
    positions, starts = np.arange(rows.ids.shape[1]), rows.starts[:, None]
    is_second_trained = np.take_along_axis(rows.trained, np.minimum(starts + 1, len(positions) - 1), axis=1)
    inside = (positions > starts) & (positions < rows.ends[:, None])
    return bool(is_second_trained.all()) and not (rows.is_stop & (inside | (rows.supervision.mask is None))).any()


def _classify_endings(rows: CausalRows) -> tuple[dict[int, int], list[int]]:
    """The rows that end in a masked stop token, with its position, and those whose answer has no stop token."""
    masked, unfinished = {}, []
    for row in np.flatnonzero(rows.trained.any(axis=1)).tolist():
        targets, end = np.flatnonzero(rows.trained[row]), int(rows.ends[row])
        after = np.flatnonzero(rows.is_stop[row, targets[-1] + 1 : end])
        if len(after) and (after[0] == 0 or end - targets[-1] <= TAIL_TOKENS + 1):
            masked[row] = int(targets[-1] + 1 + after[0])
        elif rows.is_stop[row, max(end - TAIL_TOKENS, targets[0]) : end].any():
            masked[row] = int(np.flatnonzero(rows.is_stop[row, :end])[-1])
        elif len(targets) > 1 and rows.supervision.real[row, : targets[0]].sum() > 1:
            unfinished.append(row)
    return masked, unfinished


def _stop_is_masked(masked: dict[int, int], rows: CausalRows, setup: Setup, tally: Tally) -> Finding | None:
    tally.masked_stops += len(masked)
    fewest, share = (MIN_ROWS, MIN_SHARE) if tally.lengths_vary else (MIN_EQUAL_LENGTH_ROWS, MIN_EQUAL_LENGTH_SHARE)
    if not masked or tally.masked_stops < max(fewest, share * tally.rows):
        return None
    row, position = max(masked.items())
    stop, pad = int(rows.ids[row, position]), pad_id(setup)
    text = quote_around(setup, rows.ids[row, : rows.ends[row]], position)
    cause, fix = "", "Keep the label of the stop token that ends each answer, instead of setting it to -100"
    if stop == pad:
        cause = ", because it is also the pad token"
        fix = "Use a pad token other than the stop token. Or mask the padding by position instead of by id: "
        fix += "labels[attention_mask == 0] = -100"
    return RULE.warning(
        f"The model is not trained to stop: the label of the stop token {describe_token(setup, stop)} is always "
        f"-100{cause}. In a sample of {tally.rows} rows, {tally.masked_stops} end in it, as in {text}",
        fix=remedy(setup, "stop token", fix),
        rows=rows.supervision.rows(np.isin(np.arange(len(rows.ids)), list(masked))),
        evidence={"stop_id": stop, "pad_id": pad, "rows": tally.rows, "masked": tally.masked_stops, "text": text},
    )


def _answers_lack_stop(unfinished: list[int], rows: CausalRows, setup: Setup, tally: Tally) -> Finding | None:
    if not unfinished or not setup.tokenizer:
        return None
    tally.answer_rows = [*tally.answer_rows, *rows.ends[unfinished].tolist()][:MIN_FULL_LENGTH_ANSWERS]
    not_truncated = sum(length < tally.longest for length in tally.answer_rows)
    if not_truncated < MIN_ROWS and len(tally.answer_rows) < MIN_FULL_LENGTH_ANSWERS:
        return None
    example, stops = rows.ids[unfinished[-1], : rows.ends[unfinished[-1]]], sorted(stop_ids(setup))
    text = quote_around(setup, example, len(example) - 1)
    fix = "Append tokenizer.eos_token to each answer, and check that truncation does not remove it"
    return RULE.warning(
        f"The model is not trained to stop: in a sample of {len(tally.answer_rows)} answers, none ends in a stop token "
        f"such as {describe_token(setup, stops[0])}. One ends in {text}",
        fix=remedy(setup, "stop token", fix),
        rows=rows.supervision.rows(np.isin(np.arange(len(rows.ids)), unfinished)),
        evidence={"stop_ids": stops, "rows": len(tally.answer_rows), "text": text},
    )


def _texts_lack_stop(texts: list[np.ndarray], supervision: Supervision, setup: Setup, tally: Tally) -> Finding | None:
    """A text is complete if others are longer. Texts of equal length are if they end alike, which chunks do not."""
    if supervision.rows_before >= FIRST_ROWS or not (texts := [text for text in texts if len(text) > 1]):
        return None
    tally.text_lengths.update(map(len, texts))
    tally.last_tokens |= {hash(text.tobytes()): int(text[-1]) for text in texts}
    total = tally.text_lengths.total()
    shorter = total - tally.text_lengths[max(tally.text_lengths)]
    alike = sum(count for _, count in Counter(tally.last_tokens.values()).most_common(2))
    most_are_shorter = shorter >= max(MIN_COMPLETE_TEXTS, MIN_SHARE * total)
    most_end_alike = alike >= max(MIN_COMPLETE_TEXTS, MIN_EQUAL_LENGTH_SHARE * len(tally.last_tokens))
    if not (most_are_shorter or most_end_alike):
        return None
    example, stops = min(texts, key=len), sorted(stop_ids(setup))
    text = quote_around(setup, example, len(example))
    return RULE.warning(
        f"The model is not trained to stop: in a sample of {total} texts, none ends in an EOS or stop token such as "
        f"{describe_token(setup, stops[0])}, although most are not truncated. One ends in {text}",
        fix="Append tokenizer.eos_token to each text",
        rows=supervision.batch.rows,
        evidence={"stop_ids": stops, "rows": total, "text": text},
    )


def _generation_ignores_stop(trained: set[int], setup: Setup) -> Finding | None:
    if not (stops := setup.model.generation_stops) or not trained.isdisjoint(stops):
        return None
    return RULE.warning(
        f"Generation will not stop where the model ends its answer: it is trained to end with "
        f"{describe_token(setup, min(trained))}, but the generation config's eos_token_id is "
        f"{describe_token(setup, min(stops))}",
        fix=f"Set model.generation_config.eos_token_id = {sorted(stops | trained)}",
        location="model.generation_config.eos_token_id",
        evidence={"stop_id": min(trained), "generation_stops": sorted(stops)},
    )
