"""Hand-built batches and a toy tokenizer for the fact tests. Nothing here imports torch."""

import re
from dataclasses import replace

import numpy as np

from trainguard.core.facts.batch import IGNORE, Batch, Column
from trainguard.core.facts.setup import ModelFacts, Setup, TokenizerFacts
from trainguard.core.facts.supervision import Supervision

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "<image>", "<|startoftranscript|>"]
PAD, BOS, EOS, UNK, TURN_START, TURN_END, IMAGE, TRANSCRIPT = range(len(SPECIAL))
_TOKENS = list(SPECIAL)


def encode(text):
    """One token a word. A word that starts with ## continues the previous one, and ~ before a word is ignored."""
    words = [word.removeprefix("~") for word in text.split()]
    _TOKENS.extend(word for word in dict.fromkeys(words) if word not in _TOKENS)
    return tuple(map(_TOKENS.index, words))


class _Tokenizer:
    def __init__(self, adds_bos):
        self._start = [BOS] if adds_bos else []

    def __call__(self, text):
        return {"input_ids": [*self._start, *encode(text)]}

    def convert_ids_to_tokens(self, token_id):
        return _TOKENS[token_id]

    def decode(self, ids):
        return re.sub(r"(^| )##(?!#)", "", " ".join(_TOKENS[i] for i in ids))


def job(*, pad=PAD, unknown=UNK, adds_bos=True, model=None, **fields):
    """The setup of a causal Transformers model with a tokenizer. `model` overrides the model's facts."""
    stops, added = frozenset({EOS, TURN_END}), dict(enumerate(SPECIAL))
    tokenizer = TokenizerFacts(32000, pad, BOS, stops, added, frozenset(), _Tokenizer(adds_bos), unknown)
    facts = ModelFacts(vocabulary=32000, causal=True, takes_mask=True, stock=True, library=True)
    return Setup(replace(facts, **model or {}), tokenizer, **fields)


def padded(rows, value):
    width = max(map(len, rows))
    return np.array([[*row, *[value] * (width - len(row))] for row in rows])


def batch(number=1, **values):
    columns = {
        key: Column(value.shape, True, "labels" if key == "labels" else "ids", 0, int(value.max()))
        for key, value in values.items()
    }
    return Batch(columns, values, tuple(range(len(next(iter(values.values()))))), number=number)


def causal(texts, *, pad=PAD, **fields):
    """Right-padded rows. A word with ~ before it has the label -100."""
    ids, mask = padded(list(map(encode, texts)), pad), padded([[True] * len(text.split()) for text in texts], False)
    trained = padded([[not word.startswith("~") for word in text.split()] for text in texts], False)
    trained[:, 0] = False
    values = batch(input_ids=ids, labels=np.where(trained, ids, IGNORE))
    return replace(Supervision(values, ids, mask, "causal", trained), **fields)


def masked(text):
    return " ".join(f"~{word}" for word in text.split())


def seq2seq(targets, *, label_pad=IGNORE, **columns):
    ids, labels = (
        np.array([encode("Translate: good morning")] * len(targets)),
        padded(list(map(encode, targets)), label_pad),
    )
    return Supervision(batch(input_ids=ids, labels=labels, **columns), ids, None, "seq2seq", labels != IGNORE)
