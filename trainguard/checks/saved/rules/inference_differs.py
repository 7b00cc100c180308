"""The saved tokenizer, processor, chat template or stop tokens are missing, or differ from training.

Why: even with the right weights, the answers can be garbage or never end. `trainguard verify` encodes training rows and
renders a conversation with the saved tokenizer, compares the image and audio settings, and checks that `generate` stops
at the token that ended the training answers. That token must end at least half of the sampled rows. Without a record,
it is taken from the chat template.

It is an error if the tokenizer does not load, or if Trainer saved a tokenizer or processor that is now gone.
Differences are a warning. A full model that was saved without its tokenizer or processor is a note.

Example:
    tokenizer.chat_template = CHATML  # answers end in <|im_end|>
    trainer.train()
    trainer.save_model()  # generation_config.json still stops only at <|endoftext|>

Fix: save the run's tokenizer with the model, and add the token to `eos_token_id` in generation_config.json.

Quiet for: a template whose source differs but renders the same text; a pad token that was set and not saved; additional
stop tokens; a template whose turns the run did not train on; a run without a tokenizer; an adapter that uses its base
model's tokenizer.
"""

from collections.abc import Iterator

from trainguard.checks.saved.facts import Change, Inference
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "error", "warning", "note", commands=("verify",))

_SHOWN_CHARS = 60


def judge(saved: Inference, setup: Setup) -> Findings:
    yield from _tokenizer(saved)
    yield from _processor(saved)
    yield from _stop_tokens(saved)


def _tokenizer(saved: Inference) -> Findings:
    where, fix = saved.folder, _save_again("tokenizer", saved)
    if saved.failure:
        yield RULE.error(f"The saved tokenizer does not work: {saved.failure}", fix=fix, location=where)
    elif "tokenizer" in saved.lost:
        yield RULE.error(_lost("tokenizer"), fix=fix, location=where)
    elif differences := "; ".join(_tokenizer_differences(saved)):
        opening = "The saved tokenizer differs from training:"
        if saved.stand_in:
            opening = f"The tokenizer was changed and not saved, so the one from {saved.stand_in} is loaded instead:"
        elif saved.broken_template:  # Found without a record, so there is no training to compare with.
            opening = "The saved tokenizer is broken:"
        yield RULE.warning(f"{opening} {differences}", fix=fix, location=where)
    elif "tokenizer" in saved.unsaved:
        message = "The folder has no tokenizer, so AutoTokenizer and pipeline cannot load one from it"
        message += f". The run used that of {saved.stand_in}" if saved.stand_in else ""
        yield RULE.note(message, fix=fix, location=where)


def _processor(saved: Inference) -> Findings:
    where, fix = f"the processor of {saved.folder}", _save_again("processor", saved)
    if "processor" in saved.lost:
        yield RULE.error(_lost("processor"), fix=fix, location=where)
    elif saved.processor:
        differences = some(list(map(_difference, saved.processor)))
        yield RULE.warning(f"The saved processor differs from training: {differences}", fix=fix, location=where)
    elif "processor" in saved.unsaved:
        message = "The folder has no processor, so AutoProcessor and pipeline cannot load one from it"
        yield RULE.note(message, fix=fix, location=where)


def _stop_tokens(saved: Inference) -> Findings:
    if not saved.ends:
        return
    ids = [number for number, _ in saved.ends]
    names = some([f"{token} ({number})" if token else f"token {number}" for number, token in saved.ends])
    ending = "answers were trained to end in" if saved.ends_trained else "the chat template ends an answer with"
    stops = f"stops only at {some(saved.stops)}" if saved.stops else "has no stop token"
    yield RULE.warning(
        f"Generation will not stop after an answer: {ending} {names}, but generation {stops}",
        fix=f"Set eos_token_id to {[*ids, *saved.stops]} in a generation_config.json in {saved.folder}",
        location=saved.stops_from,
        evidence={"ends": ids, "stops": list(saved.stops)},
    )


def _save_again(part: str, saved: Inference) -> str:
    return f"Save the {part} that the run used: {part}.save_pretrained({saved.folder!r})"


def _lost(part: str) -> str:
    return f"The folder has no {part}, although Trainer saved one with the model"


def _difference(change: Change) -> str:
    if change.now is None:
        return f"{change.name} is missing, but was {change.before} in the run"
    return f"{change.name} is {change.now}, but the run had {change.before}"


def _template_difference(change: Change) -> str:
    if change.now is None:
        return "it has no chat template, or one that fails, but the run had a working one"
    pairs = enumerate(zip(change.before, change.now, strict=False))
    first = next((i for i, (a, b) in pairs if a != b), min(len(change.before), len(change.now)))
    shown = slice(max(first - _SHOWN_CHARS // 3, 0), first + _SHOWN_CHARS)
    return f"the chat template renders {change.now[shown]!r} instead of {change.before[shown]!r}"


def _tokenizer_differences(saved: Inference) -> Iterator[str]:
    if saved.template:
        yield _template_difference(saved.template)
    if saved.broken_template:
        yield f"the chat template is truncated or not valid Jinja: {saved.broken_template}"
    if saved.vocabulary:
        yield _difference(saved.vocabulary)
    yield from map(_difference, saved.special)
    if (change := saved.ids) and not saved.vocabulary:
        yield f"{change.name[:_SHOWN_CHARS]!r} is encoded as {change.now} instead of {change.before}"
