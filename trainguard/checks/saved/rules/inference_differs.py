"""The saved tokenizer, processor, chat template or generation config is missing, or is not as it was in training.

Why: the weights can be right and the answers still be garbage, or never end. `trainguard verify` has the saved
tokenizer encode the run's own rows and render a conversation, compares the settings for images and sound, and looks
for the token that ended the trained answers among those at which `generate` stops. Without a record, it takes that
token from the template. It is an error if the tokenizer does not load, or if the Trainer saved one and it is gone. A
whole model that was saved without the tokenizer of its base is a note.

Example:
    tokenizer.chat_template = CHATML  # answers end in <|im_end|>
    trainer.train()
    trainer.save_model()  # generation_config.json still stops at <|endoftext|> alone

Fix: save the run's tokenizer beside the model, and list the token in `eos_token_id` of generation_config.json.

Quiet for: a template that is written otherwise and renders the same; a pad token that was set and not saved; further
stop tokens; a template whose turns the run did not train; a run that had no tokenizer; an adapter
whose tokenizer is its base's.
"""

from collections.abc import Iterator

from trainguard.checks.saved.facts import Change, Inference
from trainguard.core.rule import Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "error", "warning", "note", commands=("verify",))

_SHOWN = 60


def judge(saved: Inference, setup: Setup) -> Findings:
    faults = "; ".join(_of_tokenizer(saved))
    if saved.failure or "tokenizer" in saved.lost:
        fault = f"the saved tokenizer cannot be used: {saved.failure}" if saved.failure else _gone("tokenizer")
        yield RULE.error(fault, fix=_saving("tokenizer", saved), location=saved.folder)
    elif faults:
        changed = f"the run's tokenizer was changed and not saved, and in that of {saved.stand_in}"
        opening = changed if saved.stand_in else "in the saved tokenizer"
        yield RULE.warning(f"{opening}, {faults}", fix=_saving("tokenizer", saved), location=saved.folder)
    elif "tokenizer" in saved.unsaved:
        message = "the folder has no tokenizer, so AutoTokenizer and pipeline cannot use it alone"
        message += f"; the run's is that of {saved.stand_in}" if saved.stand_in else ""
        yield RULE.note(message, fix=_saving("tokenizer", saved), location=saved.folder)
    where, fix = f"the processor of {saved.folder}", _saving("processor", saved)
    if "processor" in saved.lost:
        yield RULE.error(_gone("processor"), fix=fix, location=where)
    elif saved.processor:
        yield RULE.warning(f"in the processor, {some(list(map(_changed, saved.processor)))}", fix=fix, location=where)
    elif "processor" in saved.unsaved:
        message = "the folder has no processor, so AutoProcessor and pipeline cannot use it alone"
        yield RULE.note(message, fix=fix, location=where)
    if saved.ends:
        ids = [number for number, _ in saved.ends]
        names = some([f"{token} ({number})" if token else f"token {number}" for number, token in saved.ends])
        ending = "the rows were trained to end in" if saved.ends_trained else "the chat template ends an answer with"
        stops = f"stops only at {some(saved.stops)}" if saved.stops else "has no stop token"
        yield RULE.warning(
            f"{ending} {names}, and generation {stops}, so it will write on past the answer",
            fix=f"set eos_token_id to {[*ids, *saved.stops]} in a generation_config.json in {saved.folder}",
            location=saved.stops_from,
            evidence={"ends": ids, "stops": list(saved.stops)},
        )


def _saving(part: str, saved: Inference) -> str:
    return f"save the {part} that the run used: {part}.save_pretrained({saved.folder!r})"


def _gone(part: str) -> str:
    return f"the folder has no {part}, and the Trainer saves the run's with the model"


def _changed(change: Change) -> str:
    return f"{change.name} is {'missing' if change.now is None else change.now}, where the run had {change.before}"


def _of_tokenizer(saved: Inference) -> Iterator[str]:
    if change := saved.template:
        if change.now is None:
            yield "there is no chat template that renders a conversation, and the run had one"
        else:
            pairs = enumerate(zip(change.before, change.now, strict=False))
            first = next((i for i, (a, b) in pairs if a != b), min(len(change.before), len(change.now)))
            shown = slice(max(first - _SHOWN // 3, 0), first + _SHOWN)
            yield f"the chat template renders {change.now[shown]!r}, where the run's gave {change.before[shown]!r}"
    if saved.broken_template:
        yield f"the chat template is cut off or no Jinja: {saved.broken_template}"
    if saved.vocabulary:
        yield _changed(saved.vocabulary)
    yield from map(_changed, saved.special)
    if (change := saved.ids) and not saved.vocabulary:
        yield f"{change.name[:_SHOWN]!r} gets other ids: {change.now}, where the run had {change.before}"
