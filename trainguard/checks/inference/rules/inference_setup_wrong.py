"""A script runs the model in a way that spoils its outputs: in training mode, padded on the right, or stopped wrongly.

Why: these faults raise no error, and look like a bad fine-tune. trainguard warns if:

- dropout or batch norm is in training mode;
- a decoder is asked to continue a batch that is padded on the right;
- `generate` does not stop at the token that ended the training answers;
- an answer is cut off, by a `max_new_tokens` under two thirds of the median training answer, or by another limit
  that some training answer exceeds;
- a token classification pipeline splits a word by the tags of later word pieces, which had no label in training.

The first two need no record.

Example:
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")  # padding_side is "right"
    model.generate(**inputs)

Fix: call `model.eval()`, pad on the left, and pass `eos_token_id` and `max_new_tokens` to `generate`.

Quiet for: sampling; right padding for scoring or classification; stop strings and custom stopping criteria; generating
a single token; Monte Carlo dropout for which only the dropout layers are in training mode. If it uses `model.train()`,
ignore the rule.
"""

from statistics import median

from trainguard.checks.inference.facts import Generated, Mode, Padding, WordPieces
from trainguard.core.rule import DONE, Findings, Rule, Setup
from trainguard.core.wording import some

RULE = Rule(__name__, __doc__, "warning", commands=("inference",), once=True)

SHORTER = 1.5


def judge_mode(mode: Mode, setup: Setup) -> Findings:
    if mode.in_training:
        yield RULE.warning(
            "The model is in training mode, so dropout or batch norm changes its outputs from call to call "
            f"(modules in training mode: {some(mode.in_training, 2)})",
            fix="Call model.eval() after building and loading the model",
            location=f"the model's mode in the model call at {mode.location}",
        )
        yield DONE


def judge_padding(batch: Padding, setup: Setup) -> Findings:
    if batch.padded_on_right:
        yield RULE.warning(
            f"The prompts are padded on the right, so {batch.padded_on_right} of {batch.rows} continue from a pad "
            "token instead of from their last token",
            fix='Set tokenizer.padding_side = "left" before tokenizing prompts for generation',
            location=f"the padding in the model call at {batch.location}",
        )
        yield DONE


def judge_generation(generated: Generated, setup: Setup) -> Findings:
    if generated.has_own_stop or generated.new_tokens < 2:
        return
    ends = {token for ending in generated.endings for token, _ in ending}
    if ends and ends.isdisjoint(dict(generated.stops)):
        token, text = generated.endings[0][0]
        names = some([f"{name} ({number})" for number, name in generated.stops])
        stops = f"stops only at {names}" if names else "has no stop token"
        yield RULE.warning(
            f"Generation does not stop at the trained stop token: the answers were trained to end in "
            f"{text} ({token}), but generate {stops}",
            fix=f"Pass eos_token_id={[token, *dict(generated.stops)]} to generate, or set it in generation_config.json",
            location=f"the stop token in the model call at {generated.location}",
        )
        yield DONE
    elif generated.was_cut and generated.answers and _is_too_short(generated):
        by = {"default": "the default max_length", "max_length": "max_length, which includes the prompt,"}
        yield RULE.warning(
            f"The answer is cut off: {by.get(generated.limit, 'the length limit')} allows {generated.new_tokens} new "
            f"tokens, and the training answers have a median of {median(generated.answers):.0f} and up to "
            f"{max(generated.answers)}",
            fix=f"Pass max_new_tokens={2 * max(generated.answers)} or more to generate",
            location=f"the length limit in the model call at {generated.location}",
        )
        yield DONE


def judge_word_pieces(word: WordPieces, setup: Setup) -> Findings:
    yield RULE.warning(
        "The pipeline reads the tags of later word pieces, which had no label (-100) in training, so it splits or "
        f"mislabels words: {', '.join(f'{piece} is {tag}' for piece, tag in word.split[:6])}",
        fix=f'Pass aggregation_strategy="first" to the pipeline, instead of "{word.strategy}"',
        location=f"the pipeline at {word.location}",
    )
    yield DONE


def _is_too_short(generated: Generated) -> bool:
    if generated.limit == "max_new_tokens":
        return median(generated.answers) > SHORTER * generated.new_tokens
    return max(generated.answers) > generated.new_tokens
