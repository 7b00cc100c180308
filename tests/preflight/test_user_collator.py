import pytest

from trainguard.engine.bad_input import BadInput
from trainguard.preflight.user_collator import import_collator, make_collator


def function(rows):
    return rows, None


def function_with_tokenizer(rows, tokenizer):
    return rows, tokenizer


def factory(tokenizer, pad=8):
    return lambda rows: (rows, tokenizer)


def bare_factory():
    return function


class Bare:
    def __call__(self, rows):
        return rows, None


class Padding:
    def __init__(self, vocabulary):
        self.vocabulary = vocabulary

    def __call__(self, rows):
        return rows, self.vocabulary


@pytest.mark.parametrize("found", [function, bare_factory, Bare, Bare(), Bare().__call__])
def test_collators_that_need_no_tokenizer(found):
    assert make_collator(found, "tokenizer")([1]) == ([1], None)


@pytest.mark.parametrize("found", [function_with_tokenizer, factory, Padding])
def test_collators_that_get_the_tokenizer(found):
    assert make_collator(found, "tokenizer")([1]) == ([1], "tokenizer")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("json", "module:name"),
        ("no_such_module:f", "No module"),
        ("json:nope", "nope"),
        ("math:pi", "cannot be called"),
    ],
)
def test_bad_names(spec, message):
    with pytest.raises(BadInput, match=message):
        import_collator(spec)
