"""Greedy answers to the recorded prompts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from trainguard.checks.results.facts.examination import MIN_ANSWERS, Answers, Written
from trainguard.compat import models
from trainguard.records.tokens import special_ids
from trainguard.verification.examination.budget import Budget
from trainguard.verification.examination.rows import Kind, Row, have_same_prompt, input_noun, prompt_of
from trainguard.verification.examination.runner import MAX_TOKENS, Runner

MAX_ANSWERS, MAX_NEW_TOKENS, SPARE_TOKENS = 16, 128, 8
CONTINUED_TOKENS = 32
"""Of a row that has no prompt: the most that the model is given, and the most that it adds."""
_DECODER_PREFIX = 5
"""Whisper begins an answer with up to four tokens of its own."""
_PREFILL_SHARE = 0.4
_TELLING_TOKENS = 32
"""Enough of a longer answer to judge it by."""


@dataclass
class Question:
    row: Row
    prompt: Row
    wanted: list[int]
    has_end: bool
    """Whether the wanted answer is whole, so that the model's should end too."""


class Writer:
    """Asks the saved model, and then its base, the same questions."""

    def __init__(self, rows: Sequence[Row], kind: Kind, tokenizer: Any) -> None:
        self._tokenizer, self._kind, self._special = tokenizer, kind, special_ids(tokenizer)
        if kind == "ctc":  # The token between words may count as special.
            self._special &= {tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id}
        self.continues_text = not any(row.answer for row in rows)
        self.questions: list[Question] = []
        self.limit = 0
        for row in sorted(rows, key=lambda row: _room_for(len(row.wanted)) > MAX_NEW_TOKENS):
            question = _continuation(row) if self.continues_text else _question(row, kind)
            if question and not any(have_same_prompt(question.prompt, q.prompt, kind) for q in self.questions):
                self.questions.append(question)
            if len(self.questions) == MAX_ANSWERS:
                break

    def ask(self, runner: Runner, stops: Sequence[int]) -> Answers | None:
        """As many of the first questions as there is time for."""
        written: list[Written] = []
        while batch := self._next_batch(runner, self.questions[len(written) :]):
            device = runner.device
            if not (answers := self._generate(runner, batch, stops)) and device == runner.device:
                break
            if len(written) >= MIN_ANSWERS and self.answers([*written, *answers]).are_cut:
                break
            written += answers
        return self.answers(written) if written else None

    def transcribed(self, logits: dict[Row, Tensor], blank: int) -> Answers | None:
        """A CTC model's answers need no further pass."""
        paths = (logits[each.row].argmax(1).unique_consecutive() for each in self.questions if each.row in logits)
        written = [self._written(path[path != blank].tolist(), None) for path in paths]
        return self.answers(written) if written else None

    def wanted(self, count: int) -> Answers:
        return self.answers([self._written(each.wanted, True) for each in self.questions[:count]])

    def answers(self, written: Sequence[Written]) -> Answers:
        return Answers(tuple(written), tuple(self._plain(_ids(each.prompt)) for each in self.questions[: len(written)]))

    def prompt_text(self, question: Question) -> str:
        """A causal model's keeps the special tokens of its template, with one for each run of image tokens."""
        noun, ids = input_noun(question.prompt, self._kind), _ids(question.prompt)
        if self._kind == "causal":
            kept = [now for last, now in pairwise([-1, *ids]) if now != last or now not in self._special]
            text = self._decode(kept).strip(" ")
        else:
            text = self._decode(self._plain(ids)).strip()
        return " ".join(filter(None, ["" if noun == "prompt" else f"({noun})", text]))

    def ending(self) -> list[int]:
        """The special tokens that most whole answers end in."""
        whole = [each.wanted for each in self.questions if each.has_end]
        counts = Counter(token for wanted in whole for token in self._special.intersection(wanted[-3:]))
        return [token for token, count in counts.most_common() if 2 * count > len(whole)]

    def unheeded_end(self, stops: Sequence[int]) -> str | None:
        ending = self.ending()
        return (
            str(self._tokenizer.convert_ids_to_tokens(ending[0])) if ending and set(ending).isdisjoint(stops) else None
        )

    def _next_batch(self, runner: Runner, questions: Sequence[Question]) -> Sequence[Question]:
        prompts = [replace(each.prompt, encoded=each.row.encoded) for each in questions]
        for size, prompt in enumerate(prompts, 1):
            fits = size == 1 or size * max(each.length for each in prompts[:size]) <= MAX_TOKENS
            fits = fits and (size == 1 or runner.can_join(prompts[0], prompt))
            if not (fits and runner.budget.allows(runner.seconds_for(prompts[:size]) / _PREFILL_SHARE)):
                return questions[: size - 1]
        return questions

    def _generate(self, runner: Runner, questions: Sequence[Question], stops: Sequence[int]) -> list[Written]:
        prompts = [replace(each.prompt, encoded=each.row.encoded) for each in questions]
        base = models.without_adapters(runner.model)
        if (limit := self._limit(runner, base.config, questions)) < 1:
            return []
        watcher, config = _Watcher(runner.budget, limit), base.generation_config
        # These keep a model from stopping at its stop token, or stop it without one.
        is_free = not config.stop_strings and max(config.min_length or 0, config.min_new_tokens or 0) <= SPARE_TOKENS
        ids: dict[str, Any] = {"eos_token_id": list(stops)} if stops else {}
        if not 0 <= (config.pad_token_id or 0) < (runner.facts.vocabulary or 1):
            ids["pad_token_id"] = 0  # Finished rows are fed with it.
        with runner.calling():
            runner.model.generate(
                **runner.collate(prompts, side="left" if self._kind == "causal" else "right"),
                max_new_tokens=limit,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                use_cache=True,
                disable_compile=True,
                stop_strings=None,
                stopping_criteria=StoppingCriteriaList([watcher]),
                **ids,
            )
        if watcher.new is None:
            return []
        self.limit, rows = self.limit or limit, watcher.new.tolist()
        # A config may force a stop token at the limit.
        ends = [next((place for place, token in enumerate(ids[: limit - 1]) if token in stops), None) for ids in rows]
        steps = len(rows[0]) if None in ends else limit
        can_tell = [is_free and each.has_end and _room_for(len(each.wanted)) <= steps for each in questions]
        written = []
        for question, tokens, end, is_known in zip(questions, rows, ends, can_tell, strict=True):
            is_cut = end is None and steps < min(len(question.wanted), _TELLING_TOKENS)
            written.append(self._written(tokens[:end], end is not None if is_known else None)._replace(is_cut=is_cut))
        return written

    def _limit(self, runner: Runner, config: Any, questions: Sequence[Question]) -> int:
        longest, facts = max(len(each.wanted) for each in questions), runner.facts
        wanted = longest if self.continues_text else min(_room_for(longest), MAX_NEW_TOKENS)
        if self._kind == "causal":
            used = max(each.prompt.length for each in questions) + facts.virtual_tokens
            return min(wanted, facts.max_positions - used - 1) if facts.max_positions else wanted
        positions = getattr(config, "max_target_positions", None) or facts.max_positions
        return min(wanted, positions - _DECODER_PREFIX) if positions else wanted

    def _written(self, ids: Sequence[int], stopped: bool | None) -> Written:
        plain = self._plain(ids)
        return Written(plain, self._decode(plain), stopped)

    def _plain(self, ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(token for token in ids if token not in self._special)

    def _decode(self, ids: Sequence[int]) -> str:
        """A model may have more outputs than its tokenizer has tokens."""
        size, options = len(self._tokenizer), {"group_tokens": False} if self._kind == "ctc" else {}
        return str(self._tokenizer.decode([token for token in ids if token < size], **options))


class _Watcher(StoppingCriteria):
    """Keeps the new tokens, as `generate` returns them differently for each kind of model, and ends it in time."""

    def __init__(self, budget: Budget, limit: int) -> None:
        self._budget, self._limit, self._start = budget, limit, 0
        self.new: Tensor | None = None
        self._is_over = False

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        if self.new is None:
            self._start = input_ids.shape[1] - 1
        # Whisper starts again after a timestamp.
        self._is_over |= self.new is not None and input_ids.shape[1] - self._start <= self.new.shape[1]
        if not self._is_over:
            self.new = input_ids[:, self._start :].clone()
            self._budget.progress(input_ids.shape[1] - self._start, self._limit, "tokens")
        return torch.full((len(input_ids),), self._is_over or not self._budget.allows(0), device=input_ids.device)


def _question(row: Row, kind: Kind) -> Question | None:
    if row.answer is None:
        return None
    is_whole = not row.is_cut or row.answer[1] < len(row.target)
    return Question(row, Row(prompt_of(row, kind), row.wanted[:1]), row.wanted.tolist(), is_whole)


def _continuation(row: Row) -> Question | None:
    given = min(row.length // 2, CONTINUED_TOKENS)
    if not given or any(value.is_floating_point() for value in row.inputs.values()):
        return None
    return Question(row, Row(row.first(given), row.target[:1]), _ids(row)[given : given + CONTINUED_TOKENS], False)


def _room_for(wanted: int) -> int:
    return 2 * wanted + SPARE_TOKENS


def _ids(row: Row) -> list[int]:
    return row.inputs["input_ids"][0].tolist() if row.length else []
