"""The prompts, pixels or audio that a script gives the model are not prepared as in training.

Why: a fine-tuned model answers well only in the format that it was trained on. trainguard records what at least 90% of
the first training prompts begin and end with, such as a chat template, a system turn or a task prefix. It warns if most
prompts of a call lack a part of that, or if none of the script's tokenizers encodes text as the run's did. White space
and dates are not compared. A second BOS token, padding without a mask, and an id or a length that is beyond the
model's embeddings are found without a record too. A decoder's row counts as padded from two pad tokens on.

Images are on another scale if the gap between neighboring pixel values differs by over 8%. Where resizing has blurred
that gap, they are if they pass the training range by half its width, or have no negative value although each training
image had. Pixels and audio are also compared by their standard deviation, which may differ by a factor of 50, or of 4
for audio that was normalized.

Example:
    inputs = tokenizer("What is LoRA?", return_tensors="pt")  # the run trained on apply_chat_template
    model.generate(**inputs)

Fix: build the inputs with the run's tokenizer or processor, and with the same template or prefix.

Quiet for: new content; other lengths; a prefilled answer; more turns; a system turn that training did not have; dark or
bright images; a warm-up with noise or one repeated token; a chat with a model that was trained on plain text without
answers.
"""

from collections.abc import Callable

from trainguard.checks.inference.facts import Bounds, Media, PromptFormat, Prompts, Scale, TokenizerInUse
from trainguard.checks.inference.rules import _format
from trainguard.checks.inference.rules._format import both_sides, lacking, squeezed
from trainguard.core.findings import Unknown
from trainguard.core.rule import DONE, Findings, Rule, Setup

RULE = Rule(__name__, __doc__, "warning", commands=("inference",), once=True)

NOISE_PEAK = 2.7
"""A warm-up with `torch.randn` exceeds it. No image does under the usual normalization."""
STEP_RATIO, SPREAD_RATIO, NORMALIZED_RATIO = 1.08, 50, 4
_CHAT = "tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors='pt', return_dict=True)"
_Fault = tuple[str, str]


def judge_prompts(prompts: Prompts, setup: Setup) -> Findings:
    if fault := _second_bos(prompts) or _format_fault(prompts) or _padding(prompts):
        yield RULE.warning(fault[0], fix=fault[1], location=prompts.location)
        yield DONE
    elif prompts.trained is None:
        yield Unknown(RULE.id, "no record of the training inputs was found")


def judge_tokenizer(tokenizer: TokenizerInUse, setup: Setup) -> Findings:
    if (change := tokenizer.differing) is not None:
        yield RULE.warning(
            f"Wrong tokenizer: {tokenizer.source or 'this one'} gives other token ids than the tokenizer used in "
            f"training, for the recorded text {change.name[:60]!r}. The ids from the first difference on begin with"
            f"\ntraining: {change.trained}\nhere:     {change.now}",
            fix="Load the tokenizer that was saved with the model, and do not override its settings",
            location=f"the tokenizer in the model call at {tokenizer.location}",
        )
        yield DONE


def judge_bounds(bounds: Bounds, setup: Setup) -> Findings:
    if bounds.what == "token":
        message = f"Token id {bounds.needed} is out of range for the embedding, which has {bounds.rows} rows: the "
        message += "tokenizer has added tokens that this model lacks"
        fix = (
            "Use the tokenizer that was saved with the model, and add no tokens to it. To pad, reuse an existing token"
        )
    else:
        message = f"The input is too long for the model: it has {bounds.needed} tokens, and the position embedding has "
        message += f"{bounds.rows}" + (f". Training rows had up to {most}" if (most := bounds.longest_trained) else "")
        fix = f"Pass truncation=True and a max_length of at most {bounds.rows} to the tokenizer, or split the text"
    yield RULE.warning(message, fix=fix, location=f"input_ids at {bounds.location}")
    yield DONE


def judge_media(media: Media, setup: Setup) -> Findings:
    if _is_on_another_scale(media):
        what = "Images are not rescaled and normalized" if media.is_image else "The audio is not scaled and normalized"
        settings = ", ".join(f"{name}={value}" for name, value in media.settings)
        steps = media.now.step / media.trained.step if media.now.step and media.trained.step else 1.0
        factor = f", with pixel values {steps:.3g} times as far apart" * (not 1 / STEP_RATIO < steps < STEP_RATIO)
        yield RULE.warning(
            f"{what} as in training: the input {media.column!r} is on another scale{factor}"
            f"\ntraining: {_scale(media.trained)}\nhere:     {_scale(media.now)}",
            fix=f"Prepare the inputs with the run's processor{f' ({settings})' if settings else ' or transforms'}",
            location=f"{media.column} at {media.location}",
        )
        yield DONE


def _second_bos(prompts: Prompts) -> _Fault | None:
    if (bos := prompts.second_bos) is None:
        return None
    here = next((text for text in prompts.texts if squeezed(text).startswith(2 * squeezed(bos))), prompts.texts[0])
    sides = f": {here[:80]!r}"
    if (trained := prompts.trained) and (example := _example(trained)):
        sides = both_sides(example, here, [bos], in_here=True)
    fix = "Pass add_special_tokens=False when you tokenize text that already has the template's special tokens"
    return f"The prompt starts with a second BOS token ({bos}){sides}", fix


def _padding(prompts: Prompts) -> _Fault | None:
    if not prompts.has_unmasked_padding:
        return None
    return (
        "The batch is padded but has no attention_mask, so the model attends to the padding",
        "Pass all that the tokenizer returns, as in model(**inputs) or model.generate(**inputs)",
    )


def _format_fault(prompts: Prompts) -> _Fault | None:
    if (trained := prompts.trained) is None:
        return None
    checks: list[Callable[[PromptFormat, str, Prompts], _Fault | None]] = [_untrained_template, _start, _end]
    for check in checks:
        faults = [fault for text in prompts.texts if (fault := check(trained, text, prompts))]
        if 2 * len(faults) > len(prompts.texts):
            return faults[0]
    return None


def _untrained_template(trained: PromptFormat, text: str, prompts: Prompts) -> _Fault | None:
    has_format = trained.has_answers or any(
        part != trained.bos for part in _format.start_parts(trained, keeps_words=False)
    )
    if not (has_format and trained.rows and _has_chat(trained, text)) or _is_chat(trained):
        return None
    sides = both_sides(trained.rows[0], text, [trained.chat_end], at_end=True, in_here=True)
    fix = "Give the model plain prompts in the training format, or train it on conversations (a `messages` column)"
    return f"The prompt uses the chat template, but the model was trained without it{sides}", fix


def _start(trained: PromptFormat, text: str, prompts: Prompts) -> _Fault | None:
    parts = _format.start_parts(trained, keeps_words=prompts.kind == "encoder-decoder")
    is_opening = prompts.kind == "decoder" and squeezed(trained.start).startswith(squeezed(text))
    if is_opening or not (missing := lacking(parts, text)):
        return None
    sides, expected = both_sides(_example(trained), text, missing), trained.start[: _end_of(trained.start, parts)]
    words = [part for part in missing if part not in trained.tags]
    if (
        _is_chat(trained)
        and not any(tag in text for tag in trained.tags if tag != trained.bos)
        and not _has_chat(trained, text)
    ):
        return f"The prompt lacks the chat template that the model was trained with{sides}", f"Build it with {_CHAT}"
    if not words and (missing == [trained.bos] or prompts.kind != "decoder"):
        return f"The prompt lacks the special token {missing[0]} that training prompts begin with{sides}", _SPECIAL
    if _is_chat(trained) and _has_chat(trained, text):
        fix = (
            f"Begin the messages with the system turn of the training data, so that the prompt starts with {expected!r}"
        )
        return f"The prompt lacks the system turn or instruction that the training prompts had{sides}", fix
    # The tokenizer adds the first special token, such as [CLS].
    added = parts[0] if prompts.kind != "decoder" and parts[0] in trained.tags else trained.bos
    what = "task prefix" if prompts.kind == "encoder-decoder" else "template or prefix"
    return (
        f"The prompt lacks the {what} that the training prompts had{sides}",
        f"Start each prompt with {expected.removeprefix(added).lstrip(' ')!r}",
    )


def _end(trained: PromptFormat, text: str, prompts: Prompts) -> _Fault | None:
    if prompts.kind != "decoder":
        if not (missing := lacking(_format.end_parts(trained), text)):
            return None
        sides = both_sides(trained.rows[0] if trained.rows else trained.end, text, missing, at_end=True)
        fix = _SPECIAL if set(missing) <= set(trained.tags) else f"End each prompt with {''.join(missing)!r}"
        return f"The prompt lacks the ending that the training prompts had{sides}", fix
    if not prompts.generates:
        return None
    marker = _format.answer_marker(trained)
    _, found, answer = squeezed(text).rpartition(squeezed("".join(marker))) if marker else ("", "", squeezed(text))
    closing = [tag for tag in trained.closing if squeezed(tag) in answer]
    is_closed = (
        closing and answer.endswith(squeezed(closing[0])) and (found or not marker) and answer != squeezed(trained.bos)
    )
    example = _prompt_of(trained)
    if is_closed and (answer == squeezed(closing[0]) if marker else _has_only_one_end(trained, closing[0])):
        fix = "Tokenize the prompt without the EOS token: set add_eos_token=False, or leave it out of the text"
        sides = both_sides(example, text, closing[:1], at_end=True, in_here=True)
        return (
            f"The prompt ends with the EOS token {closing[0]}, which in training came only after the answer{sides}",
            fix,
        )
    if not marker or (found and not closing):
        return None
    sides = both_sides(example, text, _format.not_reached(marker, text), at_end=True)
    if _is_chat(trained) and not any(squeezed(text).endswith(squeezed(tag)) for tag in trained.closing):
        fix = "Raise max_length, or shorten the message before you apply the chat template"
        return f"The prompt is truncated, and has lost the chat template's generation prompt{sides}", fix
    if _is_chat(trained):
        return (
            f"The prompt lacks the chat template's generation prompt, which opens the answer{sides}",
            f"Build it with {_CHAT}",
        )
    expected = trained.end[trained.end.rfind(marker[0]) :]
    return (
        f"The prompt does not end in the format that stood before each training answer{sides}",
        f"End it with {expected!r}",
    )


_SPECIAL = "Encode the text with tokenizer(text), which adds the special tokens, and not with add_special_tokens=False"


def _has_chat(trained: PromptFormat, text: str) -> bool:
    """A template may add more to its generation prompt than it puts before an answer in training."""
    parts = _format.answer_marker(PromptFormat(end="\n" + trained.chat_end, tags=trained.tags, closing=trained.closing))
    return bool(parts) and squeezed("".join(parts)) in squeezed(text)


def _is_chat(trained: PromptFormat) -> bool:
    return any(_has_chat(trained, text) for text in (*trained.rows, trained.end))


def _has_only_one_end(trained: PromptFormat, tag: str) -> bool:
    """Some dialogue models separate their turns with the EOS token."""
    rows = [row.strip().removeprefix(trained.bos) for row in trained.rows]
    return bool(rows) and not any(tag in row.rstrip().removesuffix(tag).rstrip().removesuffix(tag) for row in rows)


def _example(trained: PromptFormat) -> str:
    return next((row for row in trained.rows if row.startswith(trained.start)), trained.start)


def _prompt_of(trained: PromptFormat) -> str:
    row = next((row for row in trained.rows if trained.end in row), trained.end)
    return row[: row.rfind(trained.end) + len(trained.end)]


def _end_of(text: str, parts: list[str]) -> int:
    place = 0
    for part in parts:
        place = text.find(part, place) + len(part)
    return len(text) - len(text[place:].lstrip())


def _is_on_another_scale(media: Media) -> bool:
    old, new = media.trained, media.now
    width, ratio = old.high - old.low, new.std / max(old.std, 1e-30)
    if media.is_image:
        is_outside = new.high > old.high + width / 2 or new.low < old.low - width / 2
        if old.step and new.step:
            steps, is_inside = (
                new.step / old.step,
                old.low - width / 10 <= new.low and new.high <= old.high + width / 10,
            )
            skips_values = is_inside and steps > 1 and abs(steps - round(steps)) < 0.01
            is_on_grid = skips_values or 1 / STEP_RATIO < steps < STEP_RATIO
            return not is_on_grid or (is_outside and width > 200 * old.step)
        if abs(new.mean) < 0.1 and abs(new.std - 1) < 0.1 and min(new.high, -new.low) > NOISE_PEAK:
            return False
        is_unnormalized = new.low >= 0 and new.std > 0 and old.low < 0 and (media.lowest_floor or 0) < 0
        if is_outside or is_unnormalized:
            return True
    is_normalized = not media.is_image and abs(old.mean) < 0.05 and abs(old.std - 1) < 0.1
    limit = NORMALIZED_RATIO if is_normalized and dict(media.settings).get("do_normalize", True) else SPREAD_RATIO
    return new.std > 0 and not 1 / limit < ratio < limit


def _scale(scale: Scale) -> str:
    return f"{scale.low:.3g} to {scale.high:.3g}; mean {scale.mean:.3g}, standard deviation {scale.std:.3g}"
