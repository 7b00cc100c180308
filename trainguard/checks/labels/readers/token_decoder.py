"""Turns token ids into the text that each stands for."""

from collections.abc import Iterator
from functools import cache
from itertools import groupby

from trainguard.core.facts.setup import TokenizerFacts
from trainguard.core.report_data import Token

_REPLACEMENT_CHARACTER = "\ufffd"
_MAX_TOKENS_PER_CHARACTER = 4
_MIN_COLLAPSED_REPEATS = 4


class TokenDecoder:
    def __init__(self, tokenizer: TokenizerFacts | None) -> None:
        self._tokenizer = tokenizer
        self.text = cache(self._text_of)

    def tokens(self, ids: list[int]) -> Iterator[Token]:
        """Long repeats, such as padding and image placeholders, become one entry."""
        pending: list[int] = []
        for token_id, group in groupby(ids):
            if (repeats := len(list(group))) >= _MIN_COLLAPSED_REPEATS:
                yield from self._characters(pending)
                yield Token(self.text(token_id), (token_id,), repeats=repeats)
                pending = []
            else:
                pending += [token_id] * repeats
        yield from self._characters(pending)

    def _characters(self, ids: list[int]) -> Iterator[Token]:
        start = 0
        while start < len(ids):
            token = Token(self.text(ids[start]), (ids[start],))
            if _REPLACEMENT_CHARACTER in token.text:
                token = self._joined(ids[start : start + _MAX_TOKENS_PER_CHARACTER]) or token
            yield token
            start += len(token.ids)

    def _joined(self, ids: list[int]) -> Token | None:
        for size in range(2, len(ids) + 1):
            if self._in_vocabulary(ids[size - 1]) and _REPLACEMENT_CHARACTER not in (text := self._decode(ids[:size])):
                return Token(text, tuple(ids[:size]))
        return None

    def _text_of(self, token_id: int) -> str:
        if self._tokenizer is None or not self._in_vocabulary(token_id):
            return f"#{token_id}" if token_id >= 0 else str(token_id)
        alone = self._decode([token_id])
        if _REPLACEMENT_CHARACTER in alone or token_id in self._tokenizer.added:
            return alone
        # Many decoders drop the space before a text's first token, so the token is decoded in second position.
        return self._decode([token_id, token_id]).removeprefix(alone) or f"#{token_id}"

    def _in_vocabulary(self, token_id: int) -> bool:
        return self._tokenizer is not None and 0 <= token_id < self._tokenizer.size

    def _decode(self, ids: list[int]) -> str:
        assert self._tokenizer is not None
        return self._tokenizer.decode(ids)
